"""A weight's value with its low bits, and its moving average."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.errors import ConfigError
from halfstep.ops.formats.average import OffsetAverage, averages_in
from halfstep.ops.tensors.sharding import as_part_of, is_sharded, local_part
from halfstep.optimizers.common.parameters import full_dtype
from halfstep.optimizers.state import low_bits
from halfstep.optimizers.state.allocate import part_of_value, row_slices
from halfstep.optimizers.state.entry import State
from halfstep.optimizers.state.store import StateStore
from halfstep.torch_compat import fully_sharded_modules, version_of


def read(store: StateStore, param: Tensor, averaged: bool) -> Tensor:
    """Inside `averaged`, that is the average in any case, because the model holds it."""
    if averaged:
        _require_average(store)
    weight = local_part(param).detach()
    if store.set_aside and id(param) in store.set_aside:
        weight = store.set_aside[id(param)].to(weight.device)
        averaged = True
    return as_part_of(_value(store, param, weight, averaged), param, param.shape)


@torch.no_grad()
def write(store: StateStore, param: Tensor, value: Tensor) -> None:
    value = part_of_value(value, param)
    store.refuse_while_averaged()
    member = store.member(param)
    weight = local_part(param)
    if not (param.requires_grad or store.has_state(param)):
        weight.copy_(value)
        low_bits.keep_for(param, None)
        return
    state = store.with_low_bits(member)
    form = member.storage.weight
    for rows in row_slices(weight):
        rounded, rest = form.encode(value[rows].to(weight.device, full_dtype(param)))
        weight[rows].copy_(rounded)
        if form.key:
            local_part(state[form.key])[rows].copy_(rest)
    low_bits.note_update([param])


@contextlib.contextmanager
def averaged(store: StateStore, model: nn.Module | None) -> Iterator[None]:
    _require_average(store)
    store.refuse_while_averaged()
    members = [member for member in store.with_state() if member.recipe.averaged]
    with contextlib.ExitStack() as leaving:
        set_aside = store.set_aside = {}
        leaving.callback(setattr, store, "set_aside", None)
        if any(is_sharded(member.param) for member in members):
            _reshard()
            leaving.callback(_reshard)
        if model is not None and (buffers := _copy_buffers(model)):
            leaving.callback(model.load_state_dict, buffers, strict=False)
        for member in members:
            param = member.param
            weight = local_part(param).detach()
            average = _value(store, param, weight, averaged=True)
            # Whoever offloads the state has no room on the device for a copy of the weights.
            set_aside[id(param)] = weight.to("cpu" if member.recipe.offload else weight.device, copy=True)
            has_its_bits = low_bits.record_of(param).version == version_of(param)
            leaving.callback(_restore_weight, param, set_aside[id(param)], has_its_bits)
            weight.copy_(average)
        yield


def _value(store: StateStore, param: Tensor, weight: Tensor, averaged: bool) -> Tensor:
    recipe = store.member(param).recipe
    state = store.states.get(param, {})
    forms = averages_in(state, param.dtype) if averaged and recipe.averaged else []
    stored: Any = low_bits.fitted(state[forms[0].key], param, param.shape) if forms else None
    if stored is not None and not isinstance(forms[0], OffsetAverage) and stored.count_nonzero() == stored.numel():
        return stored.to(weight.device, full_dtype(param), copy=True)  # no zero stands for its weight
    value = low_bits.joined(weight, low_bits.bits_of(param, state))
    for rows in () if stored is None else row_slices(value):
        value[rows] = forms[0].decode(value[rows], stored[rows].to(value.device))
    return value


@torch.no_grad()
def _restore_weight(param: Tensor, weight: Tensor, has_its_bits: bool) -> None:
    local_part(param).copy_(weight)
    if has_its_bits:
        low_bits.note_update([param])


def _require_average(store: StateStore) -> None:
    if not any(store.rules.recipe_for(group).averaged for group in store.groups):
        raise ConfigError("This optimizer keeps no moving average. Build it with ema_decay, such as ema_decay=0.999.")


def _copy_buffers(model: nn.Module) -> State:
    """Those that a checkpoint holds. The others are caches, which may have grown with counters of their own."""
    buffers = set(map(id, model.buffers()))
    return {name: t.detach().clone() for name, t in model.state_dict(keep_vars=True).items() if id(t) in buffers}


def _reshard() -> None:
    """After a forward pass without backward, FSDP2 keeps a gathered copy of the weights, and would use it again."""
    for module in fully_sharded_modules():
        module.reshard()
