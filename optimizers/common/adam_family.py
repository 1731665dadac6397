"""What the Adam-like optimizers share: their moments, and a config with fairseq's spelling."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.ops.rule import Hyper, Moment, bias_correction
from halfstep.optimizers.common.options import parse_option
from halfstep.optimizers.registration import FusedConfig

SOURCE = '#include "rules/adam.h"'
HYPERPARAMETERS = ("beta1", "beta2", "eps", "weight_decay")


def moments_of(amsgrad: bool = False) -> tuple[Moment, ...]:
    maximum = [Moment("max_exp_avg_sq", squared=True, running_max=True)] if amsgrad else []
    return Moment("exp_avg"), Moment("exp_avg_sq", squared=True), *maximum


def advance(
    h: Hyper, step: Tensor, grad: Tensor, moments: list[Tensor], grad_weight: float | None = None
) -> tuple[Tensor, Tensor]:
    """Moves the averages on, and returns the first and second moments to step by."""
    rate = 1 - h.beta1 if grad_weight is None else grad_weight
    first = moments[0] = h.beta1 * moments[0] + rate * grad
    moments[1] = h.beta2 * moments[1] + (1 - h.beta2) * grad * grad
    if len(moments) == 3:
        moments[2] = torch.maximum(moments[2], moments[1])
    if h.coarse_moments:
        first = _bound_step(h, step, moments, rate / (1 - h.beta1))
    return first, moments[-1]


def _bound_step(h: Hyper, step: Tensor, moments: list[Tensor], gain: float) -> Tensor:
    """`StepBound` of csrc/rules/adam.h, which explains it."""
    largest = gain * max(4.9, 1.25 * (1 - h.beta1) / math.sqrt(1 - h.beta2))
    limit = moments[-1].sqrt() * (largest * bias_correction(h.beta1, step) / bias_correction(h.beta2, step).sqrt())
    first = _within(moments[0], 4 * limit) if len(moments) == 3 else moments[0]
    allowed = _within(first, limit)
    moments[0] = first + (max(math.sqrt(h.beta2) / h.beta1 - 1, 0) if h.beta1 else 0) * (first - allowed)
    return allowed


def _within(value: Tensor, limit: Tensor) -> Tensor:
    return torch.minimum(torch.maximum(value, -limit), limit)


def corrected_lr(h: Hyper, step: Tensor) -> Tensor:
    return h.lr * bias_correction(h.beta2, step).sqrt() / bias_correction(h.beta1, step)


def adam_defaults(lr: Any, betas: Any, eps: Any, weight_decay: Any) -> dict[str, Any]:
    return {"lr": lr, "betas": parse_option("betas", betas, (0.9, 0.999)), "eps": eps, "weight_decay": weight_decay}


@dataclass
class AdamFamilyConfig(FusedConfig):
    adam_betas: Any = "(0.9, 0.999)"
    adam_eps: float = 1e-8
    weight_decay: float = 0.0
    use_old_adam: bool = False  # short for backend=portable
    fp16_adam_stats: bool = False  # short for moments=fp16

    def keywords(self) -> dict[str, Any]:
        keywords = super().keywords()
        keywords["betas"], keywords["eps"] = keywords.pop("adam_betas"), keywords.pop("adam_eps")
        for shorthand, option, value, unset in (
            ("use_old_adam", "backend", "portable", "auto"),
            ("fp16_adam_stats", "moments", "fp16", "fp32"),
        ):
            if keywords.pop(shorthand):
                if keywords[option] not in (value, unset, None):
                    raise ConfigError(f"{shorthand} means {option}={value}, but {option} is {keywords[option]}.")
                keywords[option] = value
        return keywords
