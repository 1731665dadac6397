"""torch's AdamW."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from halfstep.errors import ConfigError
from halfstep.ops.rule import Hyper, Rule
from halfstep.optimizers import adam_family as adam
from halfstep.optimizers.base import FusedOptimizer
from halfstep.optimizers.cautious import is_cautious
from halfstep.optimizers.common.keywords import Betas, FusedOptions, describe_options
from halfstep.optimizers.common.options import Group, parse_flag
from halfstep.optimizers.registration import register_optimizer


@dataclass
class AdamWConfig(adam.AdamConfig):
    weight_decay: float = 0.01
    amsgrad: bool = False
    maximize: bool = False


@register_optimizer("adamw", dataclass=AdamWConfig)
@describe_options
class AdamW(FusedOptimizer):
    """The rule and the arguments of `torch.optim.AdamW`:

        p <- p (1 - lr wd) - (lr / c1) m / (sqrt(v / c2) + eps)        c = 1 - b^t

    `cautious_decay` decays only the weights that the update moves toward zero.
    `foreach`, `capturable` and `fused` are accepted and change nothing.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        cautious_decay: bool = False,
        **options: Unpack[FusedOptions],
    ) -> None:
        if differentiable:
            raise ConfigError("differentiable=True needs torch.optim.AdamW: autograd cannot see into a kernel.")
        flags = {"amsgrad": parse_flag("amsgrad", amsgrad), "maximize": parse_flag("maximize", maximize)}
        defaults = adam.adam_defaults(lr, betas, eps, weight_decay, cautious_decay)
        super().__init__(params, defaults | flags, **options)

    def rule(self, group: Group) -> Rule:
        return adamw_rule(adam.has_amsgrad(group), group["maximize"], is_cautious(group))


@functools.cache
def adamw_rule(amsgrad: bool, maximize: bool, cautious: bool) -> Rule:
    def delta(h: Hyper, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
        first, root = adam.advance(h, -grad if maximize else grad, moments)
        step_size, correction = adam.corrections(h, step)
        return adam.change(h, first / (root + h.eps * correction), step_size, weight, h.lr, cautious)

    return adam.adam_rule(delta, amsgrad)
