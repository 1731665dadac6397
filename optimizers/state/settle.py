"""Brings `optimizer.state` into the form that a step needs, whatever users and libraries have done to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.ops import backends
from halfstep.ops.formats.moments import ByteMoment, MomentFormat, scaled_formats
from halfstep.ops.formats.storage import Storage
from halfstep.ops.rule import Rule
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.common.naming import describe_parameter
from halfstep.optimizers.common.options import Group
from halfstep.optimizers.state.allocate import State, fits
from halfstep.optimizers.state.convert import StateError, converted, format_keys, starts_again

_LAST_SEED = "_halfstep_seed"


def settle_state(
    states: dict[Tensor, State],
    groups: Sequence[Group],
    index: int,
    param: Tensor,
    group: Group,
    rule: Rule,
    storage: Storage,
) -> State:
    """The parameter's state in these formats, in the same dict. What fits stays; the rest is made or converted."""
    state = states.get(param)
    stale_keys = set(format_keys(storage)) - storage.tensors(()).keys()
    if state and fits(state, param, storage) and not stale_keys & state.keys():
        return state
    backends.refuse_capture(param.device)  # each replay would clear the state
    state = {} if state is None else state
    given = _without_stale_scales(state, storage)
    starts_anew = "step" not in state and not any(form.key in state for form in storage.moments)
    starts_anew |= starts_again(state, rule)
    try:
        settled = converted(given, param, rule, storage, in_place=True, without_moments=starts_anew)
    except StateError as error:
        raise ValueError(f"The state of {describe_parameter(groups, index)} {error}.") from None
    if starts_anew:
        refresh_noise(group, param)
    state.clear()
    state.update(settled)
    states[param] = state
    return state


def remember_noise(group: Group, param: Tensor) -> None:
    """On the parameter, because the next optimizer must learn of it. torch cannot swap a weakly referenced tensor."""
    setattr(param, _LAST_SEED, group["seed"])


def refresh_noise(group: Group, param: Tensor) -> None:
    """Random bits depend on the seed and the step count, so the seed must move on when the count starts again."""
    last = getattr(param, _LAST_SEED, None)
    if last is not None and group["seed"] <= last:
        group["seed"] = last + 1


def _without_stale_scales(state: Mapping[str, Any], storage: Storage) -> State:
    """Plain floats that were put in place of a moment's codes still have the codes' scales beside them."""
    state = dict(state)
    for moment in storage.moments:
        value = state.get(moment.key)
        formats = [form for form in scaled_formats(moment.key, moment.squared).values() if form.scale_key in state]
        if not formats or not isinstance(value, Tensor) or any(value.dtype == form.dtype for form in formats):
            continue
        if moment.scaled and _are_cast_codes(local_part(value), moment):
            state[moment.key] = value.to(moment.dtype)
        elif value.is_floating_point():
            for form in formats:
                state.pop(form.scale_key, None)
    return state


def _are_cast_codes(values: Tensor, form: MomentFormat) -> bool:
    """As after `state[key].float()`: they survive a cast back, and reach the code that a block's peak gets."""
    top = form.top_code if isinstance(form, ByteMoment) else 2**14
    return (
        values.numel() > 0
        and torch.equal(values.to(form.dtype).to(values.dtype), values)
        and bool(values.abs().max() >= top)
    )
