"""The Adam of OpenAI's Jukebox."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from halfstep.ops.rule import Hyper, Rule
from halfstep.optimizers import adam_family as adam
from halfstep.optimizers.base import FusedOptimizer
from halfstep.optimizers.cautious import is_cautious
from halfstep.optimizers.common.keywords import Betas, FusedOptions, describe_options
from halfstep.optimizers.common.options import Group, parse_flag
from halfstep.optimizers.registration import register_optimizer


@dataclass
class JukeboxAdamConfig(adam.AdamConfig):
    bias_correction: bool = True
    eps_inside_sqrt: bool = False


@register_optimizer("jukebox_adam", dataclass=JukeboxAdamConfig)
@describe_options
class JukeboxAdam(FusedOptimizer):
    """Adam whose decay is scaled by the bias correction too:

        p <- p - a (m / d + wd p)        a = lr sqrt(1 - b2^t) / (1 - b1^t)        d = sqrt(v) + eps

    `eps_inside_sqrt` makes d = sqrt(v + eps).
    `cautious_decay` decays only the weights that the update moves toward zero.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        eps_inside_sqrt: bool = False,
        *,
        cautious_decay: bool = False,
        **options: Unpack[FusedOptions],
    ) -> None:
        defaults = adam.adam_defaults(lr, betas, eps, weight_decay, cautious_decay)
        defaults["bias_correction"] = parse_flag("bias_correction", bias_correction)
        defaults["eps_inside_sqrt"] = parse_flag("eps_inside_sqrt", eps_inside_sqrt)
        super().__init__(params, defaults, **options)

    def rule(self, group: Group) -> Rule:
        return _rule(group["bias_correction"], group["eps_inside_sqrt"], is_cautious(group))


@functools.cache
def _rule(bias_correction: bool, eps_inside_sqrt: bool, cautious: bool) -> Rule:
    def delta(h: Hyper, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
        first, root = adam.advance(h, grad, moments)
        square = root * root if h.factored else moments[1]
        denominator = (square + h.eps).sqrt() if eps_inside_sqrt else root + h.eps
        step_size = adam.corrections(h, step)[0] if bias_correction else h.lr
        return adam.change(h, first / denominator, step_size, weight, step_size, cautious)

    return adam.adam_rule(delta)
