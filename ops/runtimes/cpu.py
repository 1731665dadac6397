"""The CPU's kernels: one library for each program, run by torch's own threads."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from ctypes import Structure, c_int64, c_uint, c_void_p
from pathlib import Path
from typing import Any

import torch

from halfstep.errors import ConfigError, describe_unknown
from halfstep.ops.errors import KernelError
from halfstep.ops.runtimes.base import Runtime
from halfstep.ops.runtimes.compiler import build_library
from halfstep.ops.runtimes.sources import Program

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
# From the widest to the narrowest. A processor that runs one runs all that follow.
PATHS = {
    "avx512": ("-DHS_AVX512", *_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
    "avx2": ("-DHS_AVX2", *_AVX2),
    "plain": (),
}


class _Job(Structure):
    _fields_ = (("args", c_void_p), ("items", c_int64), ("next_item", c_int64))


def supported_paths() -> list[str]:
    paths, best = list(PATHS), torch.backends.cpu.get_cpu_capability().lower()
    return paths[paths.index(best) if best in paths else -1 :]


def chosen_path() -> str:
    path = os.environ.get("HALFSTEP_CPU_PATH") or supported_paths()[0]
    if path not in supported_paths():
        raise ConfigError(describe_unknown("HALFSTEP_CPU_PATH for this processor", path, supported_paths()))
    return path


def compile_program(program: Program, path: str) -> Path:
    flags = ("-O2", "-ffp-contract=fast", *PATHS[path])
    return build_library(f"{program.name}-{path}", program.files(), [f"cpu/{program.name}.cpp"], flags)


class CpuRuntime(Runtime):
    name = "cpu"
    update_chunk_blocks = 512
    list_chunk_elements = 1 << 16
    tile_columns = 2048

    def __init__(self, path: str) -> None:
        super().__init__(torch.device("cpu"), path)
        self._libraries: dict[Program, ctypes.CDLL] = {}

    def _load(self, program: Program, name: str) -> Any:
        if program not in self._libraries:
            library = compile_program(program, self.kind)
            try:
                self._libraries[program] = ctypes.CDLL(str(library))
            except OSError as error:
                raise KernelError(f"A compiled kernel cannot be loaded: {error}. Try another HALFSTEP_CACHE.") from None
        kernel = self._libraries[program][name]
        kernel.restype = None
        return kernel

    def launch(self, kernel: Any, args: Structure, items: int) -> None:
        job = ctypes.byref(_Job(ctypes.addressof(args), items))
        threads = torch.get_num_threads()
        if threads == 1 or items <= 1:
            kernel(job)
        elif parallel := _torch_openmp():
            parallel(kernel, job, c_uint(threads), c_uint(0))
        else:
            workers = [threading.Thread(target=kernel, args=(job,)) for _ in range(min(threads, items) - 1)]
            for worker in workers:
                worker.start()
            kernel(job)
            for worker in workers:
                worker.join()

    def upload(self, address: int, payload: bytes) -> None:
        ctypes.memmove(address, payload, len(payload))


@functools.cache
def _torch_openmp() -> Any:
    """The entry to torch's thread pool. A second pool would compete with the first one's spinning threads."""
    try:
        return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")).GOMP_parallel
    except (OSError, AttributeError):
        return None
