"""Loads a state dict, ours or another library's, into a fused optimizer. Nothing changes unless all of it fits."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from halfstep.optimizers.common.naming import describe_parameter
from halfstep.optimizers.common.options import Group, clip_norm_of, parse_option
from halfstep.optimizers.state.convert import State, StateError, converted
from halfstep.optimizers.state.saved import BOOKKEEPING, check_outline, check_signature, extra_entries

if TYPE_CHECKING:
    from halfstep.optimizers.base import FusedOptimizer


@torch.no_grad()
def load(optimizer: FusedOptimizer, state_dict: Mapping[str, Any]) -> None:
    check_outline(state_dict, optimizer.param_groups)
    groups = [
        _merged_group(saved, current, optimizer.defaults, optimizer._built_options)
        for saved, current in zip(state_dict["param_groups"], optimizer.param_groups, strict=True)
    ]
    clip_norm_of(groups)
    state = {**extra_entries(state_dict), **_loaded_state(optimizer, state_dict, groups)}
    _adopt_groups(optimizer.param_groups, groups)
    optimizer.state.clear()
    optimizer.state.update(state)


def _merged_group(saved: Group, current: Group, defaults: Mapping[str, Any], kept: Collection[str]) -> Group:
    """The saved hyperparameters win, as in torch. The options in `kept` stay as the optimizer was built."""
    ignored = {"params", "step", *BOOKKEEPING, *kept}
    if "format_version" not in saved:
        ignored.add("max_grad_norm")  # other libraries clip elsewhere, or save a 0 that they never use
    group = {**current, **{key: copy.deepcopy(value) for key, value in saved.items() if key not in ignored}}
    if "param_names" in current:
        group["param_names"] = current["param_names"]
    group.update({key: parse_option(key, group[key], default) for key, default in defaults.items() if key in group})
    return group


def _adopt_groups(groups: Sequence[Group], loaded: Sequence[Group]) -> None:
    """In place, because wrappers and schedulers hold on to the groups, and users to a tensor lr or beta."""
    filled: dict[Tensor, float] = {}

    def refilled(old: Any, new: Any) -> Any:
        if not isinstance(old, Tensor):
            return new
        value = float(new)
        # Groups that share a tensor must part if their saved values differ.
        return old.fill_(value) if filled.setdefault(old, value) == value else torch.full_like(old, value)

    for group, new in zip(groups, loaded, strict=True):
        new["lr"] = refilled(group["lr"], new["lr"])
        if "betas" in group and len(group["betas"]) == len(new["betas"]):
            new["betas"] = tuple(map(refilled, group["betas"], new["betas"]))
        group.update(new)


def _loaded_state(
    optimizer: FusedOptimizer, state_dict: Mapping[str, Any], groups: Sequence[Group]
) -> dict[Tensor, State]:
    states: dict[Tensor, State] = {}
    index = 0
    for saved_group, group in zip(state_dict["param_groups"], groups, strict=True):
        recipe = optimizer._recipe(group)
        signatures = saved_group.get("state_formats") or [""] * len(group["params"])
        for key, param, signature in zip(saved_group["params"], group["params"], signatures, strict=True):
            if saved := state_dict["state"].get(key):
                try:
                    check_signature(saved, signature)
                    if "step" in saved_group:  # as apex has it
                        saved = {"step": saved_group["step"], **saved}
                    if is_lazy(param):  # the first step converts it, once there is a shape
                        states[param] = copy.deepcopy(dict(saved))
                    else:
                        states[param] = converted(saved, param, recipe.rule, recipe.storage_for(param))
                except StateError as error:
                    raise ValueError(f"The saved state of {describe_parameter(groups, index)} {error}.") from None
            index += 1
    return states
