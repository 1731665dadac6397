"""Finds parameters whose gradients other ranks must see, for the modes that DDP cannot serve."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.ops.errors import warn_once
from halfstep.ops.tensors.sharding import is_sharded, sharded_dims
from halfstep.optimizers.common import callers
from halfstep.optimizers.common.parameters import group_numbers
from halfstep.optimizers.state.replicas import ddp_groups
from halfstep.optimizers.state.store import StateStore


def refuse_ddp(params: Iterable[Tensor], mode: str) -> None:
    """Says clearly what DDP would soon fail on."""
    plain = {id(param) for param in params if not is_sharded(param)}
    if plain and callers.world_size() > 1 and not plain.isdisjoint(ddp_groups()):
        raise ConfigError(
            f"DDP needs gradients in .grad, in the weights' dtype, so it cannot work with gradients={mode!r}. Shard "
            "the model with FSDP2, or average the gradients of 'native' or 'fp32' with halfstep.GradReducer."
        )


def check_ranks(store: StateStore, mode: str) -> None:
    """A rank that neither shares a parameter's mesh nor is known to hold other parameters is taken for a replica."""
    if callers.world_size() == 1:
        return
    callers.refuse_flat_shards(store.groups)
    ranks = store.norm_ranks
    for position, (param, number) in enumerate(zip(store.params, group_numbers(store.groups), strict=True)):
        explained = ranks.count(number) * (param.device_mesh.size() if is_sharded(param) else 1)  # type: ignore[attr-defined]
        if param.requires_grad and explained < dist.get_world_size() and not ranks.is_alone(number):
            raise ConfigError(
                f"gradients={mode!r} frees each gradient before DDP or GradReducer could average it, so replicas of "
                f"the {store.describe(position)} would drift apart. Shard the model with FSDP2, or use "
                "gradients='native'. If the ranks are no replicas, say so with sum_norm_over()."
            )
    refuse_ddp(store.params, mode)
    if any(map(_is_hybrid, store.params)):
        warn_once(
            f"Under HSDP, torch keeps every reduced gradient until backward ends, so gradients={mode!r} cannot free "
            "them sooner. The result is right, but allow for one shard of gradients, or shard over all ranks."
        )


def _is_hybrid(param: Any) -> bool:
    return bool(sharded_dims(param)) and param.placements[0].is_replicate() and param.device_mesh.size(0) > 1
