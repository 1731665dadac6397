"""Jukebox's strategy: grow a little at every clean step, up to 2^24, and halve at every overflow.

Unlike the original, it also halves when the loss itself is not finite.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from halfstep.scalers.dynamic import DynamicScaler, DynamicScalerConfig
from halfstep.scalers.registration import register_scaler

MAX_SCALE = 2.0**24


@dataclass
class JukeboxScalerConfig(DynamicScalerConfig):
    scale_factor: float = 2.0 ** (1 / 1000)
    scale_window: int = 1


@register_scaler("jukebox", dataclass=JukeboxScalerConfig)
class JukeboxScaler(DynamicScaler):
    def _grown(self, scale: Tensor) -> Tensor:
        return super()._grown(scale).clamp(max=MAX_SCALE)
