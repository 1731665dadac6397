"""Rebuilds Muon's groups as a checkpoint has them, because one algorithm cannot use the other's state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from halfstep.optimizers.common.options import Group
from halfstep.optimizers.common.parameters import parameters_of
from halfstep.optimizers.state.matching import comparable, names_of

_TREATMENT = ("algorithm", "flatten", "split", "split_dim")


def regrouped(groups: Sequence[Group], state_dict: Any) -> list[Group] | None:
    """None if the groups agree with the saved ones already, or if those are not Muon's for these same parameters."""
    saved = state_dict.get("param_groups", ()) if isinstance(state_dict, Mapping) else ()
    if not all("algorithm" in group and group.get("params") for group in saved):
        return None
    ours, theirs = names_of(groups), names_of(saved)
    if not ours or not theirs:
        return None
    theirs, ours = comparable(theirs, ours)
    names = [name for members in ours for name in members]
    same_parameters = sorted(set(names)) == sorted(names) == sorted(name for members in theirs for name in members)
    if not same_parameters or _division(saved, theirs) == _division(groups, ours):
        return None
    owners = [group for group in groups for _ in group["params"]]
    given_names = [name for group in groups for name in group["param_names"]]
    known = dict(zip(names, zip(owners, parameters_of(groups), given_names, strict=True), strict=True))
    result = []
    for group, members in zip(saved, theirs, strict=True):
        homes, params, labels = zip(*(known[name] for name in members), strict=True)
        alike = [home for home in homes if home["algorithm"] == group["algorithm"]]
        options = alike[0] if alike else {**homes[0], "eps": group["eps"]}
        treatment = {key: group[key] for key in _TREATMENT}
        result.append({**options, **treatment, "params": list(params), "param_names": list(labels)})
    return result


def _division(groups: Sequence[Group], names: list[list[str]]) -> set[tuple[str, frozenset[str]]]:
    return {(group["algorithm"], frozenset(members)) for group, members in zip(groups, names, strict=True)}
