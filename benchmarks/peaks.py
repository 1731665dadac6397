"""The most memory that some work holds at once, on a GPU or on the CPU under Linux."""

from __future__ import annotations

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

Result = TypeVar("Result")

_M_MMAP_THRESHOLD = -3  # of glibc's mallopt


def peak_bytes(work: Callable[[], Result], device: torch.device) -> tuple[int, Result]:
    """Beyond what was held before. On a GPU it counts tensors, and on the CPU all of the process's resident pages."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before, result = torch.cuda.memory_allocated(device), work()
        return torch.cuda.max_memory_allocated(device) - before, result
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # or freed tensors of up to 32 MiB would stay resident
    libc.malloc_trim(0)  # or the work would reuse freed memory that is still resident
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, result = _resident("VmRSS"), work()
    return _resident("VmHWM") - before, result


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])
