"""What the Adam-like optimizers share: their moments, and a config with fairseq's spelling."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.ops.rule import Factoring, Hyper, Moment, Rule, bias_correction
from halfstep.optimizers.cautious import cautious_defaults, decaying
from halfstep.optimizers.common.options import Group, parse_option
from halfstep.optimizers.registration import FusedConfig

HYPERPARAMETERS = ("beta1", "beta2", "eps", "weight_decay")

_LARGEST_FACTORED_STEP = 5  # in units of lr
_FACTORING = Factoring("exp_avg_sq", lambda h, step: (1 - h.beta2, 0.0))


def moments_of(amsgrad: bool = False) -> tuple[Moment, ...]:
    maximum = [Moment("max_exp_avg_sq", squared=True, running_max=True)] if amsgrad else []
    return Moment("exp_avg", relative_to="exp_avg_sq"), Moment("exp_avg_sq", squared=True), *maximum


def has_amsgrad(group: Group) -> bool:
    amsgrad = group.get("amsgrad", False)
    if amsgrad and group.get("second_moment") == "factored":
        raise ConfigError("amsgrad keeps a maximum for each element, so it needs second_moment='full'.")
    return amsgrad


def adam_rule(delta: Callable[..., Tensor], amsgrad: bool = False) -> Rule:
    factoring = None if amsgrad else _FACTORING
    return Rule(moments_of(amsgrad), HYPERPARAMETERS, delta, ratio_betas=("beta1", "beta2"), factoring=factoring)


def advance(h: Hyper, grad: Tensor, moments: list[Tensor], grad_weight: float | None = None) -> tuple[Tensor, Tensor]:
    """Moves the averages on, and returns the first moment and the root to divide it by."""
    moments[0] = (h.beta1 * moments[0]).add_(grad, alpha=1 - h.beta1 if grad_weight is None else grad_weight)
    if h.factored:
        return moments[0], moments[1]
    moments[1] = (h.beta2 * moments[1]).addcmul_(grad, grad, value=1 - h.beta2)
    if len(moments) == 3:
        moments[2] = torch.maximum(moments[2], moments[1])
    return moments[0], moments[-1].sqrt()


def change(h: Hyper, ratio: Tensor, step_size: Tensor, weight: Tensor, decay_rate: Tensor, cautious: bool) -> Tensor:
    """-step_size ratio - decay_rate wd weight. It may overwrite `ratio`."""
    decay = -(decay_rate * h.weight_decay) * decaying(weight, ratio, cautious)
    step = ratio.mul_(step_size)
    if h.factored:
        # A lone gradient can be far above the means of its row and column. One that is not finite stays so.
        largest = (_LARGEST_FACTORED_STEP * h.lr).to(step.dtype)
        step = step.clamp(-largest, largest).add_(step * 0)
    return decay.sub_(step)


def corrections(h: Hyper, step: Tensor) -> tuple[Tensor, Tensor]:
    """The step size lr sqrt(c2) / c1, and sqrt(c2)."""
    root = bias_correction(h.beta2, step).sqrt()
    return h.lr * root / bias_correction(h.beta1, step), root


def adam_defaults(lr: Any, betas: Any, eps: Any, weight_decay: Any, cautious_decay: Any = False) -> Group:
    numbers = {"lr": lr, "betas": parse_option("betas", betas, (0.9, 0.999)), "eps": eps, "weight_decay": weight_decay}
    return numbers | cautious_defaults(cautious_decay)


@dataclass
class AdamFamilyConfig(FusedConfig):
    adam_betas: Any = "(0.9, 0.999)"
    adam_eps: float = 1e-8
    weight_decay: float = 0.0
    use_old_adam: bool = False  # short for backend=portable
    fp16_adam_stats: bool = False  # short for moments=fp16

    def keywords(self) -> dict[str, Any]:
        keywords = super().keywords()
        keywords["betas"], keywords["eps"] = keywords.pop("adam_betas"), keywords.pop("adam_eps")
        for shorthand, option, value, unset in (
            ("use_old_adam", "backend", "portable", "auto"),
            ("fp16_adam_stats", "moments", "fp16", "fp32"),
        ):
            if keywords.pop(shorthand):
                if keywords[option] not in (value, unset, None):
                    raise ConfigError(f"{shorthand} means {option}={value}, but {option} is {keywords[option]}.")
                keywords[option] = value
        return keywords


@dataclass
class AdamConfig(AdamFamilyConfig):
    """For the Adams proper, which LAMB is not."""

    cautious_decay: bool = field(default=False, kw_only=True)
