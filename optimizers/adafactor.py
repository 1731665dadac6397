"""Adafactor (Shazeer and Stern, 2018), with the arguments and the state of Hugging Face's class."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from halfstep.errors import ConfigError
from halfstep.ops.rule import Factoring, Hyper, Moment, Rule
from halfstep.ops.tensors.sharding import whole
from halfstep.optimizers.base import FusedOptimizer
from halfstep.optimizers.common.keywords import FusedOptions, describe_options
from halfstep.optimizers.common.options import Group, hyper_of, parse_flag, parse_in_range, parse_number, parse_option
from halfstep.optimizers.common.parameters import parameters_of
from halfstep.optimizers.registration import FusedConfig, register_optimizer

_EPS = (1e-30, 1e-3)
_FLAGS = ("scale_parameter", "relative_step", "warmup_init")
_HYPERPARAMETERS = ("eps1", "eps2", "clip_threshold", "decay_rate", "weight_decay", *_FLAGS)
_SMALLEST_ROOT = 2.0**-120


@dataclass
class AdafactorConfig(FusedConfig):
    """By default it follows the run's learning rate, as it does in Hugging Face's Trainer."""

    eps: Any = _EPS
    clip_threshold: float = 1.0
    decay_rate: float = -0.8
    beta1: float | None = None
    weight_decay: float = 0.0
    scale_parameter: bool = False
    relative_step: bool = False
    warmup_init: bool = False

    def takes_lr(self) -> bool:
        return not self.relative_step

    def keywords(self) -> dict[str, Any]:
        return {**super().keywords(), "lr": 1e-3 if self.takes_lr() else None}


@register_optimizer("adafactor", dataclass=AdafactorConfig)
@describe_options
class Adafactor(FusedOptimizer):
    """Keeps the mean of g^2 + eps[0] for each row and each column of a matrix, which decays by 1 - t^decay_rate:

        U = g / sqrt(v)        p <- p (1 - a wd) - a U / max(1, rms(U) / clip_threshold)

    a is `lr`, or with `relative_step` min(0.01, 1 / sqrt(t)), where `warmup_init` puts 1e-6 t for 0.01.
    `scale_parameter` multiplies a by max(eps[1], rms(p)). With `beta1`, the step goes through a moving average.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor | None = None,
        eps: Sequence[float] = _EPS,
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **options: Unpack[FusedOptions],
    ) -> None:
        flags = dict(zip(_FLAGS, map(parse_flag, _FLAGS, (scale_parameter, relative_step, warmup_init)), strict=True))
        if lr is not None and relative_step:
            raise ConfigError("relative_step=True chooses its own learning rate. Drop lr, or pass relative_step=False.")
        if warmup_init and not relative_step:
            raise ConfigError("warmup_init=True needs relative_step=True.")
        numbers = {
            "lr": lr,
            "eps": parse_option("eps", eps, _EPS),
            "clip_threshold": clip_threshold,
            "decay_rate": decay_rate,
        }
        super().__init__(params, {**numbers, "beta1": beta1, "weight_decay": weight_decay, **flags}, **options)

    def rule(self, group: Group) -> Rule:
        if group["lr"] is None and not group["relative_step"]:
            raise ConfigError("Adafactor needs an lr, or relative_step=True to choose its own.")
        if not parse_in_range("clip_threshold", group["clip_threshold"], math.inf, closed=True):
            raise ConfigError("clip_threshold must be above 0.")
        if not -100 <= parse_number("decay_rate", group["decay_rate"]) <= 0:
            raise ConfigError(f"decay_rate must be from -100 to 0, such as -0.8, not {group['decay_rate']!r}.")
        return _rule(group["beta1"] is not None, not group["relative_step"], bool(group["scale_parameter"]))

    def last_rate(self, group: Group) -> float:
        """Returns the `a` of the group's first parameter at the last step, for a log. It waits for the device."""
        param: Any = next(iter(group["params"]), None)
        if "step" not in self.state.get(param, {}):
            return 0.0
        step = whole(self.state[param]["step"]).clamp(min=1)
        h = hyper_of(group, self.rule(group))
        rate = float(_rate(h, step))
        if group["scale_parameter"]:
            rate *= max(h.eps2, float(whole(self.full_precision(param).square().mean()).sqrt()))
        return rate

    def _get_lr(self, group: Group, state: Any) -> float:
        """What transformers' `AdafactorSchedule` calls."""
        return self.last_rate(group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for param in parameters_of(self.param_groups):
            self.state.get(param, {}).pop("RMS", None)  # each step measures it anew

    def export_state_dict(self) -> dict[str, Any]:
        """The state in fp32, as Hugging Face's Adafactor loads it."""
        exported, params = super().export_state_dict(), parameters_of(self.param_groups)
        for index, state in exported["state"].items():
            state["step"] = int(state["step"])
            state["RMS"] = self.full_precision(params[index]).square().mean().sqrt()
        return exported


def _averaging(h: Hyper, step: Tensor) -> tuple[Tensor, float]:
    return step**h.decay_rate, h.eps1


def _direction(h: Hyper, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
    if not h.factored:
        rate, floor = _averaging(h, step)
        moments[-1] = (1 - rate) * moments[-1] + rate * (grad * grad + floor)
    return grad / (moments[-1] if h.factored else moments[-1].sqrt()).clamp(min=_SMALLEST_ROOT)


def _rate(h: Hyper, step: Tensor) -> Any:
    return step.rsqrt().clamp(max=1e-6 * step if h.warmup_init else 0.01) if h.relative_step else h.lr


def _delta(scales: bool, h: Hyper, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
    size = _rate(h, step)
    size = size * h.weight_rms.clamp(min=h.eps2) if scales else size
    clipped = size / (h.direction_rms / h.clip_threshold).clamp(min=1)
    direction = _direction(h, step, weight, grad, moments)
    if len(moments) == 2:
        change = moments[0] = h.beta1 * moments[0] + (1 - h.beta1) * clipped * direction
    else:
        change = clipped * direction
    return -size * h.weight_decay * weight - change


@functools.cache
def _rule(momentum: bool, needs_lr: bool, scales: bool) -> Rule:
    return Rule(
        (*[Moment("exp_avg")] * momentum, Moment("exp_avg_sq", squared=True)),
        (*_HYPERPARAMETERS, *["beta1"] * momentum),
        functools.partial(_delta, scales),
        needs_lr=needs_lr,
        needs_weight_rms=scales,
        factoring=Factoring("exp_avg_sq", _averaging, everywhere=True, floored=False),
        direction=_direction,
    )
