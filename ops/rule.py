"""An update rule, independent of how its state is stored and of where it runs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.ops.kernels.abi import MAX_MOMENTS

# One group's hyperparameters as attributes. `lr` may be a tensor; the others are floats.
# The step adds `ema_decay`, and `coarse_moments`: whether any moment of the tensor has 8 bits or fewer.
Hyper = SimpleNamespace


@dataclass(frozen=True)
class Moment:
    """One state tensor of the parameter's shape, which starts at zero.

    A `squared` moment is never negative and is used by its root. A `running_max` keeps every rounding error that
    raised it, so a rule that has one stores its squared moments in at least scaled fp16.
    """

    name: str
    squared: bool = False
    running_max: bool = False


@dataclass(frozen=True)
class Rule:
    """An element-wise update, written in torch ops and, for the kernels, in C++.

    `delta(h, step, weight, grad, moments)` replaces the items of the list `moments` and returns the change of the
    weight. `h` has `lr` and the `hyperparameters`, read from the parameter group; `beta1` to `beta3` come from
    `betas`. `step` counts from 1.

    `source` defines the struct `cpp_type`, with a constructor from `(const Hyper& h, i64 step)` and the method
    `Real delta(Real weight, Real grad, Real* moments) const`. Without it the rule runs on the portable backend.

    With `layer_factor(h, weight_norm, delta_norm)`, and the C++ method of that name on the two norms, each
    tensor's change is multiplied by the result.

    Without `needs_count`, the rule asks only whether a step is the first. Its moments may then be loaded without a
    step count, as torch's SGD saves them, and if they are missing, the count starts again.
    """

    moments: tuple[Moment, ...]
    hyperparameters: tuple[str, ...]
    delta: Callable[[Hyper, Tensor, Tensor, Tensor, list[Tensor]], Tensor]
    source: str | None = None
    cpp_type: str = "Rule"
    layer_factor: Callable[[Hyper, Tensor, Tensor], Tensor] | None = None
    needs_count: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "moments", tuple(self.moments))
        object.__setattr__(self, "hyperparameters", tuple(name for name in self.hyperparameters if name != "lr"))
        if len(self.moments) > MAX_MOMENTS:
            raise ConfigError(f"A rule may keep at most {MAX_MOMENTS} moments, not {len(self.moments)}.")


@dataclass(frozen=True, kw_only=True)
class TwoStageRule(Rule):
    """An update with work in torch ops in its middle, such as Muon's matrix products.

    Its own `delta` advances the moments, sees a weight of zero, and returns a direction, which goes to a scratch
    tensor. The optimizer transforms that. `second` has no moments; it gets the result as its gradient, and moves the
    weight.
    """

    second: Rule
    scratch_dtype: Callable[[torch.device], torch.dtype]


def bias_correction(beta: float, step: Tensor) -> Tensor:
    """1 - beta^step, accurate even where the device has no float64."""
    return -torch.expm1(step * math.log(beta)) if beta > 0 else torch.ones_like(step)
