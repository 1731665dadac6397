"""Runs a kernel's machine code. The core asks Python to decode each instruction the first time that it is reached."""

import ctypes
import functools
import struct
from collections import Counter
from ctypes import CFUNCTYPE, POINTER, Structure, c_bool, c_char, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass

import numpy as np

from virtual_gpu import native
from virtual_gpu.cubin import Kernel
from virtual_gpu.decoder import Instruction, decode
from virtual_gpu.errors import KernelFault, UnknownInstruction

PARAMETERS_AT = {80: 0x160, 90: 0x210}  # in constant bank 0, by architecture
_SHARED_WINDOW, _LOCAL_WINDOW = 1 << 56, 2 << 56  # as in core/warp.h
_Decode = CFUNCTYPE(c_bool, c_uint32)


class _Bytes(Structure):
    _fields_ = (("data", c_char_p), ("size", c_uint64))


class _Launch(Structure):
    _fields_ = (
        ("code", POINTER(Instruction)),
        ("executed", c_void_p),
        *((name, c_uint32) for name in ("length", "grid", "threads", "shared_bytes", "stack_bytes")),
        ("device", c_int),
        ("banks", _Bytes * 4),
        ("decode", _Decode),
        ("find_allocation", c_void_p),
        ("touch", c_void_p),
        ("race", c_char_p),
        ("failed_at", c_uint32),
        ("failure", c_char * 320),
    )


@dataclass(frozen=True)
class Launch:
    """A launch that has finished."""

    kernel: Kernel
    device: int
    grid: int
    places: np.ndarray  # the instructions that ran, by their index in kernel.lines
    counts: np.ndarray  # how many times a warp ran each

    @property
    def instructions(self):
        """Counted for all 32 lanes, since an idle lane takes as long as a busy one."""
        return 32 * int(self.counts.sum())

    def profile(self):
        """(address, text, instructions) for each line that ran."""
        ran = zip(self.places.tolist(), self.counts.tolist(), strict=True)
        return [(16 * place, self.kernel.lines[place][0], 32 * count) for place, count in ran]

    def opcodes(self):
        totals = Counter()
        for _, text, instructions in self.profile():
            totals[text.split()[text.startswith("@")].partition(".")[0]] += instructions
        return totals


class Executable:
    """A kernel that is loaded on one device."""

    def __init__(self, kernel, architecture, device_index):
        self.kernel, self.device = kernel, device_index
        self._parameters_at = PARAMETERS_AT[architecture]
        self.parameter_bytes = len(kernel.banks[0]) - self._parameters_at
        self._code = (Instruction * len(kernel.lines))()
        self._decoding_error = None

    def run(self, parameters, grid, threads, dynamic_shared_bytes=0):
        kernel = self.kernel
        sizes = struct.pack("<6I2QI", threads, 1, 1, grid, 1, 1, _SHARED_WINDOW, _LOCAL_WINDOW, kernel.stack_bytes)
        banks = {**kernel.banks, 0: sizes.ljust(self._parameters_at, b"\0") + parameters}
        executed = np.zeros(len(kernel.lines), np.uint64)
        launch = _Launch(self._code, executed.ctypes.data, len(executed), grid, threads)
        launch.shared_bytes, launch.stack_bytes = kernel.shared_bytes + dynamic_shared_bytes, kernel.stack_bytes
        launch.banks[:] = [_Bytes(bank, len(bank)) for bank in banks.values()]
        launch.device = self.device
        launch.find_allocation = ctypes.cast(native.device().find_allocation, c_void_p)
        launch.touch = ctypes.cast(native.device().touch_in_kernel, c_void_p)
        launch.decode = _Decode(self._decode)
        if not native.core().run_grid(ctypes.byref(launch)):
            error, self._decoding_error = self._decoding_error, None
            raise error or KernelFault(f"{self._describe(launch.failed_at)}: {launch.failure.decode()}.")
        native.raise_if(launch.race)
        places = executed.nonzero()[0]
        return Launch(kernel, self.device, grid, places, executed[places])

    def _decode(self, index):
        # An exception cannot pass through the core, so `run` raises it.
        try:
            self._code[index] = _decoded(*self.kernel.lines[index])
            return True
        except UnknownInstruction as error:
            self._decoding_error = UnknownInstruction(f"{self._describe(index)}: {error}. See virtual_gpu/opcodes.py.")
        except BaseException as error:
            self._decoding_error = error
        return False

    def _describe(self, index):
        return f"Kernel {self.kernel.name} on cuda:{self.device}, at {16 * index:#x}, `{self.kernel.lines[index][0]}`"


@functools.lru_cache(maxsize=1 << 16)
def _decoded(text, immediate):
    return decode(text, immediate, lambda name: ctypes.cast(getattr(native.core(), f"run_{name}"), c_void_p))
