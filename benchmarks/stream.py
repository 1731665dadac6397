"""The memory limit: a bare streaming loop on the CPU, a device-to-device copy elsewhere."""

from __future__ import annotations

import ctypes
from pathlib import Path

import torch
from timing import Step

from halfstep.ops import backends
from halfstep.ops.runtimes import cpu
from halfstep.ops.runtimes.compiler import build_library
from halfstep.ops.runtimes.sources import source_files
from halfstep.ops.tensors import memory

_CHUNK, _CHUNKS = 1 << 16, 1024


def streaming_loop(device: torch.device) -> tuple[Step, int]:
    """One pass, and the bytes that it moves."""
    if device.type != "cpu":
        source, destination = (torch.zeros(4 * _CHUNK * _CHUNKS, device=device) for _ in range(2))
        return lambda: destination.copy_(source), 2 * source.nbytes
    files = {**source_files(), "stream.cpp": Path(__file__).with_name("stream.cpp").read_text()}
    kernel = ctypes.CDLL(
        str(build_library("stream", files, ["stream.cpp"], ["-O2", *cpu.PATHS[cpu.chosen_path()]]))
    ).stream
    arrays = [memory.zeros((_CHUNK * _CHUNKS + 1040 * n,), torch.float32, device)[1040 * n :] for n in range(4)]
    runtime = backends.runtime_for(device)

    def step() -> None:
        runtime.launch(kernel, (ctypes.c_int64 * 5)(*(array.data_ptr() for array in arrays), _CHUNK), _CHUNKS)

    return step, 7 * arrays[0].nbytes
