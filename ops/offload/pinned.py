"""Host memory that a GPU can copy from while it computes. torch's own rounds each size up to a power of two."""

from __future__ import annotations

import contextlib
import mmap
import re
import sys
from pathlib import Path

import torch
from torch import Tensor

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU


class _Pages(mmap.mmap):
    """Shared ones, which a forked data loader does not copy. They stay pinned until their tensor's storage is freed."""

    pinned: tuple[int, torch.device] | None = None

    def __del__(self) -> None:
        if self.pinned is not None and not sys.is_finalizing():
            address, device = self.pinned
            with contextlib.suppress(RuntimeError):  # in a forked process, or after CUDA has failed
                torch.cuda.synchronize(device)  # a copy may be under way
                torch.cuda.cudart().cudaHostUnregister(address)


def host_copy(tensor: Tensor, device: torch.device, order: tuple[int, ...] | None = None) -> Tensor:
    """A copy for `device` to work on, contiguous in this order of dimensions. Raises MemoryError."""
    order = order or tuple(range(tensor.dim()))
    with torch.inference_mode(False), torch.no_grad():
        flat = _empty(tensor.nbytes, device).view(tensor.dtype)
        walked = flat.view([tensor.shape[dim] for dim in order])
        return walked.permute(*map(order.index, range(len(order)))).detach().copy_(tensor)


def is_on_host_for(tensor: Tensor, device: torch.device) -> bool:
    return tensor.is_cpu and (device.type != "cuda" or tensor.is_pinned())


def _empty(size: int, device: torch.device) -> Tensor:
    # Pinning touches every page, and Linux would then kill the process instead of refusing.
    if size > (available := _available_bytes()):
        raise MemoryError(f"only {available / 1e9:.2f} GB more are available")
    if device.type != "cuda":
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    try:
        pages = _Pages(-1, size)
    except OSError as error:
        raise MemoryError(f"the system refused {size:,} more bytes: {error.strerror}") from None
    tensor = torch.frombuffer(pages, dtype=torch.uint8)
    with torch.cuda.device(device):
        if status := int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), size, _PORTABLE)):
            with contextlib.suppress(RuntimeError):  # CUDA reports the failure once more, at the next launch
                torch.ones(1, device=device)
            raise MemoryError(f"CUDA could not pin {size:,} more bytes (error {status})")
    pages.pinned = tensor.data_ptr(), device
    return tensor


def _available_bytes() -> float:
    info = Path("/proc/meminfo")
    found = re.search(r"MemAvailable:\s*(\d+) kB", info.read_text()) if info.exists() else None
    return 1024 * int(found[1]) if found else float("inf")
