"""Finds parameters whose gradients other ranks must see, for the modes that DDP cannot serve."""

from __future__ import annotations

import gc
from collections.abc import Sequence

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from halfstep.errors import ConfigError
from halfstep.ops.step.ranks import NormRanks
from halfstep.ops.tensors.sharding import is_sharded
from halfstep.optimizers.common import callers
from halfstep.optimizers.common.naming import describe_parameter
from halfstep.optimizers.common.options import Group


def wrapped_by_ddp() -> set[int]:
    """The ids of the parameters. DDP leaves no mark on them, so this searches all objects, which is slow."""
    wrappers = [found for found in gc.get_objects() if DistributedDataParallel in type(found).__mro__]
    return {id(param) for wrapper in wrappers if hasattr(wrapper, "module") for param in wrapper.parameters()}


def refuse_replicas(groups: Sequence[Group], ranks: NormRanks, mode: str) -> None:
    """A rank that neither shares a parameter's mesh nor is known to hold other parameters is taken for a replica."""
    callers.refuse_flat_shards(groups)
    wrapped = wrapped_by_ddp()
    members = [(number, param) for number, group in enumerate(groups) for param in group["params"]]
    for index, (number, param) in enumerate(members):
        explained = ranks.count(number) * (param.device_mesh.size() if is_sharded(param) else 1)
        alone = explained >= dist.get_world_size() or ranks.is_alone(number)
        if param.requires_grad and (id(param) in wrapped or not alone):
            raise ConfigError(
                f"gradients={mode!r} frees each gradient before DDP or GradReducer could average it, so replicas of "
                f"the {describe_parameter(groups, index)} would drift apart. Shard the model with FSDP2, or use "
                "gradients='native'. If the ranks are no replicas, say so with sum_norm_over()."
            )
