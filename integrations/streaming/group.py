"""The ranks that FSDP2 needs: torchrun's, or else this process alone."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from halfstep.torch_compat import finished_work, tree_leaves

_BACKEND = "halfstep_alone"


def gpu_mesh() -> DeviceMesh:
    """Returns the mesh of all ranks, and starts the default process group if there is none."""
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
            dist.init_process_group("cpu:gloo,cuda:nccl")
        else:
            dist.Backend.register_backend(_BACKEND, _Alone, extended_api=True, devices=["cpu", "cuda"])
            dist.init_process_group(_BACKEND, store=dist.Store(), rank=0, world_size=1)
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, "cuda")


@torch.no_grad()
def _copy_to_outputs(group: Any, outputs: Any, inputs: Any, *_: Any, **__: Any) -> Any:
    targets: list[Tensor] = tree_leaves(outputs)
    for target, source in zip(targets, tree_leaves(inputs), strict=True):
        target.copy_(source.reshape(target.shape))
    return finished_work(outputs)


class _Alone(dist.ProcessGroup):
    """A group of one rank, whose collectives are copies. Gloo would listen on a port, and Windows has no NCCL."""

    def __init__(self, options: Any, _: Any) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self._name = options.group_id

    @property
    def group_name(self) -> Any:
        return self._name

    def getBackendName(self) -> str:
        return _BACKEND

    def _keep(self, *arguments: Any, **keywords: Any) -> Any:
        return finished_work(arguments[0] if arguments else [])

    _copy: Any = _copy_to_outputs
    allreduce = allreduce_coalesced = reduce = broadcast = barrier = _keep
    allgather = gather = scatter = reduce_scatter = _copy
    all_gather_single = all_gather_single_coalesced = reduce_scatter_single = _copy
    _allgather_base = allgather_into_tensor_coalesced = _reduce_scatter_base = _copy  # their names before torch 2.13
