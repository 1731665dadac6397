"""Writes a safetensors file one tensor at a time. The library's own writer needs them all in memory at once."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import IO

import torch
from torch import Tensor

from halfstep.errors import ConfigError

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class SafetensorsWriter:
    """`layout` gives every tensor's shape and dtype, so meta tensors will do. The values may follow in any order."""

    def __init__(self, stream: IO[bytes], layout: Mapping[str, Tensor]) -> None:
        self._stream, self._offsets = stream, {}
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        end = 0
        # The widest first, so that each is aligned.
        for name, tensor in sorted(layout.items(), key=lambda item: -item[1].itemsize):
            if tensor.dtype not in _DTYPES:
                raise ConfigError(f"{name} is of {tensor.dtype}, which cannot be written to a safetensors file.")
            start, end = end, end + tensor.nbytes
            header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
            self._offsets[name] = start
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._start = stream.write(len(text).to_bytes(8, "little") + text)

    def write(self, name: str, tensor: Tensor) -> None:
        if tensor.numel():
            self._stream.seek(self._start + self._offsets[name])
            self._stream.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def write_safetensors(stream: IO[bytes], tensors: Mapping[str, Tensor]) -> None:
    writer = SafetensorsWriter(stream, tensors)
    for name, tensor in tensors.items():
        writer.write(name, tensor)
