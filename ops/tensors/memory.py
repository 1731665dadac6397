"""Allocates every buffer that a kernel writes: optimizer state, tables and scratch space."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # state outlives the mode it was first needed in
        tensor = empty(shape, dtype, device)
        if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE:
            _prefer_huge_pages(tensor)
        return tensor.zero_()


def return_freed_memory() -> None:
    """glibc keeps freed memory until it is asked to return it to the system. Other C libraries have no such call."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _prefer_huge_pages(tensor: Tensor) -> None:
    """A step streams through all its state, and with small pages it misses the TLB at every 4 KiB."""
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
    ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
