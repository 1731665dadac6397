"""How a weight is held: in the parameter alone, or with more bits in one extra tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from halfstep.ops.formats.rounding import CPP_FLOATS, cpp_bool, narrow, nearest, widen


@dataclass(frozen=True)
class WeightFormat:
    """The parameter alone. Subclasses keep an `extra` tensor in the state, under `key`."""

    dtype: Any
    extra_dtype: Any = None
    stochastic: bool = False
    key: ClassVar[str] = ""

    def cpp_type(self) -> str:
        return f"NativeWeight<{CPP_FLOATS[self.dtype]}, {cpp_bool(self.stochastic)}>"

    def decode(self, weight: Tensor, extra: Any) -> Tensor:
        """The full value. Users may overwrite a weight, so extra bits that cannot belong to it are dropped."""
        return widen(weight)

    def encode(self, value: Tensor, dither: Tensor | None = None) -> tuple[Tensor, Any]:
        return narrow(value, self.dtype, dither), None

    def add(self, weight: Tensor, extra: Any, delta: Tensor, dither: Tensor | None) -> tuple[Tensor, Any]:
        return self.encode(self.decode(weight, extra) + delta, dither)

    def remainder(self, weight: Tensor, value: Tensor) -> Any:
        """The extra tensor that comes closest to `value` beside a weight that must not change."""
        return None


class CopiedWeight(WeightFormat):
    """An fp32 copy beside the parameter."""

    key = "master"

    def cpp_type(self) -> str:
        return f"CopiedWeight<{CPP_FLOATS[self.dtype]}>"

    def decode(self, weight: Tensor, extra: Tensor) -> Tensor:
        wide = widen(weight)
        return torch.where(nearest(extra, self.dtype) == wide, extra, wide)

    def encode(self, value: Tensor, dither: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return value.to(self.dtype), value

    def remainder(self, weight: Tensor, value: Tensor) -> Tensor:
        # Another format may have broken a tie the other way.
        wide = widen(weight)
        return torch.where(nearest(value, self.dtype) == wide, value, torch.nextafter(value, wide))


class SplitWeight(WeightFormat):
    """A bf16 weight and a signed remainder, in units of the fp32 bit pattern."""

    key = "low_bits"

    @property
    def _dropped(self) -> int:
        return 16 - 8 * self.extra_dtype.itemsize

    def cpp_type(self) -> str:
        return f"SplitWeight<i{16 - self._dropped}, {cpp_bool(self.stochastic)}>"

    def decode(self, weight: Tensor, extra: Tensor) -> Tensor:
        high = weight.float()
        bits = high.view(torch.int32)
        joined = (bits + (extra.int() << self._dropped)).view(torch.float32)
        return torch.where((bits << 1 != 0) & high.isfinite(), joined, high)

    def encode(self, value: Tensor, dither: Tensor | None = None) -> tuple[Tensor, Tensor]:
        rounding = 0 if not self._dropped else 0x80 if dither is None else dither >> 8
        bits = torch.where(value.isnan(), 0x7FC00000, value.view(torch.int32) + rounding)
        return (bits + 0x8000 >> 16).short().view(torch.bfloat16), (bits >> self._dropped).to(self.extra_dtype)

    def remainder(self, weight: Tensor, value: Tensor) -> Tensor:
        gap = value.view(torch.int32) - weight.float().view(torch.int32)
        limits = torch.iinfo(self.extra_dtype)
        return (gap + (1 << self._dropped) // 2 >> self._dropped).clamp(limits.min, limits.max).to(self.extra_dtype)


class KahanWeight(WeightFormat):
    key = "compensation"

    def cpp_type(self) -> str:
        return f"KahanWeight<{CPP_FLOATS[self.dtype]}, {CPP_FLOATS[self.extra_dtype]}, {cpp_bool(self.stochastic)}>"

    def decode(self, weight: Tensor, extra: Tensor) -> Tensor:
        high = widen(weight)
        return high + self._owed(high, extra)

    def encode(self, value: Tensor, dither: Tensor | None = None) -> tuple[Tensor, Tensor]:
        rounded = nearest(value, self.dtype)
        return rounded.to(self.dtype), narrow(value - rounded, self.extra_dtype, dither)

    def add(self, weight: Tensor, extra: Tensor, delta: Tensor, dither: Tensor | None) -> tuple[Tensor, Tensor]:
        high = widen(weight)
        owed = self._owed(high, extra) + delta
        rounded = nearest(high + owed, self.dtype)
        return rounded.to(self.dtype), narrow(owed - (rounded - high), self.extra_dtype, dither)

    def remainder(self, weight: Tensor, value: Tensor) -> Tensor:
        return (value - widen(weight)).to(self.extra_dtype)

    def _owed(self, high: Tensor, extra: Tensor) -> Tensor:
        info, low = torch.finfo(self.dtype), extra.to(high.dtype)
        bound = high.abs().clamp(min=info.tiny if self.dtype == torch.float16 else 0) * (info.eps / 2)
        return torch.where(low.abs() <= bound, low, 0)


class Output(WeightFormat):
    """For a pass that changes no weight. The rule sees zero, and its result goes to a tensor of `dtype`, if any."""

    def cpp_type(self) -> str:
        return f"Output<{CPP_FLOATS.get(self.dtype, 'Nothing')}>"
