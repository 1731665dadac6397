"""The first pass of a step: one read of the gradients that yields the norm, the factor and the skip flag."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.ops import backends
from halfstep.ops.kernels.lists import TensorList
from halfstep.ops.portable.lists import square_sum
from halfstep.ops.runtimes.base import Runtime
from halfstep.ops.step.result import StepResult, decide, scalar_dtype
from halfstep.ops.tensors.fingerprint import Fingerprint
from halfstep.ops.tensors.layout import refuse_released
from halfstep.ops.tensors.sharding import ShardSum, is_sharded, local_part, local_parts


class Gradients:
    """A set of gradients, by their positions among `count` parameters, each with the runtime that will read it."""

    def __init__(self, grads: Mapping[int, Tensor], runtimes: Sequence[Runtime | None], count: int) -> None:
        self._count = count
        self.device = next(iter(grads.values())).device
        shares: dict[Runtime | None, dict[int, Tensor]] = defaultdict(dict)
        for (index, grad), runtime in zip(grads.items(), runtimes, strict=True):
            shares[runtime][index] = local_part(grad)
        self._portable = list(shares.pop(None, ()))
        self.lists = {runtime: TensorList(runtime, share, count) for runtime, share in shares.items() if runtime}
        self.shard_sum = ShardSum.needed_for(grads, count)

    def point_at(self, local_grads: Mapping[int, Tensor]) -> None:
        refuse_released(local_grads[index] for index in self._portable)
        for tensors in self.lists.values():
            tensors.point_at(list(map(local_grads.__getitem__, tensors.indices)))

    def measure(
        self, local_grads: Mapping[int, Tensor], scale: float | Tensor | None, max_norm: float | None
    ) -> StepResult:
        """Call `point_at` first."""
        scale, max_norm = 1.0 if scale is None else scale, max_norm or 0.0
        if len(self.lists) == 1 and not self._portable and self.shard_sum is None:
            return next(iter(self.lists.values())).decide(scale, max_norm)
        dtype = scalar_dtype(self.device)
        parts = [tensors.square_sums() for tensors in self.lists.values()]
        if self._portable:
            sums = [torch.zeros((), dtype=dtype, device=self.device)] * self._count
            for index in self._portable:
                sums[index] = square_sum(local_grads[index]).to(self.device, dtype)
            parts.append(torch.stack(sums))
        total = functools.reduce(torch.add, (part.to(self.device, dtype) for part in parts))
        return decide(total if self.shard_sum is None else self.shard_sum(total), scale, max_norm)


def verdict_without_gradients(device: torch.device, scale: float | Tensor | None) -> StepResult:
    return decide(torch.zeros(1, dtype=scalar_dtype(device), device=device), 1.0 if scale is None else scale, 0)


class GradientMeter:
    """Measures dense, real gradients for an optimizer that cannot. It keeps its tables from call to call."""

    def __init__(self, backend: str = "auto") -> None:
        self._backend = backends.checked_backend(backend)
        self._outline: list[Any] = []
        self._known = Fingerprint([])

    def __reduce__(self) -> tuple[type[GradientMeter], tuple[str]]:
        return GradientMeter, (self._backend,)

    @torch.no_grad()
    def __call__(
        self, grads: Sequence[Tensor | None], scale: float | Tensor | None = None, max_norm: float | None = None
    ) -> StepResult:
        """`first_bad` of the result is a position in `grads`, where a missing gradient is None."""
        present = {index: _summed(grad) for index, grad in enumerate(grads) if grad is not None}
        if not present:
            return verdict_without_gradients(scale.device if isinstance(scale, Tensor) else torch.device("cpu"), scale)
        parts = local_parts(list(present.values()))
        outline = [len(grads), list(present), list(map(type, present.values()))]
        if outline != self._outline or not self._known.matches(parts):
            runtimes = [backends.select(self._backend, [part]) for part in parts]
            self._gradients = Gradients(present, runtimes, len(grads))
            self._outline, self._known = outline, Fingerprint(parts)
        local_grads = dict(zip(present, parts, strict=True))
        self._gradients.point_at(local_grads)
        return self._gradients.measure(local_grads, scale, max_norm)


def _summed(grad: Any) -> Tensor:
    """A norm cannot be taken from the terms of a sum that is still pending."""
    if not is_sharded(grad) or not any(placement.is_partial() for placement in grad.placements):
        return grad
    from torch.distributed.tensor import Replicate

    return grad.redistribute(placements=[Replicate() if p.is_partial() else p for p in grad.placements])
