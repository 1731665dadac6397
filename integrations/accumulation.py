"""Decides when the 16-bit gradients of a step's batches are summed in fp32. In 16 bits the sum drifts, then stalls."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from halfstep.ops.tensors.sharding import local_part

MANY_BATCHES = 8


@dataclass(frozen=True)
class Accumulation:
    widens_grad: bool = False  # the optimizer has `gradients="fp32"`
    keeps_sums: bool = False  # the loop has `GradientSums`

    @property
    def is_exact(self) -> bool:
        return self.widens_grad or self.keeps_sums


def plan_accumulation(
    gradients: str | None, batches: int, *, is_16_bit: bool = True, can_widen: bool = True, exact: bool | None = None
) -> Accumulation:
    """Decides how a step's batches are summed. It prefers an fp32 `.grad`, which is cheaper than sums beside `.grad`.

    Args:
        gradients: The mode that the user chose. None, for no choice, sums in fp32 from `MANY_BATCHES` batches on.
        batches: How many batches a step takes.
        is_16_bit: Whether any trained weight has 16 bits.
        can_widen: Whether `.grad` may be wider than its weight. DDP does not allow that.
        exact: Overrules the number of batches, if it is not None.
    """
    if exact is None:
        exact = gradients is None and batches >= MANY_BATCHES
    wants_fp32 = gradients == "fp32" or (gradients in (None, "native") and exact and batches > 1)
    if not (is_16_bit and wants_fp32):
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
