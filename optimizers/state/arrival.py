"""Notices state that was cast or lost on its way.

`torch.distributed.checkpoint.load` fills in a template, the loader's own state dict. It casts to the template's dtypes
without a word, and reads nothing that the template lacks. So a new optimizer, which has no state yet, would get none.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats.average import KEY, WIDE_OFFSET_KEY
from halfstep.ops.rule import Rule
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.common.options import Group
from halfstep.optimizers.state import low_bits
from halfstep.optimizers.state.entry import State, StateError
from halfstep.optimizers.state.matching import is_keyed_by_name
from halfstep.optimizers.state.recipe import can_scale

_EXTRAS = KEY, f"{KEY}=float32", *low_bits.FORMATS
_FORMAT_OPTIONS = "moments", "weights"
_REMEDY = (
    "Something has cast it or dropped a part; to load a distributed checkpoint, build the optimizer with the formats "
    "that it was saved in, and with ema_decay if it had one"
)


def signature(entry: State) -> str:
    """Such as "exp_avg=int8 exp_avg_block_scale=float32"."""
    text = " ".join(f"{key}={t.dtype}" for key, t in entry.items() if isinstance(t, Tensor) and key != "step")
    return text.replace("=torch.", "=").replace(WIDE_OFFSET_KEY, KEY)


def saved_signatures(saved_group: Group, group: Group, entries: list[State]) -> list[str]:
    """What each parameter's state was saved as, as far as that is known.

    A group records a signature for each of its parameters, in the saver's order. Under another order of layers or
    another pipeline split that record is of other parameters. The two groups must then have the same formats.
    """
    record = saved_group.get("state_formats") or [""] * len(entries)
    same_length = len(record) == len(entries)
    if same_length and (not is_keyed_by_name(saved_group) or all(map(_holds, entries, record))):
        return record
    saved_by = any if same_length else all  # this may be just the fp32 part of a saved stage
    arrived = " ".join(map(signature, entries))
    lost = [mark for mark in _EXTRAS if saved_by(mark in saved for saved in record if saved) and mark not in arrived]
    lost += [f"{key}={saved_group.get(key)}" for key in _FORMAT_OPTIONS if saved_group.get(key) != group[key]]
    return [" ".join(lost) if any(record) else ""] * len(entries)


def refuse_cast(entry: State, expected: str, param: Tensor, rule: Rule, saved_group: Group) -> None:
    if not _holds(entry, expected):
        raise StateError(f"was saved with ({expected}) but arrives as ({signature(entry)}). {_REMEDY}")
    # Sharding can keep a moment in fp32 whatever the options are. Only its values tell if it was saved so.
    if saved_group.get("moments") in ("fp16", "int8") and can_scale(torch.empty(param.shape, device="meta")):
        for moment in rule.moments:
            value = local_part(entry.get(moment.name))
            is_bare = moment.squared and getattr(value, "dtype", None) == torch.float32
            # Every code is exact in fp16, and thousands of true second moments are not.
            if is_bare and value.any() and torch.equal(value, value.half().float()):
                raise StateError(f"has the codes of {moment.name!r} without their scales. {_REMEDY}")


def template_of(state_dict: State, key: str) -> list[Any]:
    """What an optimizer remembers of its last state dict: each group, with an object that any loader replaces."""
    return [(group, key, group[key]) for group in state_dict["param_groups"]]


def was_filled_in(template: list[Any], state_dict: State) -> bool:
    """Whether this is the optimizer's own last state dict, with values that a loader has put in."""
    arrived = set(map(id, state_dict["param_groups"]))
    return any(id(group) in arrived and group.get(key) is not own for group, key, own in template)


def report_missing(count: int, by_loader: bool, remedy: str) -> None:
    """A user may drop state on purpose, but a loader does not."""
    if count <= 0:
        return
    problem = f"The state of {count} of the parameters was saved, but is not in this state dict"
    if by_loader:
        raise ValueError(f"{problem}. A distributed checkpoint loads only state that exists already, so {remedy}.")
    warnings.warn(f"{problem}. Their moments start again from zero.", stacklevel=2)


def _holds(entry: State, expected: str) -> bool:
    return not entry or set(expected.split()) <= set(signature(entry).split())
