"""Sums the 16-bit gradients of many batches in fp32. In 16 bits the sum drifts, and then stops growing."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.ops.tensors.sharding import local_part
from halfstep.training.settings.config import MANY_BATCHES, OptimizationConfig


@dataclass(frozen=True)
class Accumulation:
    widens_grad: bool = False  # `.grad` is fp32
    keeps_sums: bool = False  # the trainer has `GradientSums`

    @property
    def is_exact(self) -> bool:
        return self.widens_grad or self.keeps_sums


def plan_accumulation(
    config: OptimizationConfig, gradients: str | None, is_16_bit: bool, can_widen: bool
) -> Accumulation:
    """Decides how batches are summed. It prefers an fp32 `.grad`, which is cheaper than sums beside `.grad`."""
    batches, exact = config.update_freq, config.exact_accumulation
    if gradients == "release" and batches > 1:
        raise ConfigError(
            "optimizer.gradients=release applies each gradient at once, so optimization.update_freq must be 1. "
            "To accumulate in little memory, use optimizer.gradients=int8."
        )
    if gradients == "int8" and batches > 1 and exact:
        raise ConfigError("optimization.exact_accumulation=true contradicts optimizer.gradients=int8. Drop one.")
    if exact is None:
        exact = gradients is None and batches >= MANY_BATCHES
    if not is_16_bit or not (gradients == "fp32" or (gradients in (None, "native") and exact and batches > 1)):
        return Accumulation()
    if can_widen and hasattr(Tensor, "grad_dtype"):
        return Accumulation(widens_grad=True)
    return Accumulation(keeps_sums=batches > 1)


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
        """Adds each `.grad` to its sum and clears it. Call it after each backward pass but the last."""
        for param in self.params:
            if param.grad is not None:
                earlier = self._sums.get(param)
                self._sums[param] = param.grad.float() if earlier is None else earlier.add_(param.grad)
                param.grad = None

    @torch.no_grad()
    def hand_back(self) -> None:
        """Puts the sums in `.grad`, rounded. Call it before the last backward pass, during which DDP reduces them."""
        while self._sums:
            param, total = self._sums.popitem()
            param.grad = total.to(param.dtype)
