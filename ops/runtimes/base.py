"""What the kernels' callers need from a platform."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from ctypes import Structure
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.runtimes.sources import Program
from halfstep.ops.tensors import memory


class Runtime(ABC):
    """Compiles and launches kernels for one device."""

    name: str
    update_chunk_blocks: int  # blocks in one work item of an update
    list_chunk_elements: int  # elements in one work item of a norm or a copy
    tile_columns = 256  # the width of a work item of the norm, where a moment is factored

    def __init__(self, device: torch.device, kind: str) -> None:
        self.device = device
        self.kind = kind  # devices of one kind run a kernel alike
        self._kernels: dict[tuple[Program, str], Any] = {}

    def kernel(self, program: Program, name: str) -> Any:
        if (program, name) not in self._kernels:
            self._kernels[program, name] = self._load(program, name)
        return self._kernels[program, name]

    @abstractmethod
    def _load(self, program: Program, name: str) -> Any: ...

    @abstractmethod
    def launch(self, kernel: Any, args: Structure, items: int) -> None:
        """Runs `items` work items."""

    @abstractmethod
    def upload(self, address: int, payload: bytes) -> None: ...

    def is_capturing(self) -> bool:
        """Whether launches are being recorded in a graph, and not run."""
        return False

    def queue(self) -> object:
        """Equal for two calls whose launches go to the same stream, unless a graph is recording them."""
        return None

    def hold(self, buffers: Sequence[Tensor]) -> None:  # noqa: B027
        """Keeps the memory of these buffers from being reused while the next launches may still need it."""


class Table:
    """Bytes that the host writes and the kernels read."""

    def __init__(self, runtime: Runtime, size: int) -> None:
        self._runtime = runtime
        self.buffer = memory.empty((size // 8,), torch.int64, runtime.device)
        self.address = self.buffer.data_ptr()
        self._held: bytes | None = None
        self._replayable = False

    def keep_at(self, payload: bytes) -> None:
        """For a table that only ever holds this payload."""
        if self._held is None:
            self._runtime.upload(self.address, payload)
            self._held = None if self._runtime.is_capturing() else payload

    def write(self, payload: bytes) -> None:
        # Once a graph writes to the table, the host no longer knows what it holds.
        self._replayable = self._replayable or self._runtime.is_capturing()
        if self._replayable or payload != self._held:
            self._runtime.upload(self.address, payload)
            self._held = payload
