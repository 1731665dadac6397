"""The saved state of `MasterWeights`: the inner optimizer's, with each master beside its moments."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from halfstep.optimizers.master_weights.copies import Master

MASTER_KEY = "master_weight"
STATE_VERSION = 1
# It lives in the groups, which are all that a distributed checkpoint keeps besides the state.
_VERSION_KEY = "master_weights_version"


def add_masters(inner: dict[str, Any], masters: list[Master]) -> dict[str, Any]:
    state = dict(inner["state"])
    for key, master in zip(_keys(inner), masters, strict=True):
        if master.is_copy:
            state[key] = {**state.get(key, {}), MASTER_KEY: master.weight.detach()}
    groups = [{**group, _VERSION_KEY: STATE_VERSION} for group in inner["param_groups"]]
    return {**inner, "state": state, "param_groups": groups}


def take_masters(saved: Any, masters: list[Master]) -> tuple[dict[str, Any], list[Tensor | None]]:
    """The inner optimizer's state, as a copy because torch would share its tensors, and each master if it is there."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError("An optimizer's state dict has the keys 'state' and 'param_groups'.")
    groups = [dict(group) for group in saved["param_groups"]]
    for group in groups:
        if (version := group.pop(_VERSION_KEY, STATE_VERSION)) != STATE_VERSION:
            raise ValueError(f"The state of MasterWeights has version {version!r}; expected {STATE_VERSION}.")
    keys = _keys(saved)
    if len(keys) != len(masters):
        raise ValueError(
            f"The state covers {len(keys)} tensors and this optimizer {len(masters)}. "
            "Were the parameters or `flat` different?"
        )
    state = {key: dict(entry) for key, entry in saved["state"].items()}
    weights = [state.get(key, {}).pop(MASTER_KEY, None) for key in keys]
    for key, weight, master in zip(keys, weights, masters, strict=True):
        if weight is not None and weight.shape != master.weight.shape:
            expected = tuple(master.weight.shape)
            raise ValueError(f"Saved master {key} has shape {tuple(weight.shape)}; expected {expected}.")
    state = copy.deepcopy({key: entry for key, entry in state.items() if entry})
    return {**saved, "state": state, "param_groups": groups}, weights


def _keys(state_dict: Mapping[str, Any]) -> list[Any]:
    return [key for group in state_dict["param_groups"] for key in group["params"]]
