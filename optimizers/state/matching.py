"""Decides which saved state belongs to which parameter: by name if both sides have names, and else by position."""

from __future__ import annotations

import itertools
import re
import reprlib
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from halfstep.optimizers.common.options import Group

Names = list[list[str]]  # for each group

# What DDP, torch.compile, activation checkpointing, FSDP and Lightning add to a parameter's name.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"}
_BY_POSITION = "To load by position anyway, delete 'param_names' from the saved groups."


def aligned(state_dict: Any, groups: list[Group]) -> dict[str, Any]:
    """The state dict with its groups, and their lists of parameters, in the order of `groups`."""
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(f"An optimizer's state dict has 'state' and 'param_groups'; found {reprlib.repr(state_dict)}.")
    saved = [{"params": [], **group} for group in state_dict["param_groups"]]
    ours = names_of(groups)
    theirs = ours and _saved_names(saved, ours)
    if ours and theirs:
        saved = _by_name(saved, *comparable(theirs, ours))
    their_sizes, our_sizes = ([len(group["params"]) for group in side] for side in (saved, groups))
    if their_sizes != our_sizes:
        raise ValueError(f"The saved groups have {their_sizes} parameters, but the optimizer's have {our_sizes}.")
    for group, current in zip(saved, groups, strict=True):
        if "param_names" in current or is_keyed_by_name(group):
            group.pop("param_names", None)
    return {**state_dict, "param_groups": saved}


def is_keyed_by_name(saved_group: Group) -> bool:
    """Whether torch.distributed.checkpoint made it. It lists the loader's parameters beside the saver's options."""
    return any(isinstance(key, str) for key in saved_group["params"])


def names_of(groups: Sequence[Group]) -> Names | None:
    names = [list(group.get("param_names", ())) for group in groups]
    return names if all(len(own) == len(group["params"]) for own, group in zip(names, groups, strict=True)) else None


def comparable(theirs: Names, ours: Names) -> tuple[Names, Names]:
    """Both sides without the parts that only say how the model was wrapped."""
    if _all(theirs) == _all(ours):
        return theirs, ours
    return _bare(theirs), _bare(ours)


def without_wrappers(name: Any) -> str:
    return ".".join(part for part in str(name).split(".") if part not in _WRAPPERS)


def _all(names: Names) -> set[str]:
    return {name for group in names for name in group}


def _bare(names: Names) -> Names:
    """Also without a leading "model", which is what most enclosing modules call the one inside."""
    return [[re.sub(r"^(model\.)+", "", without_wrappers(name)) for name in group] for group in names]


def _saved_names(saved: list[Group], ours: Names) -> Names | None:
    if not any(map(is_keyed_by_name, saved)):
        return names_of(saved)
    # The saver's `param_names` may be in another order than these keys, or those of another pipeline stage.
    keys = [list(group["params"]) for group in saved]
    same_names = len({frozenset(_all(side)) for side in comparable(keys, ours)}) == 1
    return keys if same_names or keys == names_of(saved) else None


def _by_name(saved: list[Group], theirs: Names, ours: Names) -> list[Group]:
    if theirs == ours:
        return saved
    if _all(theirs) != _all(ours):
        raise ValueError(
            f"The saved state is of other parameters. Only it has: {_some(_all(theirs) - _all(ours))}. "
            f"Only the optimizer has: {_some(_all(ours) - _all(theirs))}. {_BY_POSITION}"
        )
    if any(sum(map(len, side)) != len(_all(side)) for side in (theirs, ours)):
        raise ValueError(f"The saved parameters are in another order, and their names are not unique. {_BY_POSITION}")
    holding = defaultdict(list)  # several groups may be empty
    for group, names in zip(saved, theirs, strict=True):
        holding[frozenset(names)].append((group, dict(zip(names, itertools.count()))))
    matched = []
    for names in ours:
        if not holding[frozenset(names)]:
            raise ValueError(
                f"The parameters were saved in other groups: none holds exactly {_some(names)}. Build the optimizer "
                "with the groups that it was saved with."
            )
        group, positions = holding[frozenset(names)].pop(0)
        lists = [key for key in ("params", "state_formats") if len(group.get(key) or ()) == len(names)]
        matched.append(group | {key: [group[key][positions[name]] for name in names] for key in lists})
    return matched


def _some(names: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(sorted(map(repr, names))), 200) or "nothing"
