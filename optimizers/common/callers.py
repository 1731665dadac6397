"""torch's wrappers change what a call means: GradScaler, ZeroRedundancyOptimizer, FSDP and distributed checkpoints."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from halfstep.errors import ConfigError
from halfstep.ops.tensors.sharding import local_part, whole
from halfstep.optimizers.common.parameters import parameters_of
from halfstep.torch_compat import is_flat_shard

_ZERO_MODULE = "torch.distributed.optim.zero_redundancy_optimizer"


def must_unscale(groups: Sequence[dict[str, Any]], max_grad_norm: float | None) -> bool:
    """Whether to ask GradScaler to leave unscaling to the step, because its own would fail or be a second pass.

    Frameworks lose features to that request, so it is made only then.
    """
    return bool(max_grad_norm) or any(param.dtype == torch.float16 for group in groups for param in group["params"])


def combined_scale(optimizer: Optimizer, scale: float | Tensor | None) -> float | Tensor | None:
    """The `scale` of a step, times GradScaler's if it is the caller. NaN stands for an overflow that it has found."""
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"scale must have one element, not {scale.numel()}.")
    elif scale is not None and scale <= 0:
        raise ValueError(f"scale must be positive, not {scale!r}.")
    # GradScaler sets these two for the length of its call.
    grad_scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    if grad_scale is not None:
        scale = grad_scale if scale is None else grad_scale * scale
    if isinstance(found_inf, Tensor):
        scale = torch.where(local_part(found_inf) > 0, math.nan, 1.0 if scale is None else scale)
    return scale


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def is_called_by_zero() -> bool:
    """ZeroRedundancyOptimizer leaves no mark on the optimizer that it wraps, so this looks for it among the callers."""
    frames = traceback.walk_stack(None) if _ZERO_MODULE in sys.modules else ()
    return any(frame.f_globals.get("__name__") == _ZERO_MODULE for frame, _ in frames)


def refuse_hidden_shards(groups: Sequence[dict[str, Any]]) -> None:
    """For a step that needs the norm of all gradients."""
    refuse_flat_shards(groups)
    if world_size() > 1 and is_called_by_zero():
        raise ConfigError(
            "ZeroRedundancyOptimizer shows each rank only its share of the gradients, so max_grad_norm and the "
            "overflow check of a scale would act on the norm of that share. Pass max_grad_norm=None and call "
            "torch.nn.utils.clip_grad_norm_ before the step, or use FSDP2."
        )


def refuse_flat_shards(groups: Sequence[dict[str, Any]]) -> None:
    """For a step that needs a norm. The first FSDP shows its shards as plain tensors, with no word of the rest."""
    if world_size() > 1 and any(map(is_flat_shard, parameters_of(groups))):
        raise ConfigError(
            "FullyShardedDataParallel shows each rank only its shard, so clipping, the overflow check and LAMB's "
            "norms would act on that shard alone. Use FSDP2 (torch.distributed.fsdp.fully_shard)."
        )


def only_asks_for_state(groups: Sequence[dict[str, Any]]) -> bool:
    """Whether a first step has a rate of zero and gradients of zeros, as distributed checkpoints fake one."""
    rates = [group["lr"] for group in groups]
    if any((isinstance(rate, Tensor) and not rate.is_cpu) or rate != 0 for rate in rates):
        return False
    grads = [param.grad for param in parameters_of(groups) if param.requires_grad]
    dense = [grad for grad in grads if grad is not None and grad.layout == torch.strided]
    if len(dense) < len(grads) or not any(map(Tensor.numel, dense)):
        return False
    return not any(whole(grad.abs().sum()) != 0 for grad in dense)
