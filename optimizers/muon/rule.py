"""The element-wise work before and after the matrix products."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from halfstep.errors import ConfigError, describe_unknown
from halfstep.ops.rule import Hyper, Moment, RowState, Rule, TwoStageRule
from halfstep.optimizers.cautious import decaying
from halfstep.torch_compat import cpu_multiplies

MATMUL_DTYPES = {"auto": None, "bf16": torch.bfloat16, "fp32": torch.float32}


def _direction(h: Hyper, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
    grad = grad.nan_to_num(0, 0, 0)  # the products would spread one bad element over the whole matrix
    moments[0] = (h.momentum * moments[0]).add_(grad, alpha=1 - h.momentum)
    buffer_share, grad_share = (h.momentum, 1 - h.momentum) if h.nesterov else (1, 0)
    return (buffer_share * moments[0]).add_(grad, alpha=grad_share)


@functools.cache
def _second_stage(cautious: bool) -> Rule:
    def delta(h: Hyper, step: Tensor, weight: Tensor, direction: Tensor, moments: list[Tensor]) -> Tensor:
        return -h.lr * h.weight_decay * decaying(weight, direction, cautious) - h.lr * direction

    return Rule((), ("weight_decay",), delta)


@functools.cache
def muon_rule(matmul_dtype: str, cautious: bool = False, row_state: tuple[RowState, ...] = ()) -> TwoStageRule:
    if matmul_dtype not in MATMUL_DTYPES:
        raise ConfigError(describe_unknown("matmul_dtype", matmul_dtype, MATMUL_DTYPES))
    return TwoStageRule(
        (Moment("momentum_buffer"),),
        ("momentum", "nesterov"),
        _direction,
        needs_count=False,
        second=_second_stage(cautious),
        scratch_dtype=lambda device: MATMUL_DTYPES[matmul_dtype] or fastest_dtype(device),
        row_state=row_state,
    )


@functools.cache
def fastest_dtype(device: torch.device) -> torch.dtype:
    """Hardware without bf16 products emulates them, about ten times slower than it multiplies in fp32."""
    if device.type == "cuda":
        fast = torch.cuda.get_device_capability(device)[0] >= 8
    elif device.type == "cpu":
        fast = cpu_multiplies(torch.bfloat16)
    else:
        fast = device.type in ("xla", "meta")  # a plan made on the meta device is for an accelerator
    return torch.bfloat16 if fast else torch.float32
