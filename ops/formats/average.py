"""How the moving average of a weight is held. csrc/formats/average.h is the same for the kernels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats.rounding import narrow, uniform, widen

KEY, WIDE_KEY = "ema_offset", "ema_weight"
_UNIT = 64


@dataclass(frozen=True)
class AverageFormat:
    """The average itself: in fp32, or in float64 beside a float64 weight.

    In both formats, new state of zeros stands for the weight, whatever that is by the first update. So this one
    stores a true zero as -0. A `weight` is always in full precision.
    """

    dtype: torch.dtype

    @property
    def key(self) -> str:
        """Distributed checkpoints load only if both formats have one key, so the dtype tells them apart if it can."""
        return WIDE_KEY if self.dtype == torch.float64 else KEY

    def cpp_type(self) -> str:
        return "FullAverage"

    def decode(self, weight: Tensor, stored: Tensor) -> Tensor:
        return torch.where((stored == 0) & (1 / stored > 0), weight, stored)

    def encode(self, weight: Tensor, average: Tensor) -> Tensor:
        average = average.to(self.dtype)
        return torch.where(average == 0, -average.abs(), average)

    def follow(self, stored: Tensor, before: Tensor, after: Tensor, decay: float, dither: Tensor) -> Tensor:
        old = self.decode(before, stored)
        gap, size = after - old, old.abs()
        # Between 0.625 and 1.25 of the gap to the next value, so the sum rounds to that value.
        ulp = (size + size * (0.625 * torch.finfo(self.dtype).eps)) - size
        moved = old + ((1 - decay) * gap + (uniform(dither) - 0.5) * ulp)
        return self.encode(after, torch.where((gap.abs() < torch.inf) & (gap != 0), moved, after))


class OffsetAverage(AverageFormat):
    """The average minus the weight, times 64: in fp16, or in float64 beside a float64 weight."""

    key = KEY

    def cpp_type(self) -> str:
        return "OffsetAverage"

    def decode(self, weight: Tensor, stored: Tensor) -> Tensor:
        return weight + widen(stored) / _UNIT

    def encode(self, weight: Tensor, average: Tensor) -> Tensor:
        return self._narrowed(_UNIT * (average - weight), 1, None)

    def follow(self, stored: Tensor, before: Tensor, after: Tensor, decay: float, dither: Tensor) -> Tensor:
        return self._narrowed(widen(stored) - _UNIT * (after - before), decay, dither)

    def _narrowed(self, offset: Tensor, decay: float, dither: Tensor | None) -> Tensor:
        largest = torch.finfo(self.dtype).max
        offset = (torch.where(offset.abs() < torch.inf, offset, 0) * decay).clamp(-largest, largest)
        return narrow(offset, self.dtype, dither)


def average_formats(weight_dtype: torch.dtype) -> dict[str, AverageFormat]:
    """By the value of `ema_storage`."""
    if weight_dtype == torch.float64:
        return {"fp32": AverageFormat(weight_dtype), "offset": OffsetAverage(weight_dtype)}
    return {"fp32": AverageFormat(torch.float32), "offset": OffsetAverage(torch.float16)}


def averages_in(state: Mapping[str, Any], weight_dtype: torch.dtype) -> list[AverageFormat]:
    """The formats of the averages that this state holds."""
    whole, offset = average_formats(weight_dtype).values()
    found = [form for form in (whole, offset) if state.get(form.key) is not None]
    if found and whole.key == offset.key:
        return [offset if getattr(state[KEY], "dtype", None) == offset.dtype else whole]
    return found
