"""The most memory that some work holds at once, on a GPU or on the CPU under Linux."""

from __future__ import annotations

import ctypes
import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch

Result = TypeVar("Result")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of glibc's mallopt
_LARGEST_FROM_HEAP = 32 << 20  # what glibc settles on by itself


def peak_bytes(work: Callable[[], Result], device: torch.device) -> tuple[int, Result]:
    """Beyond what was held before. On a GPU it counts tensors, and on the CPU all of the process's resident pages.

    On the CPU, call it before any other large work: tensors that are cut from a grown heap stay resident when freed.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before, result = torch.cuda.memory_allocated(device), work()
        return torch.cuda.max_memory_allocated(device) - before, result
    with off_the_heap():
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before, result = _resident("VmRSS"), work()
        return _resident("VmHWM") - before, result


@contextmanager
def off_the_heap() -> Iterator[None]:
    """Inside, each tensor has pages of its own, which go back to the system when it is freed."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    libc.malloc_trim(0)  # or the work would reuse freed memory that is still resident
    yield
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_FROM_HEAP)


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])
