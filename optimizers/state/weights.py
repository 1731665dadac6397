"""A weight's value with its low bits, and its moving average."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from halfstep.errors import ConfigError
from halfstep.ops.tensors.sharding import as_part_of, local_part, placed_like
from halfstep.optimizers.common.parameters import full_dtype

if TYPE_CHECKING:
    from halfstep.optimizers.base import FusedOptimizer


@torch.no_grad()
def read(optimizer: FusedOptimizer, param: Tensor, averaged: bool) -> Tensor:
    if averaged:
        _require_average(optimizer)
    weight = optimizer._set_aside.get(id(param), local_part(param).detach())
    if settled := optimizer._state_of(param, create=False):
        state, storage = settled
        weight = storage.weight.decode(weight, local_part(state.get(storage.weight.key)))
        if averaged and storage.average:
            weight = storage.average.decode(weight, local_part(state[storage.average.key]))
    return as_part_of(weight.to(full_dtype(param), copy=True), param, param.shape)


@torch.no_grad()
def write(optimizer: FusedOptimizer, param: Tensor, value: Tensor) -> None:
    if value.shape != param.shape:
        raise ValueError(f"Expected a value of shape {tuple(param.shape)}, not {tuple(value.shape)}.")
    refuse_while_averaged(optimizer)
    settled = optimizer._state_of(param, create=param.requires_grad)
    weight = local_part(placed_like(value, param)).to(local_part(param).device, full_dtype(param))
    if settled:
        state, storage = settled
        weight, extra = storage.weight.encode(weight)
        if storage.weight.key:
            local_part(state[storage.weight.key]).copy_(extra)
    local_part(param).copy_(weight)


@contextlib.contextmanager
def averaged(optimizer: FusedOptimizer, model: nn.Module | None) -> Iterator[None]:
    _require_average(optimizer)
    refuse_while_averaged(optimizer)
    params = [p for _, p, _, recipe in optimizer._trained() if recipe.averaged and optimizer.state.get(p)]
    set_aside: dict[int, Tensor] = {}
    optimizer._set_aside = set_aside
    try:
        _reshard(model)
        with torch.no_grad():
            for param in params:
                set_aside[id(param)] = local_part(param).clone()
                local_part(param).copy_(local_part(read(optimizer, param, averaged=True)))
        yield
    finally:
        _reshard(model)
        with torch.no_grad():
            for param in params[: len(set_aside)]:
                local_part(param).copy_(set_aside[id(param)])
        del optimizer._set_aside


def refuse_while_averaged(optimizer: FusedOptimizer) -> None:
    if optimizer._set_aside:
        raise RuntimeError("The model holds its averaged weights. Leave averaged_weights() first.")


def _require_average(optimizer: FusedOptimizer) -> None:
    if not any(optimizer.recipe_for(group).averaged for group in optimizer.param_groups):
        raise ConfigError("This optimizer keeps no moving average. Build it with ema_decay, such as ema_decay=0.999.")


def _reshard(model: nn.Module | None) -> None:
    """After a forward pass without backward, FSDP2 keeps a gathered copy of the weights, and would use it again."""
    for module in () if model is None else model.modules():
        if callable(reshard := getattr(type(module), "reshard", None)):
            reshard(module)
