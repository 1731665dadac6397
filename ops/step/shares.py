"""Clipping by shares, for a step whose tensors are updated before the global norm is known.

Each tensor may have a share s of the squared `max_grad_norm`, and the shares sum to 1:

    s = 0.95 h + 0.05 / n        h <- 0.9 h + 0.1 |g|^2 / (sum of |g|^2 over all n tensors)
"""

from __future__ import annotations

import torch
from torch import Tensor

from halfstep.ops.step.result import Correction, StepResult, Total, decide, judge, scalar_dtype, scalar_on
from halfstep.ops.tensors import memory

_EVEN_PART = 0.05
_MEMORY = 0.9


class Shares:
    """One step's account, with an element for each slot.

    `history` holds each h, all zero at first, and -1 for a parameter that is not trained. It is None without
    clipping. Only `conclude` sums over the parameters of other ranks, because a pipeline stage that waited for the
    others during backward would wait for ever. So where ranks hold different parameters, `even` stands for 1 / n.
    """

    def __init__(
        self,
        count: int,
        device: torch.device,
        scale: float | Tensor,
        max_norm: float | None,
        history: Tensor | None,
        even: Tensor | None = None,
    ) -> None:
        dtype = scalar_dtype(device)
        self.device = device
        self.scale = scalar_on(device, scale)
        self.sums = memory.zeros((count,), dtype, device)
        self.skipped = memory.zeros((count,), torch.bool, device)
        self.factors = memory.empty((count,), dtype, device)
        self.correction = Correction(self.skipped, self.factors)
        self._clips = history is not None
        if history is None or not max_norm:
            self.limits = torch.zeros_like(self.sums)  # which the kernels take for no limit
            return
        known = self._history = history.to(dtype).clamp(min=0)
        known_total = known.sum()
        if even is None:
            known = known / known_total
            even = (history >= 0).sum(dtype=dtype).clamp(min=1).reciprocal()
        shares = torch.where(known_total > 0, (1 - _EVEN_PART) * known + _EVEN_PART * even, even)
        self.limits = shares.sqrt() * max_norm

    def note(self, sums: Tensor) -> None:
        """Takes some slots' sums of squares, with zeros for the others. A bucket that failed may come again."""
        torch.maximum(self.sums, sums.to(self.sums), out=self.sums)

    def include(self, sums: Tensor) -> Correction:
        self.note(sums)
        _, skipped, factor = judge(self.sums, self.scale, self.limits if self._clips else None)
        return Correction(skipped, factor)

    def conclude(self, sum_over_ranks: Total) -> tuple[StepResult, Tensor | None]:
        """The result, and the next `history`, which stays as it was unless the step was finite."""
        if not self._clips:
            return decide(self.sums, self.scale, 0, sum_over_ranks(self.sums)), None
        total, known_total = sum_over_ranks(torch.stack([self.sums, self._history], dim=1))
        result = decide(self.sums, self.scale, 0, total)
        seen = self.sums / total
        blended = torch.where(known_total > 0, _MEMORY * self._history / known_total + (1 - _MEMORY) * seen, seen)
        return result, torch.where(result.skipped | (total == 0), self._history, blended)
