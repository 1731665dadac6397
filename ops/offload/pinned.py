"""Host memory that a GPU can copy from while it computes. torch's own rounds each size up to a power of two."""

from __future__ import annotations

import contextlib
import mmap
import sys

import torch
from torch import Tensor

from halfstep.ops.errors import warn_once
from halfstep.ops.offload.host_memory import require_host_memory

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU
_PAGEABLE = "_halfstep_pageable"  # marks a storage that the system would not pin


class _Pages(mmap.mmap):
    """Shared ones, which a forked data loader does not copy. They stay pinned until their tensor's storage is freed."""

    pinned: tuple[int, torch.device] | None = None

    def __del__(self) -> None:
        if self.pinned is not None and not sys.is_finalizing():
            address, device = self.pinned
            with contextlib.suppress(RuntimeError):  # in a forked process, or after CUDA has failed
                torch.cuda.synchronize(device)  # a copy may be under way
                torch.cuda.cudart().cudaHostUnregister(address)


def host_copy(tensor: Tensor, device: torch.device) -> Tensor:
    """A contiguous copy for `device` to work on. Raises MemoryError.

    It is pinned as far as the system allows, which on Windows is half of its memory.
    """
    with torch.inference_mode(False), torch.no_grad():
        return _empty(tensor.nbytes, device).view(tensor.dtype).view(tensor.shape).detach().copy_(tensor)


def is_on_host_for(tensor: Tensor, device: torch.device) -> bool:
    """Whether it is where `host_copy` would put it."""
    if not tensor.is_cpu:
        return False
    return device.type != "cuda" or tensor.is_pinned() or hasattr(tensor.untyped_storage(), _PAGEABLE)


def _empty(size: int, device: torch.device) -> Tensor:
    require_host_memory(size)
    if device.type != "cuda" or not size:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    try:
        pages = _Pages(-1, size)
    except OSError as error:
        raise MemoryError(f"the system refused {size:,} more bytes: {error.strerror}") from None
    tensor = torch.frombuffer(pages, dtype=torch.uint8)
    with torch.cuda.device(device):
        refused = int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), size, _PORTABLE))
    if not refused:
        pages.pinned = tensor.data_ptr(), device
        return tensor
    with contextlib.suppress(RuntimeError):  # CUDA reports the failure once more, at the next launch
        torch.ones(1, device=device)
    warn_once("The system pins no more memory, so the rest is pageable. Its copies to and from the GPU are slower.")
    setattr(tensor.untyped_storage(), _PAGEABLE, True)
    return tensor
