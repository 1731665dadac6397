"""The strategy of torch's GradScaler: grow after a run of clean steps, halve at every overflow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfstep.scalers.base import LossScaler, State
from halfstep.scalers.registration import ScalerConfig, register_scaler
from halfstep.scalers.settings import checked_count, checked_factor


@dataclass
class DynamicScalerConfig(ScalerConfig):
    scale_factor: float = 2.0
    scale_window: int = 2000
    min_scale: float = 1e-4


@register_scaler("dynamic", dataclass=DynamicScalerConfig)
class DynamicScaler(LossScaler):
    def __init__(self, init_scale: float, scale_factor: float, scale_window: int, min_scale: float) -> None:
        super().__init__(init_scale, min_scale, counters={"clean_steps": 0})
        self.scale_factor = checked_factor("scale_factor", scale_factor)
        self.scale_window = checked_count("scale_window", scale_window)

    def advance(self, state: State, overflow: Tensor) -> State:
        scale = state["scale"]
        clean_steps = state["clean_steps"] + 1
        grows = clean_steps >= self.scale_window
        return {
            "scale": torch.where(overflow, scale * 0.5, torch.where(grows, self._grown(scale), scale)),
            "clean_steps": clean_steps.masked_fill(overflow | grows, 0),
        }

    def _grown(self, scale: Tensor) -> Tensor:
        return scale * self.scale_factor

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Also takes the state of `torch.amp.GradScaler`."""
        if "_growth_tracker" in state_dict:
            translated = {"scale": state_dict.get("scale"), "clean_steps": state_dict["_growth_tracker"]}
            state_dict = {**self.state_dict(), **translated, "stuck_steps": 0}
        super().load_state_dict(state_dict)
