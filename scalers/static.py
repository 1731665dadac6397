"""Scales that never change. A step that overflows is still skipped."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from halfstep.scalers.base import LossScaler, State
from halfstep.scalers.registration import ScalerConfig, register_scaler


@dataclass
class StaticScalerConfig(ScalerConfig):
    init_scale: float = 128.0


@register_scaler("static", dataclass=StaticScalerConfig)
class StaticScaler(LossScaler):
    def __init__(self, init_scale: float) -> None:
        super().__init__(init_scale, min_scale=None)

    def advance(self, state: State, overflow: Tensor) -> State:
        return state


@dataclass
class NoScalerConfig(ScalerConfig):
    init_scale: float = 1.0


@register_scaler("none", dataclass=NoScalerConfig)
class NoScaler(StaticScaler):
    """A scale of 1. `init_scale` is accepted and unused, so that one sweep can cross every strategy."""

    def __init__(self, init_scale: float) -> None:
        super().__init__(1.0)
