"""The area on a GPU that offloaded state passes through, and the two streams that fill and empty it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.ops.tensors import memory

#: While one bay is being filled, another is updated and a third emptied. The fourth lets the copies run ahead.
BAYS = 4
ALIGNMENT = 256


class Transfer(NamedTuple):
    """Consecutive items of a host tensor, and their place in a bay."""

    host: Tensor
    offset: int  # in bytes
    written: bool


@dataclass
class _Bay:
    memory: Tensor
    filled: Any = field(default_factory=lambda: torch.cuda.Event())
    updated: Any = field(default_factory=lambda: torch.cuda.Event())
    emptied: Any = field(default_factory=lambda: torch.cuda.Event())
    written: Sequence[range] = ()  # the host's addresses that it was last emptied into


class Staging:
    """For the optimizers on one GPU. It takes its memory at its first use."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.device = device
        self.bay_size = size // BAYS // ALIGNMENT * ALIGNMENT
        self._lock = threading.RLock()  # optimizers may step on several threads
        self._bays: list[_Bay] = []
        self._turn = 0
        self._busy = False

    def run(self, transfers: Sequence[Transfer], launch: Callable[[int], None]) -> None:
        """Copies in, calls `launch` with the address of the bay, and copies back. The host waits for none of it."""
        with self._lock:
            self._run(transfers, launch)

    def _run(self, transfers: Sequence[Transfer], launch: Callable[[int], None]) -> None:
        current = torch.cuda.current_stream(self.device)
        bay = self._next_bay(current)
        self._busy = True
        staged = [bay.memory[t.offset : t.offset + t.host.nbytes].view(t.host.dtype) for t in transfers]
        spans = [range(t.host.data_ptr(), t.host.data_ptr() + t.host.nbytes) for t in transfers]
        self._inward.wait_event(bay.emptied)
        for other in self._bays:
            if other is not bay and _overlap(other.written, spans):  # the last pass is still writing these back
                self._inward.wait_event(other.emptied)
        with torch.cuda.stream(self._inward):
            for transfer, place in zip(transfers, staged, strict=True):
                place.copy_(transfer.host, non_blocking=True)
        bay.filled.record(self._inward)
        current.wait_event(bay.filled)
        bay.memory.record_stream(current)
        try:
            launch(bay.memory.data_ptr())
        finally:
            self._empty(bay, current, transfers, staged)
        bay.written = [span for span, transfer in zip(spans, transfers, strict=True) if transfer.written]

    def _empty(self, bay: _Bay, current: Any, transfers: Sequence[Transfer], staged: Sequence[Tensor]) -> None:
        bay.updated.record(current)
        self._outward.wait_event(bay.updated)
        with torch.cuda.stream(self._outward):
            for transfer, place in zip(transfers, staged, strict=True):
                if transfer.written:
                    transfer.host.copy_(place, non_blocking=True)
        bay.emptied.record(self._outward)

    def wait(self) -> None:
        """Call before the host reads or writes offloaded state."""
        with self._lock:
            if self._busy:
                self._outward.synchronize()  # which has waited for everything else
                self._busy = False

    def _next_bay(self, current: Any) -> _Bay:
        if not self._bays:
            area = memory.empty((BAYS, self.bay_size), torch.uint8, self.device)
            self._inward, self._outward = torch.cuda.Stream(self.device), torch.cuda.Stream(self.device)
            self._inward.wait_stream(current)  # which may still be using what the allocator has just handed out
            area.record_stream(self._inward)
            area.record_stream(self._outward)
            self._bays = list(map(_Bay, area))
        self._turn += 1
        return self._bays[self._turn % BAYS]


_in_use: weakref.WeakValueDictionary[tuple[torch.device, int], Staging] = weakref.WeakValueDictionary()


def staging_on(device: torch.device, size: int) -> Staging:
    """The area that all optimizers share which ask for this size. It is freed with the last of them."""
    return _in_use.setdefault((device, size), Staging(device, size))


def _overlap(some: Sequence[range], others: Sequence[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in some for b in others)
