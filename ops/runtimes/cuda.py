"""The GPU's kernels: one thread block for each work item, on torch's current stream."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import Structure
from typing import Any

from torch import Tensor

from halfstep.ops import abi
from halfstep.ops.errors import KernelError
from halfstep.ops.runtimes.base import Runtime
from halfstep.ops.runtimes.driver import Driver
from halfstep.ops.runtimes.sources import LISTS, Program

_THREADS = 256  # kThreads in csrc/cuda/lanes.cuh


class CudaRuntime(Runtime):
    name = "cuda"
    # Large enough that finding a chunk's tensor costs little, and small enough that the last wave is short.
    update_chunk_blocks = 128
    list_chunk_elements = 1 << 15

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver.device, driver.kind)
        self._driver = driver
        self._captured: dict[int, Tensor] = {}

    def _load(self, program: Program, name: str) -> Any:
        if self.is_capturing():
            raise KernelError("A kernel cannot be loaded while a CUDA graph is captured. Take one warm-up step first.")
        return self._driver.load(program, name)

    def launch(self, kernel: Any, args: Structure, items: int) -> None:
        if items:
            self._driver.launch(kernel, args, items, _THREADS)

    def upload(self, address: int, payload: bytes) -> None:
        # One launch stays under the 4,096 bytes of parameters that every driver takes.
        for start in range(0, len(payload), 8 * abi.UPLOAD_WORDS):
            part = payload[start : start + 8 * abi.UPLOAD_WORDS]
            args = abi.UploadArgs(address + start, len(part) // 8)
            ctypes.memmove(args.words, part, len(part))
            self.launch(self.kernel(LISTS, "upload"), args, 1)

    def is_capturing(self) -> bool:
        return self._driver.is_capturing()

    def queue(self) -> object:
        return object() if self._driver.is_capturing() else self._driver.current_stream()

    def hold(self, buffers: Sequence[Tensor]) -> None:
        if self.is_capturing():
            # Nobody tells us when the graph is gone, so these few kilobytes stay.
            self._captured.update({id(buffer): buffer for buffer in buffers})
        else:
            self._driver.record_stream(buffers)
