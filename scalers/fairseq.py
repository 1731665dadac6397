"""fairseq's strategy: shrink only when the share of overflows since the last rescale reaches a tolerance."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.scalers.base import LossScaler, State
from halfstep.scalers.registration import ScalerConfig, register_scaler
from halfstep.scalers.settings import checked_count, checked_factor, checked_scale


@dataclass
class FairseqScalerConfig(ScalerConfig):
    init_scale: float = 2.0**15
    scale_factor: float = 2.0
    scale_window: int = 2000
    tolerance: float = 0.0
    threshold: float | None = None
    min_scale: float = 1e-4


@register_scaler("fairseq", dataclass=FairseqScalerConfig)
class FairseqScaler(LossScaler):
    def __init__(
        self,
        init_scale: float,
        scale_factor: float,
        scale_window: int,
        tolerance: float,
        threshold: float | None,
        min_scale: float,
    ) -> None:
        if not 0 <= tolerance <= 1:
            raise ConfigError(f"tolerance must be a share from 0 to 1, not {tolerance!r}.")
        min_scale = checked_scale("min_scale", min_scale)
        if threshold is not None:
            if checked_scale("threshold", threshold) > checked_scale("init_scale", init_scale):
                raise ConfigError(f"init_scale ({init_scale:g}) must be at least threshold ({threshold:g}).")
            min_scale = max(min_scale, threshold)
        super().__init__(init_scale, min_scale, counters={"since_overflow": 0, "since_rescale": 0, "overflows": 0})
        self.scale_factor = checked_factor("scale_factor", scale_factor)
        self.scale_window = checked_count("scale_window", scale_window)
        self.tolerance = tolerance

    def advance(self, state: State, overflow: Tensor) -> State:
        scale = state["scale"]
        since_overflow = state["since_overflow"] + 1
        since_rescale = state["since_rescale"] + 1
        overflows = state["overflows"] + overflow
        shrinks = overflow & (overflows.float() / since_rescale.float() >= self.tolerance)
        grows = ~overflow & (since_overflow % self.scale_window == 0)
        return {
            "scale": torch.where(
                shrinks, scale / self.scale_factor, torch.where(grows, scale * self.scale_factor, scale)
            ),
            "since_overflow": since_overflow.masked_fill(overflow, 0),
            "since_rescale": since_rescale.masked_fill(shrinks | grows, 0),
            "overflows": overflows.masked_fill(shrinks, 0),
        }
