"""The keywords that every fused optimizer takes: their types, defaults and descriptions."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, TypeVar

import torch
from torch import Tensor

MomentsName = Literal["fp32", "bf16", "fp16", "int8"]
Moments = MomentsName | torch.dtype
Weights = Literal["auto", "native", "master", "split16", "split8", "kahan"]
Rounding = Literal["stochastic", "nearest"]
Backend = Literal["auto", "fused", "portable"]
Betas = Sequence[float | Tensor] | str


class FusedOptions(TypedDict, total=False):
    moments: Moments | None
    weights: Weights | None
    rounding: Rounding
    backend: Backend
    max_grad_norm: float | None
    seed: int


OPTION_DEFAULTS: dict[str, Any] = {
    "moments": "fp32",
    "weights": "auto",
    "rounding": "stochastic",
    "backend": "auto",
    "max_grad_norm": None,
    "seed": 0,
}

_DESCRIPTIONS = """
Args:
    moments: How the running averages are stored: "fp32", "bf16", "fp16" or "int8", or the torch dtype.
    weights: How a 16-bit weight keeps the bits that it has no room for: "auto", "native" (it does not),
        "master", "split16", "split8" or "kahan".
    rounding: How values are rounded to a narrow format: "stochastic" or "nearest".
    backend: "fused" for compiled kernels, "portable" for torch operations, or "auto" for kernels where they run.
    max_grad_norm: Clips the norm of all gradients together, so all groups share it. None or 0 does not clip.
    seed: Seeds stochastic rounding. Give every replica the same.
"""

ClassT = TypeVar("ClassT", bound=type)


def describe_options(cls: ClassT) -> ClassT:
    """Adds the shared keywords to a class's docstring, where `help()` and command-line parsers read them."""
    cls.__doc__ = f"{inspect.cleandoc(cls.__doc__ or '')}\n{_DESCRIPTIONS}"
    return cls
