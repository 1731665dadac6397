"""torch needs two optimizers for what one Muon does. This takes their state dicts apart and puts them together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from halfstep.errors import ConfigError, describe_unknown
from halfstep.optimizers.common.options import Group
from halfstep.optimizers.state.matching import aligned


def part_of(exported: Mapping[str, Any], algorithm: str) -> dict[str, Any]:
    if algorithm not in ("muon", "adamw"):
        raise ConfigError(describe_unknown("algorithm", algorithm, ("muon", "adamw")))
    return _numbered([(group, exported) for group in exported["param_groups"] if group["algorithm"] == algorithm])


def joined(groups: Sequence[Group], saved: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """One state dict for `groups`, from one for each algorithm."""
    parts = {
        algorithm: aligned(state_dict, [group for group in groups if group["algorithm"] == algorithm])
        for algorithm, state_dict in saved.items()
    }
    waiting = {algorithm: iter(part["param_groups"]) for algorithm, part in parts.items()}
    return _numbered([(next(waiting[group["algorithm"]]), parts[group["algorithm"]]) for group in groups])


def _numbered(sources: Sequence[tuple[Group, Mapping[str, Any]]]) -> dict[str, Any]:
    """A state dict of these groups, each of which comes with the state dict that holds its state."""
    state, groups, first = {}, [], 0
    for group, source in sources:
        keys = dict(enumerate(group["params"], first))
        state.update({index: source["state"][key] for index, key in keys.items() if key in source["state"]})
        groups.append({**group, "params": list(keys)})
        first += len(keys)
    return {"state": state, "param_groups": groups}
