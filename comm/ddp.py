"""A 16-bit communication hook for DistributedDataParallel that works on gloo as well as NCCL."""

# No `from __future__ import annotations`: DDP compares the hook's annotations with the real types.

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from halfstep.comm.wire import wire_dtype
from halfstep.ops.copy import TensorCopier


class _Wire:
    """The wire buffer of each of DDP's buckets, kept between steps."""

    def __init__(self, dtype: torch.dtype, group: "dist.ProcessGroup") -> None:
        self.dtype = dtype
        self.group = group
        self._buffers: dict[int, tuple[Tensor, TensorCopier]] = {}

    def pack(self, index: int, gradients: Tensor) -> Tensor:
        buffer, copier = self._buffers.get(index) or (None, TensorCopier())
        if gradients.dtype == self.dtype:
            buffer = gradients
        elif buffer is None or buffer.shape != gradients.shape:  # DDP rearranges its buckets after the first step
            buffer = torch.empty_like(gradients, dtype=self.dtype)
        self._buffers[index] = (buffer, copier)
        # Dividing before the cast and the sum keeps every mean that fits the wire from overflowing.
        copier([gradients], [buffer], 1 / self.group.size())
        return buffer


def _reduce(wire: _Wire, index: int, gradients: Tensor) -> torch.futures.Future[Tensor]:
    if gradients.layout != torch.strided:
        work = dist.all_reduce(gradients.div_(wire.group.size()), group=wire.group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])
    work = dist.all_reduce(wire.pack(index, gradients), group=wire.group, async_op=True)
    return work.get_future().then(lambda done: gradients.copy_(done.value()[0]))


def register_16bit_hook(model: DistributedDataParallel, dtype: torch.dtype | str) -> None:
    """Makes `model` send its dense gradients as fp16 or bf16. With fp16, use a loss scaler."""
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"register_16bit_hook() takes a DistributedDataParallel, not a {type(model).__name__}.")

    # Defined here, because some builds of torch have no GradBucket.
    def hook(wire: _Wire, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        return _reduce(wire, bucket.index(), bucket.buffer())

    model.register_comm_hook(_Wire(wire_dtype(dtype), model.process_group), hook)
