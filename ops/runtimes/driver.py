"""Every call that needs a real GPU. The tests' emulator replaces this class and nothing else."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from ctypes import Structure
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.errors import KernelError
from halfstep.ops.runtimes import nvrtc
from halfstep.ops.runtimes.sources import Program
from halfstep.torch_compat import current_stream_handle


class Driver:
    def __init__(self, device: torch.device) -> None:
        if torch.version.hip:
            raise KernelError("The kernels run on NVIDIA GPUs only.")
        self.device = device
        self.kind = torch.cuda.get_device_name(device)
        major, minor = torch.cuda.get_device_capability(device)
        self._architecture = nvrtc.architecture_for(10 * major + minor)
        _call("cuInit", 0)
        # torch works in each device's primary context. It is retained for the life of the process, as are the modules.
        self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device.index))
        self._modules: dict[Program, Any] = {}

    def load(self, program: Program, name: str) -> Any:
        with self._in_context():
            if program not in self._modules:
                self._modules[program] = _call("cuModuleLoadData", nvrtc.cached_image(program, self._architecture))
            return _call("cuModuleGetFunction", self._modules[program], name.encode())

    def launch(self, kernel: Any, args: Structure, grid: int, threads: int) -> None:
        # The driver copies the parameters before it returns, also when a graph records the launch.
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(args))
        stream = nvrtc.bindings("driver").CUstream(self.current_stream())
        with self._in_context():
            _call("cuLaunchKernel", kernel, grid, 1, 1, threads, 1, 1, 0, stream, ctypes.addressof(parameters), 0)

    def current_stream(self) -> int:
        return current_stream_handle(self.device)

    def is_capturing(self) -> bool:
        if torch.cuda.current_device() == self.device.index:
            return torch.cuda.is_current_stream_capturing()
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()

    def record_stream(self, buffers: Sequence[Tensor]) -> None:
        stream = torch.cuda.current_stream(self.device)
        for buffer in buffers:
            buffer.record_stream(stream)

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        """A new thread has no context, and any thread may have another device's."""
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")


def _call(function: str, *arguments: Any) -> Any:
    return nvrtc.call("driver", function, *arguments)
