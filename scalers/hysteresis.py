"""DeepSpeed's strategy: a few overflows are forgiven, out of a credit, before the scale halves."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from halfstep.scalers.base import LossScaler, State
from halfstep.scalers.registration import ScalerConfig, register_scaler
from halfstep.scalers.settings import checked_count


@dataclass
class HysteresisScalerConfig(ScalerConfig):
    scale_window: int = 1000
    hysteresis: int = 2
    consecutive_hysteresis: bool = False
    min_scale: float = 1.0


@register_scaler("hysteresis", dataclass=HysteresisScalerConfig)
class HysteresisScaler(LossScaler):
    def __init__(
        self, init_scale: float, scale_window: int, hysteresis: int, consecutive_hysteresis: bool, min_scale: float
    ) -> None:
        self.scale_window = checked_count("scale_window", scale_window)
        self.hysteresis = checked_count("hysteresis", hysteresis)
        self.consecutive_hysteresis = consecutive_hysteresis
        super().__init__(init_scale, min_scale, counters={"clean_steps": 0, "credit": hysteresis})

    def advance(self, state: State, overflow: Tensor) -> State:
        scale, clean_steps, credit = state["scale"], state["clean_steps"], state["credit"]
        clean = ~overflow
        grows = clean & (clean_steps > 0) & (clean_steps % self.scale_window == 0)
        forgiven = overflow & (credit > 1)
        refills = clean if self.consecutive_hysteresis else grows
        return {
            "scale": torch.where(overflow & ~forgiven, scale * 0.5, torch.where(grows, scale * 2, scale)),
            "clean_steps": (clean_steps + 1).masked_fill(overflow, 0),
            "credit": (credit - forgiven.long()).masked_fill(refills, self.hysteresis),
        }
