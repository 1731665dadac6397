"""Rounding to narrow floats by arithmetic alone: on XLA, looking at a float's bits costs a trip to the host."""

from __future__ import annotations

import torch
from torch import Tensor

CPP_FLOATS = {torch.float32: "float", torch.bfloat16: "bf16", torch.float16: "fp16"}


def cpp_bool(value: bool) -> str:
    return "true" if value else "false"


def widen(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def nearest(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest value that `dtype` can hold, still in the dtype of `x`."""
    narrow = x.to(dtype)
    if x.device.type == "xla":
        from torch_xla.core.xla_model import optimization_barrier_

        optimization_barrier_([narrow])  # or XLA cancels the two conversions
    return narrow.to(x.dtype)


def uniform(dither: Tensor) -> Tensor:
    return dither.float().mul_(2.0**-16)


def narrow(x: Tensor, dtype: torch.dtype, dither: Tensor | None) -> Tensor:
    """`x` in `dtype`: the nearest value or, given 16 random bits, either neighbour without bias."""
    if dither is None or dtype.itemsize >= 4:
        return x.to(dtype)
    info = torch.finfo(dtype)
    size = x.abs()
    near = nearest(size.clamp(max=info.max), dtype)
    # Between 0.625 and 1.25 of the gap to the next value, in either direction, so it rounds to that value.
    nudge = (near * (0.625 * info.eps)).clamp(min=info.tiny * info.eps)
    other = nearest(near + torch.where(size < near, -nudge, nudge), dtype)
    low, high = torch.minimum(near, other), torch.maximum(near, other)
    rounded = torch.where((size - low) / (high - low) >= 1 - uniform(dither), high, low)
    return torch.where(size < torch.inf, torch.where(x < 0, -rounded, rounded), x).to(dtype)
