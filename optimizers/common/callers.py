"""torch's wrappers change what a call means: GradScaler by setting attributes, and others without a word."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from halfstep.errors import ConfigError
from halfstep.ops.tensors.sharding import local_part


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


def inside_zero() -> bool:
    """Whether ZeroRedundancyOptimizer is building this optimizer, for one rank's share of the parameters."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and any(frame.f_globals is vars(module) for frame in _stack())


def zero_refusal(option: str) -> ConfigError:
    return ConfigError(
        f"ZeroRedundancyOptimizer shows each rank only its share of the gradients, so {option} would act on the norm "
        "of that share. Pass max_grad_norm=None and call torch.nn.utils.clip_grad_norm_ before the step, or use FSDP2."
    )


def grad_scaler_refusal(gradients: str) -> ConfigError:
    return ConfigError(
        f"torch's GradScaler looks for gradients in .grad, where gradients={gradients!r} leaves none. Use "
        "halfstep.build_scaler('dynamic'), which has the same calls."
    )


def refuse_flat_shards(groups: Sequence[dict[str, Any]]) -> None:
    """For a step that needs a norm. The first FSDP shows its shards as plain tensors, with no word of the rest."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return
    if any(hasattr(param, "_fsdp_flattened") for group in groups for param in group["params"]):
        raise ConfigError(
            "FullyShardedDataParallel shows each rank only its shard, so clipping, the overflow check and LAMB's "
            "norms would act on that shard alone. Use FSDP2 (torch.distributed.fsdp.fully_shard)."
        )


def inside_state_initialisation() -> bool:
    """Whether this is the step that torch.distributed.checkpoint fakes to make the state exist. It must not count."""
    module = sys.modules.get("torch.distributed.checkpoint.state_dict")
    return module is not None and any(
        frame.f_code.co_name == "_init_optim_state" and frame.f_globals is vars(module) for frame in _stack()
    )


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
