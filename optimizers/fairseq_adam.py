"""fairseq's Adam, and the presets that pin its backend."""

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
class FairseqAdamConfig(adam.AdamConfig):
    amsgrad: bool = False


@dataclass
class _PresetConfig(FairseqAdamConfig):
    def keywords(self) -> dict[str, Any]:
        pinned = type(self).backend
        if self.backend != pinned:
            raise ConfigError(f"{self._name} is adam with backend={pinned}. For backend={self.backend}, use adam.")
        return super().keywords()


@dataclass
class FusedAdamConfig(_PresetConfig):
    backend: str = "fused"


@dataclass
class PortableAdamConfig(_PresetConfig):
    backend: str = "portable"


@register_optimizer("tpu_adam", dataclass=PortableAdamConfig)
@register_optimizer("legacy_adam", dataclass=PortableAdamConfig)
@register_optimizer("fused_adam", dataclass=FusedAdamConfig)
@register_optimizer("adam", dataclass=FairseqAdamConfig)
@describe_options
class FairseqAdam(FusedOptimizer):
    """Adam with decoupled decay, in which eps is added before the bias correction:

        p <- p (1 - lr wd) - a m / (sqrt(v) + eps)        a = lr sqrt(1 - b2^t) / (1 - b1^t)

    `cautious_decay` decays only the weights that the update moves toward zero.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        cautious_decay: bool = False,
        **options: Unpack[FusedOptions],
    ) -> None:
        defaults = {
            **adam.adam_defaults(lr, betas, eps, weight_decay, cautious_decay),
            "amsgrad": parse_flag("amsgrad", amsgrad),
        }
        super().__init__(params, defaults, **options)

    def rule(self, group: Group) -> Rule:
        return _rule(adam.has_amsgrad(group), is_cautious(group))


@functools.cache
def _rule(amsgrad: bool, cautious: bool) -> Rule:
    def delta(h: Hyper, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
        first, root = adam.advance(h, grad, moments)
        return adam.change(h, first / (root + h.eps), adam.corrections(h, step)[0], weight, h.lr, cautious)

    return adam.adam_rule(delta, amsgrad)
