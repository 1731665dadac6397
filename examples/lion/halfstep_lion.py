"""Lion (Chen et al., 2023). Once this project is installed: `halfstep-train optimizer=lion optimizer.moments=int8`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

import halfstep

# The rule in C++, for the CPU and CUDA kernels. `Real` is a vector of floats.
SOURCE = """
struct Lion {
  float lr, decay, beta1, beta2, rate1, rate2;

  HS_INLINE Lion(const Hyper& h, i64 step)
      : lr(h.lr), decay(h.weight_decay), beta1(h.beta1), beta2(h.beta2), rate1(1 - h.beta1), rate2(1 - h.beta2) {}

  HS_INLINE Real delta(Real weight, Real grad, Real* moments) const {
    const Real direction = sign(beta1 * moments[0] + rate1 * grad);
    moments[0] = beta2 * moments[0] + rate2 * grad;
    return -lr * (direction + decay * weight);
  }
};
"""


def delta(h: Any, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
    """The same rule in torch ops, for every other device."""
    direction = (h.beta1 * moments[0] + (1 - h.beta1) * grad).sign()
    moments[0] = h.beta2 * moments[0] + (1 - h.beta2) * grad
    return -h.lr * (direction + h.weight_decay * weight)


RULE = halfstep.Rule((halfstep.Moment("exp_avg"),), ("beta1", "beta2", "weight_decay"), delta, SOURCE, "Lion")


@dataclass
class LionConfig(halfstep.FusedConfig):
    betas: Any = (0.9, 0.99)
    weight_decay: float = 0.0


@halfstep.register_optimizer("lion", dataclass=LionConfig)
class Lion(halfstep.FusedOptimizer):
    def __init__(
        self, params: Any, lr: float = 1e-4, betas: Any = (0.9, 0.99), weight_decay: float = 0.0, **options: Any
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, **options)

    def rule(self, group: dict[str, Any]) -> halfstep.Rule:
        return RULE
