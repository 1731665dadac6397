"""The layout of a fused optimizer's state dict: its version, and its record of what was saved.

No key may be added to the groups, or to the state under options that 0.1 had: a distributed checkpoint is loaded by
filling in the loader's own state dict, and fails on any key that it lacks.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from halfstep.optimizers.state import templates
from halfstep.optimizers.state.casts import signature
from halfstep.optimizers.state.convert import sendable

FORMAT_VERSION = 1
# Marks a group whose state halfstep 0.1 would misread, so that it refuses it.
_EXTENDED_VERSION = 1.1
_EXTENDED_KEYS = {"ema_offset", "grad_share"}
# These live in the groups, which are all that distributed checkpoints and other wrappers keep besides the state.
BOOKKEEPING = {"format_version": FORMAT_VERSION, "state_formats": None}


def stamp(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Completes the state dict that torch has made."""
    state = {key: sendable(entry) if isinstance(entry, dict) else entry for key, entry in state_dict["state"].items()}
    state_dict["state"] = state
    for group in state_dict["param_groups"]:
        entries = [state.get(index, {}) for index in group["params"]]
        extended = group.get("moments") == "int4" or any(_EXTENDED_KEYS & entry.keys() for entry in entries)
        group["format_version"] = _EXTENDED_VERSION if extended else FORMAT_VERSION
        group["state_formats"] = list(map(signature, entries))
    templates.remember(optimizer, state_dict, "state_formats")


def check_version(state_dict: Mapping[str, Any]) -> None:
    for group in state_dict["param_groups"]:
        if group.get("format_version", FORMAT_VERSION) not in (FORMAT_VERSION, _EXTENDED_VERSION):
            raise ValueError(
                f"The optimizer state has format version {group['format_version']}, but this halfstep reads only "
                f"versions {FORMAT_VERSION} and {_EXTENDED_VERSION}. Upgrade halfstep."
            )


def extra_entries(state_dict: Mapping[str, Any]) -> dict[Any, Any]:
    """Copies of what hooks and wrappers keep in `optimizer.state` under keys of their own."""
    listed = {key for group in state_dict["param_groups"] for key in group["params"]}
    extras = {key: value for key, value in state_dict["state"].items() if key not in listed}
    for key, value in extras.items():
        if isinstance(value, Mapping) and value and (str(key).isdigit() or "exp_avg" in value):
            raise ValueError(f"The saved state has an entry {key!r}, which none of its groups lists.")
    return copy.deepcopy(extras)
