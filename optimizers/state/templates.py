"""Notices state that was saved and has not arrived.

`torch.distributed.checkpoint.load` fills in a template, the loader's own state dict, and reads nothing that the
template lacks. So a new optimizer, which has no state yet, would get none. A user may also drop state on purpose.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from halfstep.optimizers.common.options import Group

# The groups of each optimizer's last state dict, with a key and the object that it was given.
_handed_out: WeakKeyDictionary[Optimizer, list[tuple[Group, str, object]]] = WeakKeyDictionary()


def remember(optimizer: Optimizer, state_dict: Mapping[str, Any], key: str) -> None:
    _handed_out[optimizer] = [(group, key, group[key]) for group in state_dict["param_groups"]]


def was_filled_in(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> bool:
    """Whether this is the optimizer's own last state dict, with values that a loader has put in."""
    arrived = set(map(id, state_dict.get("param_groups", ()))) if isinstance(state_dict, Mapping) else set()
    return any(id(group) in arrived and group.get(key) is not own for group, key, own in _handed_out.get(optimizer, ()))


def report_missing(count: int, by_loader: bool, remedy: str) -> None:
    if count <= 0:
        return
    problem = f"The state of {count} of the parameters was saved, but is not in this state dict"
    if by_loader:
        raise ValueError(f"{problem}. A distributed checkpoint loads only state that exists already, so {remedy}.")
    warnings.warn(f"{problem}. Their moments start again from zero.", stacklevel=2)
