"""Clipping by shares, for a step whose tensors are updated before the global norm is known.

Each tensor may have a share s of the squared `max_grad_norm`, and the shares sum to 1:

    s = 0.95 h + 0.05 / n        h <- 0.9 h + 0.1 |g|^2 / (sum of |g|^2 over all n tensors)
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from halfstep.ops.step.result import Correction, StepResult, decide, judge, scalar_dtype, scalar_on
from halfstep.ops.tensors import memory

_EVEN_PART = 0.05
_MEMORY = 0.9


class Shares:
    """One step's account, with an element for each slot.

    `history` holds each h, all zero at first, and -1 for a parameter that is not trained. It is None without
    clipping. `total` sums over the parameters of all ranks.
    """

    def __init__(
        self,
        count: int,
        device: torch.device,
        scale: float | Tensor,
        max_norm: float | None,
        history: Tensor | None,
        total: Callable[[Tensor], Tensor],
    ) -> None:
        dtype = scalar_dtype(device)
        self.scale, self.sums = scalar_on(device, scale), memory.zeros((count,), dtype, device)
        self.correction = Correction(memory.zeros((count,), torch.bool, device), memory.empty((count,), dtype, device))
        self._total, self._clips = total, history is not None
        if history is None or not max_norm:
            self.limits = torch.zeros_like(self.sums)  # which the kernels take for no limit
            return
        known = history.to(dtype).clamp(min=0)
        known_total, tensors = total(torch.stack([known, (history >= 0).to(dtype)], dim=1))
        self._has_history, self._history, even = known_total > 0, known / known_total, 1 / tensors.clamp(min=1)
        shares = torch.where(self._has_history, (1 - _EVEN_PART) * self._history + _EVEN_PART * even, even)
        self.limits = shares.sqrt() * max_norm

    def include(self, sums: Tensor) -> Correction:
        """For some slots' sums of squares, with zeros for the others."""
        sums = sums.to(self.sums.device, self.sums.dtype)
        self.sums += sums
        _, skipped, factor = judge(sums, self.scale, self.limits if self._clips else None)
        return Correction(skipped, factor)

    def conclude(self) -> tuple[StepResult, Tensor | None]:
        """The result, and the next `history`, which stays as it was unless the step was finite."""
        total = self._total(self.sums)
        result = decide(self.sums, self.scale, 0, total)
        if not self._clips:
            return result, None
        seen = self.sums / total
        blended = torch.where(self._has_history, _MEMORY * self._history + (1 - _MEMORY) * seen, seen)
        return result, torch.where(result.skipped | (total == 0), self._history.nan_to_num(), blended)
