"""Notices steps that clipping skips for ever. With a loss scale, the scaler does that."""

from __future__ import annotations

import torch
from torch import Tensor

from halfstep.ops.polling import PATIENCE, Poller
from halfstep.ops.step.result import StepResult


class SkipCounter:
    def __init__(self) -> None:
        self._poller = Poller()
        self._in_a_row: Tensor | None = None

    def observe(self, result: StepResult) -> None:
        """Raises FloatingPointError once too many steps in a row were skipped. It waits only to word that error."""
        skipped = result.skipped
        if skipped.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        if self._in_a_row is None:
            self._in_a_row = torch.zeros_like(skipped, dtype=torch.int64)
        self._in_a_row = (self._in_a_row.to(skipped.device) + 1) * skipped
        if self._poller.has_run_out(self._in_a_row) and skipped:
            self._in_a_row = None
            self._poller = Poller()
            culprit = result.first_bad_name or "a parameter on another rank"
            raise FloatingPointError(
                f"{PATIENCE} steps in a row were skipped, because the gradient of {culprit} is not finite. The loss "
                "may still look normal. torch.autograd.detect_anomaly() finds the operation."
            )
