"""Lion (Chen et al., 2023)."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from halfstep.ops.rule import Hyper, Moment, Rule
from halfstep.optimizers.base import FusedOptimizer
from halfstep.optimizers.cautious import cautious_defaults, decaying, is_cautious
from halfstep.optimizers.common.keywords import Betas, FusedOptions, describe_options
from halfstep.optimizers.common.options import Group, parse_option
from halfstep.optimizers.registration import FusedConfig, register_optimizer


@dataclass
class LionConfig(FusedConfig):
    betas: Any = (0.9, 0.99)
    weight_decay: float = 0.0
    cautious_decay: bool = False


@register_optimizer("lion", dataclass=LionConfig)
@describe_options
class Lion(FusedOptimizer):
    """Moves every weight by lr, and keeps one moment where Adam keeps two:

        p <- p (1 - lr wd) - lr sign(b1 m + (1 - b1) g)        m <- b2 m + (1 - b2) g

    The paper advises a third to a tenth of AdamW's lr, and a weight decay that is larger by the same factor.
    `cautious_decay` decays only the weights that the update moves toward zero.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        cautious_decay: bool = False,
        **options: Unpack[FusedOptions],
    ) -> None:
        defaults = {"lr": lr, "betas": parse_option("betas", betas, (0.9, 0.99)), "weight_decay": weight_decay}
        super().__init__(params, defaults | cautious_defaults(cautious_decay), **options)

    def rule(self, group: Group) -> Rule:
        return _rule(is_cautious(group))


@functools.cache
def _rule(cautious: bool) -> Rule:
    def delta(h: Hyper, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
        news = grad - moments[0]
        direction = (moments[0] + (1 - h.beta1) * news).sign()
        moments[0] = moments[0] + (1 - h.beta2) * news
        return -h.lr * (direction + h.weight_decay * decaying(weight, direction, cautious))

    return Rule((Moment("exp_avg"),), ("beta1", "beta2", "weight_decay"), delta, needs_count=False)
