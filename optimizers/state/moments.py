"""The moments by their values, in whatever format they are stored."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.errors import ConfigError, describe_unknown
from halfstep.ops.formats.moments import MomentFormat
from halfstep.ops.tensors.sharding import as_part_of, check_replicas, local_part, placed_like, sum_over
from halfstep.optimizers.common.keywords import OPTION_DEFAULTS, UNLISTED_DEFAULTS
from halfstep.optimizers.common.parameters import full_dtype
from halfstep.optimizers.state import placement, seeds
from halfstep.optimizers.state.allocate import State
from halfstep.optimizers.state.moment_values import exported_moments, read_moment, write_moments
from halfstep.optimizers.state.saved import BOOKKEEPING
from halfstep.optimizers.state.store import Member, StateStore


@torch.no_grad()
def read(store: StateStore, param: Tensor, name: str) -> Tensor:
    member = store.member(param)
    form = _format_of(member, name)
    if not store.has_state(param):
        return torch.zeros_like(param, dtype=full_dtype(param))
    values = read_moment(store.settle(member)[0], form, param)
    return as_part_of(values.to(local_part(param).device), param, param.shape)


@torch.no_grad()
def write(store: StateStore, param: Tensor, name: str, values: Tensor) -> None:
    member = store.member(param)
    form = _format_of(member, name)
    if values.shape != param.shape:
        raise ValueError(f"Expected values of shape {tuple(param.shape)}, not {tuple(values.shape)}.")
    local = local_part(placed_like(values.detach(), param))
    if not local.isfinite().all() or (form.squared and (local < 0).any()):
        raise ValueError(f"The values of {name!r} must be finite{' and at least 0' * form.squared}.")
    state, storage = store.settle(member)
    write_moments(state, storage, {name: local}, param)
    store.code_versions.note(state, storage)


@torch.no_grad()
def reset(store: StateStore) -> None:
    for member in store.trained():
        if store.has_state(member.param):
            state, storage = store.settle(member)
            seeds.refresh(member.group, member.param)
            for key in {"step", *storage.row_keys, *(key for form in storage.moments for key in form.keys)}:
                state[key].zero_()
            store.code_versions.note(state, storage)


@torch.no_grad()
def average_over(store: StateStore, group: dist.ProcessGroup | None) -> None:
    ranks = dist.get_world_size(group)
    check_replicas(store.params, group)
    for member in store.trained():
        state, storage = store.settle(member)
        means = {f.key: sum_over(read_moment(state, f, member.param).div_(ranks), group) for f in storage.moments}
        write_moments(state, storage, means, member.param)
        for rows in (local_part(state[key]) for key in storage.row_keys):
            rows.copy_(sum_over(rows / ranks, group))
        store.code_versions.note(state, storage)


@torch.no_grad()
def torch_state_dict(store: StateStore) -> dict[str, Any]:
    """In the layout of torch's own optimizers."""
    states: dict[int, State] = {}
    for member in filter(lambda member: store.has_state(member.param), store.members()):
        (state, storage), param = store.settle(member), member.param
        count = state["step"].to("cpu", torch.float32)
        # Without a count, torch knows the first step by the lack of any state.
        if member.recipe.rule.needs_count or (count and storage.moments):
            states[member.position] = {"step": count} if member.recipe.rule.needs_count else {}
            # A factored moment is kept on the device, which has no room for all of them expanded.
            state = placement.on_host(state) if placement.offloads(param, member.recipe) else state
            states[member.position].update(exported_moments(state, member.recipe.rule, storage, param))
    ours = {"params", *OPTION_DEFAULTS, *UNLISTED_DEFAULTS, *store.rules.built_options, *BOOKKEEPING}
    groups, first = [], 0
    for group in store.groups:
        indices = range(first, first := first + len(group["params"]))
        groups.append({**{key: value for key, value in group.items() if key not in ours}, "params": list(indices)})
    return {"state": states, "param_groups": groups}


def _format_of(member: Member, name: str) -> MomentFormat:
    formats = {form.key: form for form in member.recipe.storage_for(member.param).moments}
    if name not in formats:
        raise ConfigError(describe_unknown("moment", name, formats))
    return formats[name]
