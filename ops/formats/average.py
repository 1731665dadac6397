"""How the moving average of a weight is held. csrc/formats/average.h is the same for the kernels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats.rounding import narrow, uniform, widen

# Distributed checkpoints load only if both formats have one key, so the dtype tells them apart where it can.
KEY, WIDE_OFFSET_KEY = "ema_offset", "ema_wide_offset"
_UNIT = 64
Decay = float | Tensor


@dataclass(frozen=True)
class AverageFormat:
    """The average itself: in fp32, or in float64 beside a float64 weight.

    In both formats, new state of zeros stands for the weight, whatever that is by the first update. So this one
    stores a true zero as -0. A `weight` is always in full precision.
    """

    dtype: torch.dtype

    @property
    def key(self) -> str:
        return KEY

    def cpp_type(self) -> str:
        return "FullAverage"

    def decode(self, weight: Tensor, stored: Tensor) -> Tensor:
        return torch.where((stored == 0) & (1 / stored > 0), weight, stored)

    def encode(self, weight: Tensor, average: Tensor) -> Tensor:
        average = average.to(self.dtype)
        return torch.where(average == 0, -average.abs(), average)

    def follow(self, stored: Tensor, before: Tensor, after: Tensor, decay: Decay, dither: Tensor) -> Tensor:
        old = self.decode(before, stored)
        gap, size = after - old, old.abs()
        # Between 0.625 and 1.25 of the gap to the next value, so the sum rounds to that value.
        ulp = (size + size * (0.625 * torch.finfo(self.dtype).eps)) - size
        moved = old + ((1 - decay) * gap + (uniform(dither) - 0.5) * ulp)
        return self.encode(after, torch.where((gap.abs() < torch.inf) & (gap != 0), moved, after))


class OffsetAverage(AverageFormat):
    """The average minus the weight, times 64: in fp16, or in float64 as version 1.1 had it beside a float64 weight."""

    @property
    def key(self) -> str:
        return WIDE_OFFSET_KEY if self.dtype == torch.float64 else KEY

    def cpp_type(self) -> str:
        return "OffsetAverage"

    def decode(self, weight: Tensor, stored: Tensor) -> Tensor:
        return weight + widen(stored) / _UNIT

    def encode(self, weight: Tensor, average: Tensor) -> Tensor:
        return self._narrowed(_UNIT * (average - weight), 1, None)

    def follow(self, stored: Tensor, before: Tensor, after: Tensor, decay: Decay, dither: Tensor) -> Tensor:
        return self._narrowed(widen(stored) - _UNIT * (after - before), decay, dither)

    def _narrowed(self, offset: Tensor, decay: Decay, dither: Tensor | None) -> Tensor:
        largest = torch.finfo(self.dtype).max
        offset = (torch.where(offset.abs() < torch.inf, offset, 0) * decay).clamp(-largest, largest)
        return narrow(offset, self.dtype, dither)


def average_format(weight_dtype: torch.dtype, ema_storage: str) -> AverageFormat:
    if weight_dtype == torch.float64:  # whose distance would be no smaller
        return AverageFormat(weight_dtype)
    return OffsetAverage(torch.float16) if ema_storage == "offset" else AverageFormat(torch.float32)


def averages_in(state: Mapping[str, Any], weight_dtype: torch.dtype) -> list[AverageFormat]:
    """The formats of the averages that this state holds."""
    is_offset = getattr(state.get(KEY), "dtype", None) == torch.float16
    usual = OffsetAverage(torch.float16) if is_offset else average_format(weight_dtype, "fp32")
    return [form for form in (usual, OffsetAverage(torch.float64)) if state.get(form.key) is not None]


def with_released_offset(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """State of version 1.1, in which every average is a distance, under the keys that it has now."""
    if getattr(state.get(KEY), "dtype", None) != torch.float64:
        return state
    return {WIDE_OFFSET_KEY if key == KEY else key: value for key, value in state.items()}


def warming_decay(decay: float, count: Tensor) -> Tensor:
    """The decay of a parameter's update number `count` under `ema_warmup`. `count` is in a float dtype."""
    return torch.where(count > 1, (count / (9 + count)).clamp(max=decay), 0)
