"""The compiled loop of csrc/cpu/digest.cpp, which checks thousands of tensors several times as fast as Python."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from halfstep.ops.errors import KernelError
from halfstep.ops.runtimes.compiler import build_library
from halfstep.ops.runtimes.sources import source_files

#: From the slots' parameters, gradients and state dicts, and the state's keys, to a number for each slot.
#: It is zero if a tensor is missing, or is not a plain dense one.
Digest = Callable[[list[Tensor], list[Tensor], list[Any], list[str]], list[int]]

_GETTERS = ("layout", "dtype", "device_type", "device_index", "dim", "sizes", "strides", "data_ptr")


@functools.cache
def compiled_digest() -> Digest | None:
    """None without a compiler, or if Python or torch is not as the loop expects."""
    try:
        digest = _load()
    except (KernelError, OSError, AttributeError, ValueError):
        return None
    return digest if _tells_tensors_apart(digest) else None


def _load() -> Digest:
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    functions = [ctypes.pythonapi.PyList_GetItem, ctypes.pythonapi.PyDict_GetItem]
    functions += [library[f"aoti_torch_get_{name}"] for name in _GETTERS]
    sample = torch.empty(0, device="cpu")
    # torch's C interface takes the address of a pointer to the tensor's implementation. The object holds one.
    words = list((ctypes.c_uint64 * (Tensor.__basicsize__ // 8)).from_address(id(sample)))
    interface = (ctypes.c_uint64 * (len(functions) + 6))(
        *(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions),
        library.aoti_torch_layout_strided(),
        *map(id, (Tensor, Parameter, dict)),
        *(8 * words.index(word) for word in (id(Tensor), sample._cdata)),
    )
    files = {name: source_files()[name] for name in ("base.h", "cpu/digest.cpp")}
    loop = ctypes.PyDLL(str(build_library("digest", files, ["cpu/digest.cpp"], ["-O2"]))).digest
    loop.argtypes = [ctypes.c_void_p, ctypes.c_int64, *[ctypes.py_object] * 4, ctypes.c_int64, ctypes.c_void_p]
    loop.restype = None

    def digest(params: list[Tensor], grads: list[Tensor], states: list[Any], keys: list[str]) -> list[int]:
        assert len(params) == len(grads) == len(states)
        digests = array("Q", bytes(8 * len(params)))
        loop(interface, len(params), params, grads, states, keys, len(keys), digests.buffer_info()[0])
        return digests.tolist()

    return digest


def _tells_tensors_apart(digest: Digest) -> bool:
    with torch.inference_mode(False):
        tensor = torch.empty(4, 4, dtype=torch.float32, device="cpu")
        alike, others = [tensor, Parameter(tensor)], [tensor.t(), tensor[:2], tensor.view(torch.int32), tensor.clone()]
    params = [*alike, *others]
    digests = digest(params, [tensor] * len(params), [{"key": tensor}] * len(params), ["key"])
    return all(digests) and digests[0] == digests[1] and len(set(digests)) == 1 + len(others)
