"""Loads a state dict, ours or another library's, into a fused optimizer. Nothing changes unless all of it fits."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from halfstep.ops.rule import Rule
from halfstep.optimizers.common.naming import describe_parameter
from halfstep.optimizers.common.options import Group, clip_norm_of, parse_option
from halfstep.optimizers.state import foreign, templates
from halfstep.optimizers.state.casts import CastCheck
from halfstep.optimizers.state.convert import State, StateError, converted, starts_again
from halfstep.optimizers.state.matching import aligned, is_keyed_by_name
from halfstep.optimizers.state.recipe import Recipe
from halfstep.optimizers.state.saved import BOOKKEEPING, check_version, extra_entries

if TYPE_CHECKING:
    from halfstep.optimizers.base import FusedOptimizer

# What torch's optimizers call their moments.
_OTHER_MOMENTS = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "row_var", "variance"}


@torch.no_grad()
def load(optimizer: FusedOptimizer, state_dict: Mapping[str, Any]) -> None:
    as_given, state_dict = state_dict, aligned(state_dict, optimizer.param_groups)
    check_version(state_dict)
    groups = [
        _merged_group(saved, current, optimizer.defaults, optimizer.built_options)
        for saved, current in zip(state_dict["param_groups"], optimizer.param_groups, strict=True)
    ]
    clip_norm_of(groups)
    state = {**extra_entries(state_dict), **_loaded_state(optimizer, state_dict, groups)}
    _report_missing(state_dict, groups, templates.was_filled_in(optimizer, as_given))
    _adopt_groups(optimizer.param_groups, groups)
    optimizer.state.clear()
    optimizer.state.update(state)


def _merged_group(saved: Group, current: Group, defaults: Mapping[str, Any], kept: Collection[str]) -> Group:
    """The saved hyperparameters win, as in torch. The options in `kept` stay as the optimizer was built."""
    ignored = {"params", "step", "master_weights_version", *BOOKKEEPING, *kept}
    if "format_version" not in saved:
        ignored.add("max_grad_norm")  # other libraries clip elsewhere, or save a 0 that they never use
    group = {**current, **{key: copy.deepcopy(value) for key, value in saved.items() if key not in ignored}}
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
        recipe = optimizer.recipe_for(group)
        entries = _entries(state_dict, saved_group)
        saved_options = {key: saved_group[key] for key in optimizer.built_options if key in saved_group}
        is_ours = "format_version" in saved_group
        check_cast = CastCheck(
            saved_group, entries, optimizer.recipe_for({**group, **saved_options}) if is_ours else recipe
        )
        for position, (entry, param) in enumerate(zip(entries, group["params"], strict=True)):
            try:
                if is_ours and entry and not _holds_moments(entry, recipe):
                    states[param] = copy.deepcopy(dict(entry))
                elif entry:
                    check_cast(position, entry, param)
                    states[param] = _converted(entry, saved_group, param, recipe)
            except StateError as error:
                name = describe_parameter(groups, index + position)
                raise ValueError(f"The saved state of {name} {error}.") from None
        index += len(entries)
    return states


def _entries(state_dict: Mapping[str, Any], saved_group: Group) -> list[Mapping[str, Any]]:
    return [state_dict["state"].get(key) or {} for key in saved_group["params"]]


def _holds_moments(entry: Mapping[str, Any], recipe: Recipe) -> bool:
    """If not, it holds only what a user has noted there, perhaps of a parameter that is never trained."""
    return "step" in entry or any(moment.name in entry for moment in recipe.rule.moments)


def _converted(entry: Mapping[str, Any], saved_group: Group, param: Tensor, recipe: Recipe) -> State:
    shared_step = {"step": saved_group["step"]} if "step" in saved_group else {}  # as apex has it
    if is_lazy(param):  # the first step converts it, once there is a shape
        return copy.deepcopy({**shared_step, **entry})
    entry = foreign.decoded(entry, recipe.rule)
    _refuse_other_moments(entry, recipe.rule)
    return converted({**shared_step, **entry}, param, recipe.rule, recipe.storage_for(param))


def _refuse_other_moments(entry: Mapping[str, Any], rule: Rule) -> None:
    """A rule that starts again when its moment is missing would otherwise take any optimizer's state."""
    others = _OTHER_MOMENTS & {key for key, value in entry.items() if value is not None}
    if others and starts_again(entry, rule):
        raise StateError(f"is that of another optimizer: it has {min(others)!r}, but not {rule.moments[0].name!r}")


def _report_missing(state_dict: Mapping[str, Any], groups: Sequence[Group], filled_in: bool) -> None:
    missing = 0
    for saved_group, group in zip(state_dict["param_groups"], groups, strict=True):
        record, entries = saved_group.get("state_formats") or [], _entries(state_dict, saved_group)
        lost = sum(map(bool, record)) - sum(map(bool, entries))
        none_arrived = not any(entries) and any(param.requires_grad for param in group["params"])
        # A record of another length is that of another pipeline stage.
        if lost > 0 and (len(record) == len(entries) or none_arrived):
            missing += lost
            filled_in |= none_arrived and is_keyed_by_name(saved_group)
    templates.report_missing(missing, filled_in, "call optimizer.prepare() before asking for the state dict to fill")
