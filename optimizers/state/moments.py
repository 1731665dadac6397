"""The moments by their values, in whatever format they are stored."""

from __future__ import annotations

import itertools

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.errors import ConfigError, describe_unknown
from halfstep.ops.formats.moments import MomentFormat
from halfstep.ops.offload.host_dict import HostDict
from halfstep.ops.tensors.sharding import as_part_of, check_replicas, local_part, sum_over
from halfstep.optimizers.common.keywords import OPTION_DEFAULTS, UNLISTED_DEFAULTS
from halfstep.optimizers.common.options import EARLIER_STEPS
from halfstep.optimizers.common.parameters import full_dtype
from halfstep.optimizers.state import seeds
from halfstep.optimizers.state.allocate import part_of_value
from halfstep.optimizers.state.entry import State
from halfstep.optimizers.state.moment_values import read_moment, write_moments
from halfstep.optimizers.state.saved import BOOKKEEPING
from halfstep.optimizers.state.store import Member, StateStore


def read(store: StateStore, param: Tensor, name: str) -> Tensor:
    member = store.member(param)
    form = _format_of(member, name)
    if not store.has_state(param):
        return torch.zeros_like(param, dtype=full_dtype(param))
    values = read_moment(store.state_for(member), form, param)
    return as_part_of(values.to(local_part(param).device), param, param.shape)


def write(store: StateStore, param: Tensor, name: str, values: Tensor) -> None:
    member = store.member(param)
    form = _format_of(member, name)
    local = part_of_value(values, param)
    if not local.isfinite().all() or (form.squared and (local < 0).any()):
        raise ValueError(f"The values of {name!r} must be finite{' and at least 0' * form.squared}.")
    write_moments(store.state_for(member), member.storage, {name: local}, param)


def reset(store: StateStore) -> None:
    for group in store.groups:
        if group.get("ema_decay") is not None and group.get("ema_warmup"):
            counts = (int(store.states.get(param, {}).get("step", 0)) for param in group["params"])
            group[EARLIER_STEPS] = group.get(EARLIER_STEPS, 0) + max(counts, default=0)
    for member in store.with_state():
        state = store.state_for(member)
        seeds.refresh(member.group, member.param)
        for key in "step", *member.storage.row_keys, *(key for form in member.storage.moments for key in form.keys):
            state[key].zero_()


def average_over(store: StateStore, group: dist.ProcessGroup | None) -> None:
    ranks = dist.get_world_size(group)
    check_replicas(store.params, group)
    for member in store.trained():
        state = store.state_for(member)
        storage = member.storage
        means = {f.key: sum_over(read_moment(state, f, member.param).div_(ranks), group) for f in storage.moments}
        write_moments(state, storage, means, member.param)
        for rows in (local_part(state[key]) for key in storage.row_keys):
            rows.copy_(sum_over(rows / ranks, group))


def torch_state_dict(store: StateStore) -> State:
    """In the layout of torch's own optimizers."""
    states = {member.position: state for member in store.with_state() if (state := _exported(store, member))}
    ours = {"params", *OPTION_DEFAULTS, *UNLISTED_DEFAULTS, *store.rules.built_options, *BOOKKEEPING}
    positions = itertools.count()
    groups = []
    for group in store.groups:
        options = {key: value for key, value in group.items() if key not in ours}
        groups.append({**options, "params": [next(positions) for _ in group["params"]]})
    return {"state": states, "param_groups": groups}


def _exported(store: StateStore, member: Member) -> State:
    """Copies, sharded as the parameter is. Rows and columns are expanded, unless the rule always has them."""
    param = member.param
    rule = member.recipe.rule
    state: State = store.state_for(member)
    if member.is_offloaded:  # a factored moment is kept on the device, which has no room for all of them expanded
        state = HostDict(state)
    count = state["step"].to("cpu", torch.float32)
    if not (rule.needs_count or count):  # torch then knows the first step by the lack of any state
        return {}
    exported = {"step": count} if rule.needs_count else {}
    copied = list(member.storage.row_keys)
    for form in member.storage.moments:
        if form is member.storage.factored and rule.factoring and rule.factoring.everywhere:
            copied += form.keys
        else:
            exported[form.key] = as_part_of(read_moment(state, form, param), param, param.shape)
    return exported | {key: state[key].clone() for key in copied}


def _format_of(member: Member, name: str) -> MomentFormat:
    formats = {form.key: form for form in member.storage.moments}
    if name not in formats:
        raise ConfigError(describe_unknown("moment", name, formats))
    return formats[name]
