"""Casts a model to 16 bits without losing what it knew."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn

from halfstep.errors import ConfigError, describe_unknown
from halfstep.integrations.wrappers import matching_parameters, plain_model
from halfstep.optimizers.common.options import FLOAT_NAMES
from halfstep.optimizers.state import low_bits
from halfstep.torch_compat import convert_tensors, is_batch_norm

Model = TypeVar("Model", bound=nn.Module)

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def cast_model(
    model: Model,
    dtype: torch.dtype | str = torch.bfloat16,
    *,
    keep_fp32: str | Iterable[str] = (),
    keep_low_bits: bool = True,
) -> Model:
    """Casts the parameters in place, and returns the model.

    The bits that the cast drops stay with each weight until it is overwritten, across optimizers and later casts. They
    are in host memory until a halfstep optimizer trains them. `free_low_bits` frees them, and `keep_low_bits=False`
    keeps none.

    Batch norms are kept in fp32, and so is what `keep_fp32` names, such as `"*.router"`. Other buffers and quantized
    weights are left as they are.
    """
    target = FLOAT_NAMES.get(dtype) if isinstance(dtype, str) else dtype
    if target not in _FLOATS[:3]:
        raise ConfigError(describe_unknown("dtype", dtype, FLOAT_NAMES))
    plain = plain_model(model)
    dtypes = _new_dtypes(plain, target, matching_parameters(plain, keep_fp32, "keep_fp32"))
    if dtypes and any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise ConfigError(
            "DistributedDataParallel stops averaging the gradients of a parameter whose dtype changes. "
            "Call cast_model before wrapping the model."
        )
    dropped: dict[int, Tensor | None] = {}
    gradients = {id(p.grad): dtypes[id(p)] for p in plain.parameters() if id(p) in dtypes and p.grad is not None}

    def convert(tensor: Tensor) -> Tensor:
        key = id(tensor)
        if key in gradients:
            return tensor.to(gradients.pop(key))
        if key not in dtypes:
            return tensor
        if nn.parameter.is_lazy(tensor) or not isinstance(tensor, nn.Parameter):
            return tensor.to(dtypes.pop(key))
        value = low_bits.value_of(tensor) if low_bits.are_kept(tensor) else tensor
        weight, dropped[key] = low_bits.split(value, dtypes.pop(key), keep_low_bits)
        return weight

    convert_tensors(plain, convert)
    low_bits.keep(plain, dropped)
    return model


def is_plain_float(tensor: Tensor) -> bool:
    # bitsandbytes may pack 4-bit codes into a tensor of any dtype.
    return tensor.dtype in _FLOATS and getattr(tensor, "quant_state", None) is None


def _new_dtypes(model: nn.Module, dtype: torch.dtype, in_fp32: set[int]) -> dict[int, torch.dtype]:
    """By the id of each tensor that must change."""
    tensors: list[Tensor] = list(model.parameters())
    for module in model.modules():
        if is_batch_norm(module) or getattr(module, "running_var", None) is not None:
            buffers = list(module.buffers(recurse=False))
            in_fp32 = in_fp32 | set(map(id, [*module.parameters(recurse=False), *buffers]))
            tensors += buffers
    wanted = {id(tensor): torch.float32 if id(tensor) in in_fp32 else dtype for tensor in tensors}
    return {id(t): wanted[id(t)] for t in tensors if is_plain_float(t) and t.dtype != wanted[id(t)]}
