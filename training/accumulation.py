"""Sums the 16-bit gradients of many batches in fp32. In 16 bits the sum drifts, and then stops growing."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from halfstep.ops.tensors.sharding import local_part


class GradientSums:
    """Holds the sum between batches, for the optimizers and strategies that need `.grad` in the weight's dtype."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self.params = list(params)
        self._sums: dict[Tensor, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return 4 * sum(local_part(param).numel() for param in self.params)

    @torch.no_grad()
    def take(self) -> None:
        """After each backward pass but the last."""
        for param in self.params:
            if param.grad is not None:
                earlier = self._sums.get(param)
                self._sums[param] = param.grad.float() if earlier is None else earlier.add_(param.grad)
                param.grad = None

    @torch.no_grad()
    def hand_back(self) -> None:
        """Before the last backward pass, in which DDP sends `.grad` away. So the sum is rounded twice in all."""
        while self._sums:
            param, total = self._sums.popitem()
            param.grad = total.to(param.dtype)
