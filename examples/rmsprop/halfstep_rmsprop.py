"""RMSprop (Tieleman and Hinton, 2012). Once installed: `halfstep-train optimizer=rmsprop optimizer.moments=int8`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

import halfstep


def delta(h: Any, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
    """halfstep makes the CPU and CUDA kernels from these lines."""
    grad = grad + h.weight_decay * weight
    moments[0] = h.alpha * moments[0] + (1 - h.alpha) * grad * grad
    return -h.lr * grad / (moments[0].sqrt() + h.eps)


MOMENTS = (halfstep.Moment("square_avg", squared=True),)  # under torch's name, so that torch's state loads
RULE = halfstep.Rule(MOMENTS, ("alpha", "eps", "weight_decay"), delta)


@dataclass
class RMSpropConfig(halfstep.FusedConfig):
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0


@halfstep.register_optimizer("rmsprop", dataclass=RMSpropConfig)
class RMSprop(halfstep.FusedOptimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(params, {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}, **options)

    def rule(self, group: dict[str, Any]) -> halfstep.Rule:
        return RULE
