"""Finds parameters whose gradients other ranks must see, for the modes that DDP cannot serve."""

from __future__ import annotations

import weakref
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from halfstep.errors import ConfigError
from halfstep.ops.errors import warn_once
from halfstep.ops.tensors.sharding import is_sharded, sharded_dims
from halfstep.optimizers.common import callers
from halfstep.optimizers.state.store import StateStore

# DDP leaves no mark on its parameters, so each wrapper is noted as it is built. One that was built before halfstep was
# imported is still refused, as ranks that nothing explains.
_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@register_module_module_registration_hook
def _note_wrapper(module: nn.Module, name: str, submodule: nn.Module) -> None:
    if isinstance(module, DistributedDataParallel):
        _wrappers.add(module)


def wrapped_by_ddp() -> set[int]:
    """The ids of the parameters."""
    return {id(param) for wrapper in list(_wrappers) for param in wrapper.parameters()}


def check_ranks(store: StateStore, mode: str) -> None:
    """A rank that neither shares a parameter's mesh nor is known to hold other parameters is taken for a replica."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    callers.refuse_flat_shards(store.groups)
    wrapped, ranks = wrapped_by_ddp(), store.norm_ranks
    members = [(number, param) for number, group in enumerate(store.groups) for param in group["params"]]
    for position, (number, param) in enumerate(members):
        explained = ranks.count(number) * (param.device_mesh.size() if is_sharded(param) else 1)
        alone = explained >= dist.get_world_size() or ranks.is_alone(number)
        if param.requires_grad and (id(param) in wrapped or not alone):
            raise ConfigError(
                f"gradients={mode!r} frees each gradient before DDP or GradReducer could average it, so replicas of "
                f"the {store.describe(position)} would drift apart. Shard the model with FSDP2, or use "
                "gradients='native'. If the ranks are no replicas, say so with sum_norm_over()."
            )
    if any(_is_hybrid(param) for _, param in members):
        warn_once(
            f"Under HSDP, torch keeps every reduced gradient until backward ends, so gradients={mode!r} cannot free "
            "them sooner. The result is right, but allow for one shard of gradients, or shard over all ranks."
        )


def _is_hybrid(param: Any) -> bool:
    return bool(sharded_dims(param)) and param.placements[0].is_replicate() and param.device_mesh.size(0) > 1
