"""The dtypes that gradients may travel in."""

from __future__ import annotations

import torch

from halfstep.registry import ConfigError, describe_unknown

_WIRE_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}


def gradient_dtype(param: torch.Tensor) -> torch.dtype:
    return getattr(param, "grad_dtype", None) or param.dtype


def wire_dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _WIRE_DTYPES:
        raise ConfigError(describe_unknown("wire dtype", name, _WIRE_DTYPES))
    return _WIRE_DTYPES[name]
