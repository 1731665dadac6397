"""Makes the low bits of DDP's replicas equal. Its first broadcast copies only the 16-bit weights."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms import Joinable
from torch.nn.parallel import DistributedDataParallel

from halfstep.ops.tensors.sharding import is_sharded
from halfstep.optimizers.common.callers import world_size
from halfstep.optimizers.state import low_bits


def broadcast_low_bits(params: Iterable[Tensor]) -> None:
    """Gives each replica of a weight the first rank's bits. Every rank calls it, before its optimizer's first step."""
    narrow = [param for param in params if param.dtype in low_bits.EXACT_FORMATS and not is_sharded(param)]
    if not (narrow and world_size() > 1):
        return
    ranks = ddp_groups()
    for param in narrow:
        if id(param) in ranks:
            own = low_bits.value_of(param).contiguous()
            first = own.clone()
            dist.broadcast(first, group_src=0, group=ranks[id(param)])
            if not torch.equal(first, own):
                weight, extra = low_bits.split(first, param.dtype)
                if torch.equal(weight, param):  # or else they are meant to differ, as in local SGD
                    low_bits.keep_for(param, extra)


def ddp_groups() -> dict[int, Any]:
    """The process group of each parameter that DDP wraps, by the parameter's id.

    DDP leaves no mark on its parameters, so its wrappers are looked for among the live objects.
    """
    gc.collect()  # so that all ranks find the same ones
    wrappers = [found for found in gc.get_objects() if issubclass(type(found), Joinable)]
    if any(isinstance(wrapper, torch.optim.Optimizer) for wrapper in wrappers):
        return {}  # under ZeRO, one rank updates each weight and sends it to the others
    return {
        id(param): wrapper.process_group
        for wrapper in wrappers
        if isinstance(wrapper, DistributedDataParallel)
        for name, param in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore
    }
