"""torch's SGD."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from halfstep.errors import ConfigError
from halfstep.ops.rule import Hyper, Moment, Rule
from halfstep.optimizers.base import FusedOptimizer
from halfstep.optimizers.common.keywords import FusedOptions, describe_options
from halfstep.optimizers.common.options import Group, parse_flag, parse_in_range
from halfstep.optimizers.registration import FusedConfig, register_optimizer


@dataclass
class SGDConfig(FusedConfig):
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    maximize: bool = False


@register_optimizer("sgd", dataclass=SGDConfig)
@describe_options
class SGD(FusedOptimizer):
    """The rule and the arguments of `torch.optim.SGD`:

        g <- g + wd p        B <- momentum B + (1 - dampening) g        p <- p - lr B

    B starts as the first g, and does not exist without momentum. `nesterov` steps by g + momentum B instead.
    `foreach` and `fused` are accepted and change nothing.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[FusedOptions],
    ) -> None:
        if differentiable:
            raise ConfigError("differentiable=True needs torch.optim.SGD: autograd cannot see into a kernel.")
        numbers = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        flags = {"nesterov": parse_flag("nesterov", nesterov), "maximize": parse_flag("maximize", maximize)}
        super().__init__(params, {**numbers, **flags}, **options)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            # Only here, as in torch: a schedule may take Nesterov's momentum to zero later.
            settings = {**self.defaults, **param_group}
            momentum = param_group["momentum"] = parse_in_range("momentum", settings["momentum"], limit=math.inf)
            if settings["nesterov"] is True and (momentum == 0 or settings["dampening"] != 0):
                raise ConfigError("nesterov=True needs a momentum above 0 and a dampening of 0.")
        super().add_param_group(param_group)

    def rule(self, group: Group) -> Rule:
        return _WITH_MOMENTUM if group["momentum"] else _PLAIN


def _delta(h: Hyper, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
    grad = (-grad if h.maximize else grad) + h.weight_decay * weight
    if not moments:
        return -h.lr * grad
    moments[0] = torch.where(step == 1, grad, h.momentum * moments[0] + (1 - h.dampening) * grad)
    return -h.lr * (grad + h.momentum * moments[0] if h.nesterov else moments[0])


_HYPERPARAMETERS = ("momentum", "dampening", "weight_decay", "nesterov", "maximize")
_PLAIN, _WITH_MOMENTUM = (
    Rule(moments, _HYPERPARAMETERS, _delta, '#include "rules/sgd.h"', cpp_type, needs_count=False)
    for moments, cpp_type in (((), "Sgd<false>"), ((Moment("momentum_buffer"),), "Sgd<true>"))
)
