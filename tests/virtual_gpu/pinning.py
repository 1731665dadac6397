"""The calls of `torch.cuda.cudart()` that pin memory, and the host's reads that pass by torch's operators."""

import ctypes
import functools
from enum import IntEnum
from types import SimpleNamespace

import torch

from virtual_gpu import native


class Status(IntEnum):
    success = 0
    invalid_argument = 1
    out_of_memory = 2
    memory_is_already_registered = 712
    memory_is_not_registered = 713


def install():
    torch.cuda._cudart = SimpleNamespace(
        cudaError=Status,
        cudaGetErrorString=lambda status: status.name.replace("_", " "),
        cudaHostRegister=_register,
        cudaHostUnregister=_unregister,
    )
    for name in "tolist", "numpy", "__reduce_ex__":
        setattr(torch.Tensor, name, _as_a_read(getattr(torch.Tensor, name)))


def _register(address, size, flags):
    return Status(native.device().register_host(ctypes.c_uint64(address), ctypes.c_uint64(size)))


def _unregister(address):
    status = ctypes.c_int()
    native.raise_if(native.device().unregister_host(ctypes.c_uint64(address), ctypes.byref(status)))
    return Status(status.value)


def _as_a_read(method):
    @functools.wraps(method)
    def read(tensor, *arguments, **keywords):
        if type(tensor) is torch.Tensor and tensor.is_cpu and native.device().pinned_bytes() and tensor.is_pinned():
            tensor.clone()  # which the race check sees
        return method(tensor, *arguments, **keywords)

    return read
