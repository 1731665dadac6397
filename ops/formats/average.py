"""How the moving average of a weight is held. csrc/formats/average.h is the same for the kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from halfstep.ops.formats.rounding import narrow, widen

_UNIT = 64


@dataclass(frozen=True)
class AverageFormat:
    """The average minus the weight, times 64: in fp16, or in float64 beside a float64 weight."""

    dtype: torch.dtype
    key: ClassVar[str] = "ema_offset"

    def decode(self, weight: Tensor, stored: Tensor) -> Tensor:
        return weight + widen(stored) / _UNIT

    def follow(self, stored: Tensor, weight_change: Tensor, decay: float, dither: Tensor | None) -> Tensor:
        moved = widen(stored) - _UNIT * weight_change
        largest = torch.finfo(self.dtype).max
        offset = (torch.where(moved.abs() < torch.inf, moved, 0) * decay).clamp(-largest, largest)
        return narrow(offset, self.dtype, dither)
