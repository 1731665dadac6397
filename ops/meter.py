"""The norm, the factor and the skip flag of plain lists of gradients, for optimizers that are not fused."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.list_cache import ListCache
from halfstep.ops.portable.lists import square_sums
from halfstep.ops.step.ranks import shard_sum_for
from halfstep.ops.step.result import StepResult, decide, scalar_dtype
from halfstep.ops.tensors.layout import refuse_released
from halfstep.ops.tensors.sharding import is_sharded, local_parts


class GradientMeter:
    """Measures dense, real gradients. It keeps its tables from call to call."""

    def __init__(self, backend: str = "auto") -> None:
        self._cache = ListCache(backend)
        self._outline: object = None

    def __reduce__(self) -> tuple[type[GradientMeter], tuple[str]]:
        return GradientMeter, (self._cache.backend,)

    @torch.no_grad()
    def __call__(
        self,
        grads: Sequence[Tensor | None],
        scale: float | Tensor | None = None,
        max_norm: float | None = None,
        total: Callable[[Tensor], Tensor] | None = None,
        apart: frozenset[int] = frozenset(),
    ) -> StepResult:
        """`first_bad` of the result is a position in `grads`, where a missing gradient is None.

        `total` sums over ranks that hold different parameters, and `apart` has the positions of those.
        """
        present = {index: _summed(grad) for index, grad in enumerate(grads) if grad is not None}
        parts, count = dict(zip(present, local_parts(list(present.values())), strict=True)), max(len(grads), 1)
        device = next((t.device for t in (*parts.values(), scale) if isinstance(t, Tensor)), torch.device("cpu"))
        outline = list(map(type, present.values())), apart
        if outline != self._outline or not self._cache.fits(parts, {}, count):
            self._cache.rebuild(parts, {}, count)
            self._shard_sum, self._outline = shard_sum_for(present, count, apart), outline
        scale, max_norm = 1.0 if scale is None else scale, max_norm or 0.0
        shares, portable = list(self._cache.pointed_at(parts, {})), self._cache.portable
        if len(shares) == 1 and not portable and self._shard_sum is None and total is None:
            return shares[0][0].decide(shares[0][1], scale, max_norm)
        refuse_released(parts[index] for index in portable)
        pieces = [kernels.square_sums(selection).to(device, scalar_dtype(device)) for kernels, selection in shares]
        if portable or not pieces:
            pieces.append(square_sums({index: (parts[index], None) for index in portable}, count, device))
        sums = functools.reduce(torch.add, pieces)
        sums = sums if self._shard_sum is None else self._shard_sum(sums)
        return decide(sums, scale, max_norm, None if total is None else total(sums))


def _summed(grad: Any) -> Tensor:
    """A norm cannot be taken from the terms of a sum that is still pending."""
    if not is_sharded(grad) or not any(placement.is_partial() for placement in grad.placements):
        return grad
    from torch.distributed.tensor import Replicate

    return grad.redistribute(placements=[Replicate() if p.is_partial() else p for p in grad.placements])
