"""The keywords that every fused optimizer takes: their types, defaults and descriptions."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, TypeVar, get_type_hints

import torch
from torch import Tensor

MomentsName = Literal["fp32", "bf16", "fp16", "int8", "int4"]
Moments = MomentsName | torch.dtype
Weights = Literal["auto", "native", "master", "split16", "split8", "split4", "kahan"]
Rounding = Literal["stochastic", "nearest"]
Backend = Literal["auto", "fused", "portable"]
Gradients = Literal["native", "fp32", "int8", "release"]
EmaStorage = Literal["fp32", "offset"]
SecondMoment = Literal["full", "factored"]
Betas = Sequence[float | Tensor] | str


class FusedOptions(TypedDict, total=False):
    moments: Moments
    second_moment: SecondMoment
    weights: Weights
    rounding: Rounding
    backend: Backend
    max_grad_norm: float | None
    seed: int
    gradients: Gradients
    ema_decay: float | None
    ema_warmup: bool
    ema_storage: EmaStorage
    offload: bool
    offload_buffer_mb: float


OPTION_DEFAULTS: dict[str, Any] = {
    "moments": "fp32",
    "weights": "auto",
    "rounding": "stochastic",
    "backend": "auto",
    "max_grad_norm": None,
    "seed": 0,
    "ema_warmup": True,
}
# A distributed checkpoint fails to load into groups with a key that it lacks. So these are keys of the groups only
# when they are set. `gradients` and `offload_buffer_mb` never are: they belong to the optimizer.
UNLISTED_DEFAULTS: dict[str, Any] = {
    "second_moment": "full",
    "gradients": "native",
    "ema_decay": None,
    "ema_storage": "fp32",
    "offload": False,
    "offload_buffer_mb": 256,
}

_DESCRIPTIONS = """
Args:
    moments: How the running averages are stored: "fp32", "bf16", "fp16", "int8" or "int4", or the torch dtype.
    second_moment: "full", or "factored" to keep it by rows and columns, if the rule allows that, as the Adams do.
    weights: How a 16-bit weight keeps the bits that it has no room for: "auto", "native" (it does not),
        "master", "split16", "split8", "split4" or "kahan".
    rounding: How values are rounded to a narrow format: "stochastic" or "nearest".
    backend: "fused" for compiled kernels, "portable" for torch operations, or "auto" for kernels where they run.
    max_grad_norm: Clips the norm of all gradients together, so all groups share it. None or 0 does not clip.
    seed: Seeds stochastic rounding. Give every replica the same.
    gradients: Where gradients wait for the step, for all groups: "native" (in `.grad`, as in torch), "fp32" (there,
        but summed exactly), "int8" (in an 8-bit buffer) or "release" (nowhere: backward updates the weights).
    ema_decay: Keeps a moving average of the weights with this decay, such as 0.999. See `averaged_weights`.
    ema_warmup: Lowers that decay to at most t / (9 + t) at update t, so that the average follows a short run too.
    ema_storage: How that average is stored: "fp32" (4 bytes), or "offset" (2 bytes, as its distance from the weight).
    offload: Keeps the state in the host's memory. The GPU still does the arithmetic.
    offload_buffer_mb: The most GPU memory that offloaded state passes through, in megabytes, for all groups.
"""

ClassT = TypeVar("ClassT", bound=type)


def describe_options(cls: ClassT) -> ClassT:
    """Spells out `**options` in a class's signature and docstring, for `help()` and command-line parsers."""
    constructor = vars(cls)["__init__"]
    signature = inspect.signature(constructor, eval_str=True)
    *named, _ = signature.parameters.values()
    defaults = OPTION_DEFAULTS | UNLISTED_DEFAULTS
    for name, annotation in get_type_hints(FusedOptions).items():
        if name not in signature.parameters:
            kind = inspect.Parameter.KEYWORD_ONLY
            named.append(inspect.Parameter(name, kind, default=defaults[name], annotation=annotation))
    constructor.__signature__ = signature.replace(parameters=named)
    cls.__doc__ = f"{inspect.cleandoc(cls.__doc__ or '')}\n{_DESCRIPTIONS}"
    return cls
