"""How a weight is held: in the parameter alone, or with more bits in one extra tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from halfstep.ops.formats import nibbles
from halfstep.ops.formats.rounding import CPP_FLOATS, cpp_bool, narrow, nearest, widen
from halfstep.ops.tensors.layout import rows_of


@dataclass(frozen=True)
class WeightFormat:
    """The parameter alone. Subclasses keep an `extra` tensor in the state, under `key`."""

    dtype: Any
    extra_dtype: Any = None
    stochastic: bool = False
    key: ClassVar[str] = ""

    def stored_length(self, length: int) -> int:
        """The items of the extra tensor for a row of this length."""
        return length

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape)

    def cpp_type(self) -> str:
        return f"NativeWeight<{CPP_FLOATS[self.dtype]}, {cpp_bool(self.stochastic)}>"

    def decode(self, weight: Tensor, extra: Any) -> Tensor:
        """The full value. Users may overwrite a weight, so extra bits that cannot belong to it are dropped."""
        return widen(weight)

    def encode(self, value: Tensor, dither: Tensor | None = None) -> tuple[Tensor, Any]:
        return narrow(value, self.dtype, dither), None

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
    def _kept(self) -> int:
        return 8 * self.extra_dtype.itemsize

    @property
    def _dropped(self) -> int:
        return 16 - self._kept

    def cpp_type(self) -> str:
        return f"SplitWeight<i{self._kept}, {cpp_bool(self.stochastic)}>"

    def decode(self, weight: Tensor, extra: Tensor) -> Tensor:
        high = weight.to(torch.float32, copy=True)
        # Only zero and the infinities are their own doubles. A NaN stays one whatever its remainder.
        remainder = (high + high).ne_(high).int().mul_(self._unpacked(extra, weight))
        return high.view(torch.int32).add_(remainder, alpha=1 << self._dropped).view(torch.float32)

    def encode(self, value: Tensor, dither: Tensor | None = None) -> tuple[Tensor, Tensor]:
        bits = value.nan_to_num(torch.nan, torch.inf, -torch.inf).view(torch.int32)  # a NaN that no carry can spoil
        if self._dropped:
            bits += 1 << self._dropped - 1 if dither is None else dither >> self._kept
        low = self._packed(bits >> self._dropped if self._dropped else bits)
        return bits.add_(0x8000).bitwise_right_shift_(16).short().view(torch.bfloat16), low

    def remainder(self, weight: Tensor, value: Tensor) -> Tensor:
        gap, limit = value.view(torch.int32) - weight.float().view(torch.int32), 1 << self._kept - 1
        return self._packed((gap + (1 << self._dropped) // 2 >> self._dropped).clamp(-limit, limit - 1))

    def _packed(self, low: Tensor) -> Tensor:
        return low.to(self.extra_dtype)

    def _unpacked(self, extra: Tensor, weight: Tensor) -> Tensor:
        return extra


class NibbleWeight(SplitWeight):
    """Four low bits, two to a uint8."""

    key, _kept = "low_nibbles", 4

    def stored_length(self, length: int) -> int:
        return nibbles.packed_length(length)

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return nibbles.packed_shape(shape)

    def cpp_type(self) -> str:
        return f"SplitWeight<Nibbles, {cpp_bool(self.stochastic)}>"

    def _packed(self, low: Tensor) -> Tensor:
        return nibbles.pack(low.reshape(rows_of(low.shape)))

    def _unpacked(self, extra: Tensor, weight: Tensor) -> Tensor:
        return nibbles.unpack(extra, signed=True)[:, : rows_of(weight.shape)[1]].reshape(weight.shape)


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
