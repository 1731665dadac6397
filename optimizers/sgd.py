"""torch's SGD."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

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
    # The flags choose only numbers, so they cost nothing for each element.
    grad = (grad * (-1 if h.maximize else 1)).add_(weight, alpha=h.weight_decay)
    if not moments:
        return -h.lr * grad
    started = (step > 1).to(step.dtype)
    moments[0] = started * h.momentum * moments[0] + (1 - started * h.dampening) * grad
    grad_share, buffer_share = (1, h.momentum) if h.nesterov else (0, 1)
    return -h.lr * (grad * grad_share).add_(moments[0], alpha=buffer_share)


_HYPERPARAMETERS = ("momentum", "dampening", "weight_decay", "nesterov", "maximize")
_PLAIN = Rule((), _HYPERPARAMETERS, _delta, needs_count=False)
_WITH_MOMENTUM = Rule((Moment("momentum_buffer"),), _HYPERPARAMETERS, _delta, needs_count=False)
