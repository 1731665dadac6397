"""LAMB (You et al., 2019), with the options of apex's FusedLAMB."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.rule import Hyper, Rule, bias_correction
from halfstep.optimizers import adam_family as adam
from halfstep.optimizers.base import FusedOptimizer
from halfstep.optimizers.common.keywords import Betas, describe_options
from halfstep.optimizers.common.options import Group, parse_flag
from halfstep.optimizers.registration import register_optimizer

_FLAGS = ("bias_correction", "adam_w_mode", "grad_averaging", "use_nvlamb")


@dataclass
class LAMBConfig(adam.AdamFamilyConfig):
    adam_eps: float = 1e-6
    weight_decay: float = 0.01
    bias_correction: bool = True
    adam_w_mode: bool = True
    grad_averaging: bool = True
    use_nvlamb: bool = False


@register_optimizer("lamb", dataclass=LAMBConfig)
@describe_options
class LAMB(FusedOptimizer):
    """Adam's direction, scaled for each tensor to the size of its weights:

        u = (m / c1) / (sqrt(v / c2) + eps) + wd p        p <- p - lr u |p| / |u|        c = 1 - b^t

    The ratio is 1 if either norm is zero, and also where wd is zero, unless `use_nvlamb`. Without `adam_w_mode`,
    wd p is added to the gradient instead.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        use_nvlamb: bool = False,
        max_grad_norm: float | None = 1.0,
        **options: Any,
    ) -> None:
        values = (bias_correction, adam_w_mode, grad_averaging, use_nvlamb)
        flags = {name: parse_flag(name, value) for name, value in zip(_FLAGS, values, strict=True)}
        defaults = {**adam.adam_defaults(lr, betas, eps, weight_decay), **flags}
        super().__init__(params, defaults, max_grad_norm=max_grad_norm, **options)

    def rule(self, group: Group) -> Rule:
        return _rule(group["grad_averaging"])


def _delta(h: Hyper, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
    # The flags choose only numbers, so they cost nothing for each element.
    coupled, decoupled = (0.0, h.weight_decay) if h.adam_w_mode else (h.weight_decay, 0.0)
    grad_weight = 1 - h.beta1 if h.grad_averaging else 1.0
    c1, c2 = (bias_correction(beta if h.bias_correction else 0, step) for beta in (h.beta1, h.beta2))
    first, root = adam.advance(h, grad.add(weight, alpha=coupled), moments, grad_weight)
    return (c2.sqrt() / c1 * (first / (root + h.eps * c2.sqrt()))).add_(weight, alpha=decoupled)


def _layer_factor(h: Hyper, weight_norm: Tensor, delta_norm: Tensor) -> Tensor:
    if not (h.use_nvlamb or h.weight_decay):
        return -h.lr
    return -h.lr * torch.where((weight_norm > 0) & (delta_norm > 0), weight_norm / delta_norm, 1)


@functools.cache
def _rule(averages: bool) -> Rule:
    """Without `grad_averaging` the first moment is a sum, whose ratio to the root has other bounds."""
    return Rule(
        adam.moments_of(),
        (*adam.HYPERPARAMETERS, *_FLAGS),
        _delta,
        layer_factor=_layer_factor,
        ratio_betas=("beta1", "beta2") if averages else None,
    )
