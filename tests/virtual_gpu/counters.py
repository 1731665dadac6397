"""What a piece of a program has copied, waited for and allocated."""

import contextlib
import ctypes
from dataclasses import dataclass, fields

from virtual_gpu import native


@dataclass
class Counts:
    """The first five are `Counts` of device/streams.h."""

    to_device: int = 0  # bytes
    to_host: int = 0
    unpinned: int = 0  # those of both that were not copied straight from or to pinned memory
    syncs: int = 0  # times that the host waited for a GPU
    races: int = 0  # also those whose error was caught
    peak: int = 0  # the most bytes that were allocated on the GPU, with those from before


@contextlib.contextmanager
def counting(device=0):
    """Counts that are filled in when the block ends. It resets torch's peak of that GPU's memory."""
    counts, before = Counts(), _totals()
    native.device().reset_peak(device)
    try:
        yield counts
    finally:
        for field, start, end in zip(fields(Counts)[:-1], before, _totals(), strict=True):
            setattr(counts, field.name, end - start)
        counts.peak = native.device().peak_bytes(device)


def pinned_bytes():
    """Of the whole process. torch's own pinned tensors count as it rounds them: up to a power of two."""
    return native.device().pinned_bytes()


@contextlib.contextmanager
def pinning_limit(more_bytes):
    """Pinning fails once it would go this far beyond what is pinned now."""
    before = native.device().exchange_pinning_limit(ctypes.c_uint64(pinned_bytes() + more_bytes))
    try:
        yield
    finally:
        native.device().exchange_pinning_limit(ctypes.c_uint64(before))


def _totals():
    totals = (ctypes.c_uint64 * 5)()
    native.device().read_counts(totals)
    return list(totals)
