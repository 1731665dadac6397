"""What a step has found out about its gradients."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.ops.step.result import Correction, StepResult, scalar_on


class Outcome(NamedTuple):
    """`sums` has the squared norm of each gradient, still scaled. Only those at `positions` are of this step."""

    result: StepResult
    sums: Tensor | None = None
    divisor: float | Tensor = 1.0
    positions: Collection[int] = ()

    @property
    def correction(self) -> Correction | None:
        return None if self.sums is None else Correction(self.result.skipped, self.result.factor)

    def norms(self) -> Tensor | None:
        """For each parameter, on the device, and 0 where there was no gradient."""
        if self.sums is None:
            return None
        norms = (self.sums.sqrt() / scalar_on(self.sums.device, self.divisor)).float()
        if len(self.positions) < len(norms):
            present = torch.zeros(len(norms), dtype=torch.bool, device="cpu")
            present[list(self.positions)] = True
            norms = torch.where(present.to(norms.device, non_blocking=True), norms, 0)
        return norms
