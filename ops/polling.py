"""Reads a count that the device keeps, without making the host wait for it."""

from __future__ import annotations

import torch
from torch import Tensor

PATIENCE = 50  # skipped steps in a row, before giving up
_CUDA_POLL_INTERVAL = 4


class Poller:
    """For a count that grows by at most one in each step."""

    def __init__(self) -> None:
        self._steps_to_poll = 0
        self._in_flight: tuple[Tensor, torch.cuda.Event] | None = None
        self._previous: Tensor | None = None

    def has_run_out(self, count: Tensor) -> bool:
        """Call once for each step. Returns whether the count is known by now to have reached `PATIENCE`."""
        self._steps_to_poll -= 1
        if count.is_cpu:
            return self._poll_now(count)
        return self._poll_in_background(count) if count.is_cuda else self._poll_rarely(count)

    def _poll_now(self, count: Tensor) -> bool:
        return count.tolist() >= PATIENCE  # type: ignore[operator]

    def _poll_in_background(self, count: Tensor) -> bool:
        if self._steps_to_poll > 0:
            return False
        self._steps_to_poll = _CUDA_POLL_INTERVAL
        arrived = self._in_flight
        event = torch.cuda.Event()
        self._in_flight = (count.to("cpu", non_blocking=True), event)
        event.record(torch.cuda.current_stream(count.device))
        if arrived is None:
            return False
        earlier, copied = arrived
        # The copy is several steps old. Insisting on it makes every rank give up at the same step.
        if not copied.query():
            copied.synchronize()
        return int(earlier) >= PATIENCE

    def _poll_rarely(self, count: Tensor) -> bool:
        # On XLA the previous step's count is already computed; reading this step's would compile a new graph.
        previous = self._previous
        self._previous = count
        if previous is None or self._steps_to_poll > 0:
            return False
        self._steps_to_poll = PATIENCE - int(previous.cpu())
        return self._steps_to_poll <= 0
