"""Buffers with guard bytes on both sides, which are checked after every launch."""

import ctypes
import math
import os
import weakref

import torch

# NaN in every float format, so that reading a guard spoils the result too. AddressSanitizer has better ones.
GUARD = b"" if "asan" in os.environ.get("LD_PRELOAD", "") else b"\xff" * 64
_live = {}


def guarded(shape, dtype, device="cpu"):
    """An uninitialised tensor. Like its guards, it is full of NaN."""
    size = math.prod(shape) * dtype.itemsize
    whole = torch.full((size + 2 * len(GUARD),), 0xFF, dtype=torch.uint8, device=device)
    if whole.is_cpu:
        start = whole.data_ptr()
        guards = ((ctypes.c_char * len(GUARD)).from_address(at) for at in (start, start + len(GUARD) + size))
        _live[start] = (weakref.ref(whole.untyped_storage()), size, *guards)
    return whole[len(GUARD) : len(GUARD) + size].view(dtype).view(tuple(shape)).data


def check_guards(culprit):
    """Reports every damaged buffer at once, so that the next culprit is not blamed for one of them."""
    damaged = []
    for start, (reference, size, before, after) in list(_live.items()):
        storage = reference()
        if storage is None or storage.data_ptr() != start:
            _live.pop(start, None)
        elif not before.raw == after.raw == GUARD:
            del _live[start]
            damaged.append(size)
    assert not damaged, f"{culprit} wrote outside a buffer of {' and of '.join(map(str, damaged))} bytes"


def forget_guards():
    """Or every launch would check the buffers of earlier tests, until their garbage is collected."""
    _live.clear()
