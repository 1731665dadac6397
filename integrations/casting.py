"""Casts a model to 16 bits without losing what it knew."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from halfstep.errors import ConfigError, describe_unknown
from halfstep.integrations.kept_in_fp32 import kept_in_fp32
from halfstep.integrations.layer_inputs import STRICT_LAYERS, cast_inputs_of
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

    These stay in fp32: batch norms, what the model's own `from_pretrained` keeps there, small frozen vectors such as
    frequencies, and what `keep_fp32` names, such as `"*.router"`. Other buffers and quantized weights stay as they are.
    """
    plain = plain_model(model)
    apply_cast(model, plan_cast(plain, dtype, matching_parameters(plain, keep_fp32, "keep_fp32")), keep_low_bits)
    return model


@dataclass(frozen=True)
class Cast:
    dtypes: dict[int, torch.dtype]  # by the id of each tensor that must change
    keeps_constants: bool = False  # whose fp32 values will widen whatever is computed from them

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        return self.dtypes.get(id(tensor), tensor.dtype)


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype:
    target = FLOAT_NAMES.get(dtype) if isinstance(dtype, str) else dtype
    if target is None or target not in _FLOATS[:3]:
        raise ConfigError(describe_unknown("dtype", dtype, FLOAT_NAMES))
    return target


def plan_cast(model: nn.Module, dtype: torch.dtype | str, named: set[int]) -> Cast:
    """Decides each tensor's dtype, and changes nothing. `named` has the ids of more parameters to keep in fp32."""
    target = parse_dtype(dtype)
    pinned, constants = (set(), set()) if target == torch.float32 else kept_in_fp32(model, target)
    return Cast(_new_dtypes(model, target, named | pinned | constants), keeps_constants=bool(constants))


def apply_cast(model: nn.Module, cast: Cast, keep_low_bits: bool) -> None:
    plain = plain_model(model)
    dtypes = dict(cast.dtypes)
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
    if cast.keeps_constants:
        for layer in plain.modules():
            if isinstance(layer, STRICT_LAYERS) and has_float_weights(layer):
                cast_inputs_of(layer)


def has_float_weights(layer: nn.Module) -> bool:
    params = list(layer.parameters())
    return bool(params) and all(map(is_plain_float, params))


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
