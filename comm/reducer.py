"""Averages gradients over ranks, once per update, through flat buckets."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.comm.bucket import Bucket
from halfstep.comm.flat import plan_buckets
from halfstep.comm.wire import wire_dtype
from halfstep.errors import ConfigError
from halfstep.ops.tensors.sharding import is_sharded
from halfstep.optimizers.gradients.mode import gradient_dtype


class GradReducer:
    """After `reduce(batches)`, every `.grad` is the mean over ranks and batches.

    Gradients are divided before they are summed and stay loss-scaled, so an fp16 wire neither overflows in the sum
    nor underflows in the division. An overflow reaches every rank as a non-finite gradient.

    Args:
        params: Parameters, or `named_parameters()`, in the same order on every rank.
        dtype: fp32, fp16 or bf16 on the wire. By default each gradient travels in its own dtype.
        bucket_cap_mb: The size of a bucket. A larger tensor gets one to itself.
        group: The process group; by default, all ranks.
        gradient_as_bucket_view: Leave the gradients in the buckets, which saves unpacking. It applies to the
            contiguous parameters that have the wire's dtype.
        backend: `auto`, `fused` or `portable`, for packing and unpacking.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[tuple[str, Tensor]],
        dtype: torch.dtype | str | None = None,
        bucket_cap_mb: float = 25,
        group: dist.ProcessGroup | None = None,
        gradient_as_bucket_view: bool = False,
        backend: str = "auto",
    ) -> None:
        self.dtype = None if dtype is None else wire_dtype(dtype)
        self.bucket_cap_mb = bucket_cap_mb
        self.group = group
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.backend = backend
        self._names = _names_by_parameter(params)
        self._lay_out([param for param in self._names if param.requires_grad])

    @torch.no_grad()
    def reduce(self, batches: int = 1) -> None:
        """Every rank of the group must call this. A gradient that is missing on only some ranks counts as zero."""
        if not isinstance(batches, int) or batches < 1:
            raise ConfigError(f"batches must be an integer of at least 1, not {batches!r}.")
        ranks = self._count_ranks()
        self._follow_parameters()
        if ranks > 1 and not self._ranks_agree:
            self._compare_layouts(ranks)
        if not self._buckets:
            return

        # The first bucket also counts, for each parameter, the ranks that have its gradient.
        holders = self._buckets[0].tail
        missing = [index for index, param in enumerate(self._reduced) if param.grad is None]
        holders.fill_(1)
        if missing:
            holders[missing] = 0

        transfers = []
        for bucket in self._buckets:
            bucket.pack(1 / (ranks * batches))
            transfers.append(dist.all_reduce(bucket.flat, group=self.group, async_op=True) if ranks > 1 else None)

        unused: set[Tensor] = set()
        for bucket, transfer in zip(self._buckets, transfers, strict=True):
            if transfer is not None:
                transfer.wait()
            if missing and bucket is self._buckets[0]:
                unused = {param for param, count in zip(self._reduced, holders.tolist(), strict=True) if not count}
            bucket.unpack(unused)

    def _count_ranks(self) -> int:
        if dist.is_available() and dist.is_initialized():
            if dist.get_rank(self.group) < 0:
                raise RuntimeError(f"Rank {dist.get_rank()} is not in this reducer's process group.")
            return dist.get_world_size(self.group)
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise RuntimeError("WORLD_SIZE is above 1, but torch.distributed.init_process_group() was not called.")
        return 1

    def _follow_parameters(self) -> None:
        """Frozen parameters are not sent. One that thaws, or a model that moves, changes the layout."""
        needed = []
        for param, name in self._names.items():
            grad = param.grad
            if grad is not None and grad.layout != torch.strided:
                raise TypeError(f"{name} has a sparse gradient, which GradReducer cannot reduce. Use DDP.")
            if grad is not None or param.requires_grad or param in self._layout:
                needed.append(param)
        if len(needed) != len(self._layout) or any(self._layout[p] != _signature(p) for p in needed):
            self._lay_out(needed)

    def _lay_out(self, params: list[Tensor]) -> None:
        for param in params:
            if not param.is_floating_point():
                raise TypeError(f"{self._names[param]} is {param.dtype}; GradReducer takes real floating point.")
        dtypes = [self.dtype or gradient_dtype(param) for param in params]
        self._buckets: list[Bucket] = []
        for indices in plan_buckets(params, dtypes, self.bucket_cap_mb):
            members, extra = [params[index] for index in indices], 0 if self._buckets else len(params)
            self._buckets.append(Bucket(members, dtypes[indices[0]], extra, self.gradient_as_bucket_view, self.backend))
        self._reduced = params
        self._layout = {param: _signature(param) for param in params}
        self._ranks_agree = False

    def _compare_layouts(self, ranks: int) -> None:
        """Unequal layouts would hang, or average unrelated tensors."""
        positions = {param: index for index, param in enumerate(self._names)}
        layout = [(b.flat.dtype, [(positions[p], tuple(p.shape), p.dtype) for p in b.params]) for b in self._buckets]
        mine = torch.tensor([zlib.crc32(repr(layout).encode())], device=next(iter(self._names)).device)
        everyone = [torch.empty_like(mine) for _ in range(ranks)]
        dist.all_gather(everyone, mine, group=self.group)
        differing = [rank for rank, other in enumerate(everyone) if not torch.equal(other, everyone[0])]
        if differing:
            raise RuntimeError(
                f"GradReducer's layout on ranks {differing} differs from rank 0's. Every rank needs the same "
                "parameters (order, shapes, dtypes, requires_grad), wire dtype and bucket_cap_mb."
            )
        self._ranks_agree = True


def _signature(param: Tensor) -> tuple[object, ...]:
    return param.shape, gradient_dtype(param), param.device, param.is_contiguous()


def _names_by_parameter(params: Iterable[Tensor] | Iterable[tuple[str, Tensor]]) -> dict[Tensor, str]:
    if isinstance(params, Tensor):
        raise TypeError("GradReducer takes an iterable of parameters, not one tensor.")
    names: dict[Tensor, str] = {}
    for index, item in enumerate(params):
        name, param = (f"Parameter {item[0]!r}", item[1]) if isinstance(item, tuple) else (f"Parameter {index}", item)
        if not isinstance(param, Tensor):
            raise TypeError(f"{name} is a {type(param).__name__}, not a tensor.")
        if is_sharded(param):
            raise TypeError(f"{name} is a DTensor. FSDP reduces its own gradients; do not add a GradReducer.")
        names.setdefault(param, name)
    if not names:
        raise ValueError("GradReducer got no parameters. Was the iterator already used?")
    return names
