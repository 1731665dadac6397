"""The element-wise work before and after the matrix products. csrc/rules/muon.h has the same in C++."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from halfstep.errors import ConfigError, describe_unknown
from halfstep.ops.rule import Hyper, Moment, Rule, TwoStageRule
from halfstep.torch_compat import cpu_multiplies

MATMUL_DTYPES = {"auto": None, "bf16": torch.bfloat16, "fp32": torch.float32}
_SOURCE = '#include "rules/muon.h"'


def _direction(h: Hyper, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
    news = (1 - h.momentum) * grad.nan_to_num(0, 0, 0)
    moments[0] = h.momentum * moments[0] + news
    return h.momentum * moments[0] + news if h.nesterov else moments[0]


def _step(h: Hyper, step: Tensor, weight: Tensor, direction: Tensor, moments: list[Tensor]) -> Tensor:
    return -h.lr * h.weight_decay * weight - h.lr * direction


_STEP = Rule((), ("weight_decay",), _step, _SOURCE, "MuonStep")


@functools.cache
def muon_rule(matmul_dtype: str) -> TwoStageRule:
    if matmul_dtype not in MATMUL_DTYPES:
        raise ConfigError(describe_unknown("matmul_dtype", matmul_dtype, MATMUL_DTYPES))
    return TwoStageRule(
        (Moment("momentum_buffer"),),
        ("momentum", "nesterov"),
        _direction,
        _SOURCE,
        "MuonDirection",
        needs_count=False,
        second=_STEP,
        scratch_dtype=lambda device: MATMUL_DTYPES[matmul_dtype] or fastest_dtype(device),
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
