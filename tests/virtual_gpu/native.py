"""Builds and loads the two C++ libraries. Both are kept in halfstep's kernel cache."""

import ctypes
import functools
from pathlib import Path

import torch

from halfstep.ops.runtimes.compiler import build_library
from virtual_gpu.opcodes import MODIFIERS


@functools.cache
def core():
    """The interpreter's instructions."""
    files = {**_sources("core"), "modifiers.h": f"enum Modifier {{ k{', k'.join(MODIFIERS)} }};\n"}
    units = [name for name in files if name.endswith(".cpp")]
    vector = ["-march=haswell"] if torch.backends.cpu.get_cpu_capability().startswith("AVX") else []
    flags = ["-O3", "-fno-trapping-math", "-fexceptions", "-ffp-contract=off", "-fno-strict-aliasing", *vector]
    library = ctypes.CDLL(str(build_library("virtual-gpu-core", files, units, flags)))
    library.run_grid.restype = ctypes.c_bool
    return library


@functools.cache
def device():
    """Loading it gives torch its `cuda` device."""
    root = Path(torch.__file__).parent
    files = {**_sources("device"), "torch_version.txt": torch.__version__}
    flags = ["-std=c++20", "-O1", "-fexceptions", f"-I{root}/include", f"-L{root}/lib", "-Wl,--no-as-needed"]
    flags += ["-ltorch_cpu", "-lc10"]
    library = ctypes.CDLL(str(build_library("virtual-gpu-device", files, ["device/operators.cpp"], flags)))
    library.find_allocation.restype = ctypes.c_bool
    for name in "allocated_bytes", "peak_bytes", "pinned_bytes", "exchange_pinning_limit":
        getattr(library, name).restype = ctypes.c_uint64
    library.resize_storage.restype = library.unregister_host.restype = ctypes.c_char_p
    return library


def raise_if(error):
    """Takes the text of an error, or None, from a function of these libraries."""
    if error:
        raise RuntimeError(error.decode())


def _sources(folder):
    paths = sorted((Path(__file__).parent / folder).iterdir())
    return {f"{folder}/{path.name}": path.read_text(encoding="utf-8") for path in paths}
