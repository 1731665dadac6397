"""Brings `optimizer.state` into the form that a step needs, whatever users and libraries have done to it."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from halfstep.ops import backends
from halfstep.ops.formats.storage import Storage
from halfstep.ops.rule import Rule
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
    starts_anew = "step" not in state and not any(form.key in state for form in storage.moments)
    starts_anew |= starts_again(state, rule)
    try:
        settled = converted(state, param, rule, storage, in_place=True, without_moments=starts_anew)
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
