"""The layout of a state dict: stamping ours, and checking anyone's."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from halfstep.optimizers.common.options import Group
from halfstep.optimizers.state.convert import StateError, sendable

FORMAT_VERSION = 1
# These live in the groups, which are all that distributed checkpoints and other wrappers keep besides the state.
BOOKKEEPING = {"format_version": FORMAT_VERSION, "state_formats": None}


def stamp(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Records each tensor's dtype, because a distributed checkpoint casts to the loader's dtypes without a word."""
    state_dict["state"] = {
        key: sendable(entry) if isinstance(entry, dict) else entry for key, entry in state_dict["state"].items()
    }
    for group in state_dict["param_groups"]:
        group["state_formats"] = [_signature(state_dict["state"].get(index, {})) for index in group["params"]]


def check_outline(state_dict: Any, groups: Sequence[Group]) -> None:
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        found = list(state_dict) if isinstance(state_dict, Mapping) else type(state_dict).__name__
        raise ValueError(f"An optimizer's state dict has the keys 'state' and 'param_groups'; found {found}.")
    for saved in state_dict["param_groups"]:
        if saved.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError(
                f"The optimizer state has format version {saved['format_version']}, but this halfstep reads only "
                f"version {FORMAT_VERSION}. Upgrade halfstep."
            )
    theirs, ours = ([len(group.get("params", ())) for group in side] for side in (state_dict["param_groups"], groups))
    if theirs != ours:
        raise ValueError(f"The saved groups have {theirs} parameters, but the optimizer's have {ours}.")


def extra_entries(state_dict: Mapping[str, Any]) -> dict[Any, Any]:
    """Copies of what hooks and wrappers keep in `optimizer.state` under keys of their own."""
    listed = {key for group in state_dict["param_groups"] for key in group["params"]}
    extras = {key: value for key, value in state_dict["state"].items() if key not in listed}
    for key, value in extras.items():
        if isinstance(value, Mapping) and value and (str(key).isdigit() or "exp_avg" in value):
            raise ValueError(f"The saved state has an entry {key!r}, which none of its groups lists.")
    return copy.deepcopy(extras)


def _signature(state: Mapping[str, Any]) -> str:
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor) and key != "step"}
    return " ".join(f"{key}={str(value.dtype).removeprefix('torch.')}" for key, value in tensors.items())


def check_signature(saved: Mapping[str, Any], signature: str) -> None:
    found = _signature(saved)
    if not set(signature.split()) <= set(found.split()):
        raise StateError(
            f"was saved as ({signature}) but arrives as ({found}). Something has cast it or dropped a part; "
            "to load a distributed checkpoint, build the optimizer with the formats that it was saved in"
        )
