"""The layout of a state dict: stamping ours, reading anyone's, and writing torch's."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.tensors.sharding import as_part_of
from halfstep.optimizers.common.naming import describe_parameter
from halfstep.optimizers.common.options import Group, parse_option
from halfstep.optimizers.state.convert import State, StateError, converted, read_moment, sendable
from halfstep.optimizers.state.recipe import Recipe

FORMAT_VERSION = 1
# These live in the groups, which are all that distributed checkpoints and other wrappers keep besides the state.
BOOKKEEPING = {"format_version": FORMAT_VERSION, "state_formats": None}


def stamp(state_dict: dict[str, Any]) -> None:
    """Records each tensor's dtype, because a distributed checkpoint casts to the loader's dtypes without a word."""
    state_dict["state"] = {index: sendable(state) for index, state in state_dict["state"].items()}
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
    listed = {key for group in state_dict["param_groups"] for key in group["params"]}
    for key, state in state_dict["state"].items():
        if key not in listed and isinstance(state, Mapping) and state:
            raise ValueError(f"The saved state has an entry {key!r}, which none of its groups lists.")


def merged_group(saved: Group, current: Group, defaults: Mapping[str, Any], kept: Collection[str]) -> Group:
    """The saved hyperparameters win, as in torch. The options in `kept` stay as the optimizer was built."""
    ignored = {"params", "step", *BOOKKEEPING, *kept}
    if "format_version" not in saved:
        ignored.add("max_grad_norm")  # other libraries clip elsewhere, or save a 0 that they never use
    group = {**current, **{key: copy.deepcopy(value) for key, value in saved.items() if key not in ignored}}
    if "param_names" in current:
        group["param_names"] = current["param_names"]
    group.update({key: parse_option(key, group[key], default) for key, default in defaults.items()})
    return group


def adopt_groups(groups: Sequence[Group], loaded: Sequence[Group]) -> None:
    """In place, because wrappers and schedulers hold on to the groups, and users to a tensor lr."""
    filled: dict[Tensor, float] = {}
    for group, new in zip(groups, loaded, strict=True):
        lr = group["lr"]
        group.update(new)
        if isinstance(lr, Tensor):
            value = float(new["lr"])
            # Groups that share a tensor must part if their saved rates differ.
            group["lr"] = lr.fill_(value) if filled.setdefault(lr, value) == value else torch.full_like(lr, value)


def loaded_state(
    state_dict: Mapping[str, Any], groups: Sequence[Group], recipes: Sequence[Recipe]
) -> dict[Tensor, State]:
    states, index = {}, 0
    for saved_group, group, recipe in zip(state_dict["param_groups"], groups, recipes, strict=True):
        signatures = saved_group.get("state_formats") or [""] * len(group["params"])
        for key, param, signature in zip(saved_group["params"], group["params"], signatures, strict=True):
            if saved := state_dict["state"].get(key):
                try:
                    _check_signature(saved, signature)
                    shared_step = {"step": saved_group["step"]} if "step" in saved_group else {}  # as apex has it
                    states[param] = converted({**shared_step, **saved}, param, recipe.rule, recipe.storage_for(param))
                except StateError as error:
                    raise ValueError(f"The saved state of {describe_parameter(groups, index)} {error}.") from None
            index += 1
    return states


def torch_state(state: State, param: Tensor, recipe: Recipe) -> State:
    moments = {
        form.key: as_part_of(read_moment(state, form), param, param.shape) for form in recipe.storage_for(param).moments
    }
    return {"step": state["step"].to("cpu", torch.float32), **moments}


def _signature(state: Mapping[str, Any]) -> str:
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor) and key != "step"}
    return " ".join(f"{key}={str(value.dtype).removeprefix('torch.')}" for key, value in tensors.items())


def _check_signature(saved: Mapping[str, Any], signature: str) -> None:
    found = _signature(saved)
    if not set(signature.split()) <= set(found.split()):
        raise StateError(
            f"was saved as ({signature}) but arrives as ({found}). Something has cast it or dropped a part; "
            "to load a distributed checkpoint, build the optimizer with the formats that it was saved in"
        )
