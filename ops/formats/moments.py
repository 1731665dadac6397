"""How a moment is held: as plain floats, or as narrow codes with one scale for each block of a row.

All tensors here are matrices of whole rows, or of one row's whole blocks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from halfstep.ops.abi import BLOCK_SIZE
from halfstep.ops.formats import nibbles
from halfstep.ops.formats.rounding import CPP_FLOATS, cpp_bool, narrow, uniform, widen
from halfstep.ops.rule import bias_correction
from halfstep.ops.tensors.layout import rows_of

# Smaller blocks are scaled as if they were this large, so that the scale's inverse stays finite.
_SMALLEST_PEAK = 2.0**-100


TensorKinds = dict[str, tuple[tuple[int, ...], torch.dtype]]


def blocks_in(length: int) -> int:
    return -(-length // BLOCK_SIZE)


def scale_shape(shape: Sequence[int]) -> tuple[int, int]:
    rows, length = rows_of(shape)
    return rows, blocks_in(length)


@dataclass(frozen=True)
class MomentFormat:
    """Plain floats. A format's `name` is the value of the `moments` option that asks for it."""

    key: str
    dtype: torch.dtype
    squared: bool
    stochastic: bool = False
    scaled: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return {torch.bfloat16: "bf16", torch.int8: "int8", torch.uint8: "int8"}.get(self.dtype, f"fp{self.bits}")

    @property
    def bits(self) -> int:
        """For each element, without the scales."""
        return 8 * self.dtype.itemsize

    @property
    def scale_key(self) -> str:
        return f"{self.key}_block_scale"

    @property
    def keys(self) -> tuple[str, ...]:
        """Of all its state tensors."""
        return tuple(self.tensors(()))

    def tensors(self, shape: Sequence[int]) -> TensorKinds:
        scales = {self.scale_key: (scale_shape(shape), torch.float32)} if self.scaled else {}
        return {self.key: (self.stored_shape(shape), self.dtype), **scales}

    def stored_length(self, length: int) -> int:
        """The items that hold a row of this length. Decoding them may give a few more values, as padding."""
        return length

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape)

    def cpp_type(self) -> str:
        return f"PlainMoment<{CPP_FLOATS[self.dtype]}, {cpp_bool(self.squared)}, {cpp_bool(self.stochastic)}>"

    def decode(self, stored: Tensor, scales: Any) -> Tensor:
        return widen(stored)

    def encode(self, value: Tensor, dither: Tensor | None = None) -> tuple[Tensor, Any]:
        return narrow(value, self.dtype, dither), None


class ScaledMoment(MomentFormat):
    """Holds value / scale, and a squared moment by its root. A positive root never rounds to zero."""

    scaled = True
    smallest_root: ClassVar[float] = 1.0  # in units of the scale

    def decode(self, stored: Tensor, scales: Tensor) -> Tensor:
        value = self.decode_root(stored, scales)
        return value.mul_(value) if self.squared else value

    def decode_root(self, stored: Tensor, scales: Tensor) -> Tensor:
        """The same, but a squared moment is returned as its root."""
        return _by_block(torch.mul, self._expand(stored.float()), scales)

    def encode(self, value: Tensor, dither: Tensor | None = None) -> tuple[Tensor, Tensor]:
        value = value.sqrt() if self.squared else value
        return self.encode_finite(value.nan_to_num(0, 0, 0), dither)

    def encode_finite(self, value: Tensor, dither: Tensor | None) -> tuple[Tensor, Tensor]:
        """A squared moment is given by its root."""
        scales = self._scales_of(value)
        codes = self._compress(_by_block(torch.div, value, scales), dither)
        return self._pack(codes.mul_(value.sign()) if self.squared else codes), scales

    def raised_to_storable(self, root: Tensor) -> Tensor:
        """Each root, or the smallest positive one that its block can store if that is larger."""
        scales = self._scales_of(root.nan_to_num(0, 0, 0))
        return _by_block(torch.maximum, root, scales * self.smallest_root)

    def _scales_of(self, value: Tensor) -> Tensor:
        peaks = _in_blocks(value if self.squared else value.abs()).amax(2)
        return self._scale_for(peaks.clamp(min=_SMALLEST_PEAK))

    def _pack(self, codes: Tensor) -> Tensor:
        return codes.to(self.dtype)

    def _scale_for(self, peaks: Tensor) -> Tensor:
        raise NotImplementedError

    def _compress(self, ratio: Tensor, dither: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _expand(self, codes: Tensor) -> Tensor:
        return codes


class HalfMoment(ScaledMoment):
    smallest_root = 2.0**-14

    def cpp_type(self) -> str:
        return f"HalfMoment<{cpp_bool(self.squared)}, {cpp_bool(self.stochastic)}>"

    def _scale_for(self, peaks: Tensor) -> Tensor:
        exponents = peaks.log2().floor() - 14
        return 2.0**exponents if peaks.device.type == "xla" else exponents.exp2()  # XLA leaves exp2 to the host

    def _compress(self, ratio: Tensor, dither: Tensor | None) -> Tensor:
        return narrow(ratio.clamp(min=self.smallest_root) if self.squared else ratio, torch.float16, dither)


class ByteMoment(ScaledMoment):
    """Code q stands for q |q| scale. csrc/formats/moments.h explains the two ways of rounding."""

    @property
    def top_code(self) -> int:
        return 2 ** (self.bits - (not self.squared)) - 1

    def cpp_type(self) -> str:
        return f"{'Squared' if self.squared else 'Signed'}CodeMoment<{self.bits}, {cpp_bool(self.stochastic)}>"

    def _scale_for(self, peaks: Tensor) -> Tensor:
        return peaks / self.top_code**2

    def _compress(self, ratio: Tensor, dither: Tensor | None) -> Tensor:
        u = 0.5 if dither is None else uniform(dither)
        square = ratio.clamp(min=1) if self.squared else (ratio.abs() + (u * u - u)).clamp(min=0)
        codes = square.sqrt_().add_(u).clamp_(max=self.top_code).floor_()
        return codes if self.squared else torch.where(ratio < 0, -codes, codes)

    def _expand(self, codes: Tensor) -> Tensor:
        return codes * (codes if self.squared else codes.abs())


class _InNibbles(ScaledMoment):
    """The scales' key names the format, as its dtype cannot."""

    name, bits = "int4", 4

    @property
    def scale_key(self) -> str:
        return f"{self.key}_{self.name}_scale"

    def stored_length(self, length: int) -> int:
        return nibbles.packed_length(length)

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return nibbles.packed_shape(shape)

    def decode_root(self, stored: Tensor, scales: Tensor) -> Tensor:
        return super().decode_root(nibbles.unpack(stored, signed=not self.squared), scales)

    def _pack(self, codes: Tensor) -> Tensor:
        return nibbles.pack(codes)


class NibbleMoment(_InNibbles, ByteMoment):
    pass


@dataclass(frozen=True, kw_only=True)
class RelativeMoment(ScaledMoment):
    """A moment divided by the root of another, in evenly spaced codes. `decode` and `encode` deal in that ratio."""

    divisor: MomentFormat
    divisor_position: int  # among the rule's moments

    @staticmethod
    def instead_of(form: MomentFormat, divisor: MomentFormat, divisor_position: int) -> RelativeMoment:
        """With the keys, shapes and dtypes of a signed format of 8 or 4 bits."""
        kind = RelativeMoment if form.bits == 8 else _RelativeNibbles
        return kind(form.key, form.dtype, False, form.stochastic, divisor=divisor, divisor_position=divisor_position)

    def ratio(self, value: Tensor, root: Tensor) -> Tensor:
        """What is stored of `value`, which is zero where the root is.

        A ratio to a root below the least that can be stored would be read back too large, and could grow for ever.
        """
        if not isinstance(self.divisor, ScaledMoment):
            return torch.where(root > 0, value / root, 0)
        divisor = self.divisor.raised_to_storable(root.reshape(rows_of(root.shape))).reshape(root.shape)
        return (value / divisor).mul_(root.sign())  # several times as fast as `where`

    def limited(self, value: Tensor, root: Tensor, betas: tuple[float, float], step: Tensor) -> Tensor:
        """Keeps a running mean near the `root` of the running mean of its squares. They decay by `betas`.

        A scaled root wanders by its rounding, and a small one may sink to a tenth. So the ratio to it is clamped: at a
        step of 4 lr, or above what one lone gradient gives. With the usual betas, the next step is then under 5 lr.

        Any other root of an idle element sinks without end, and faster than the mean if beta1 > sqrt(beta2). A clamped
        ratio would set its block's scale for thousands of steps. So it is dropped once it passes 1 / sqrt(1 - beta2),
        which no gradients reach while beta1 <= beta2.
        """
        beta1, beta2 = betas
        reach = 1.25 / math.sqrt(1 - beta2)
        if not self.divisor.scaled:
            return torch.where(value.abs() < reach * root, value, 0)
        limit = root * (max(4.0, reach * (1 - beta1)) / bias_correction(beta2, step).sqrt()).to(root.dtype)
        return value.clamp(-limit, limit)

    def cpp_type(self) -> str:
        return f"RelativeMoment<{self.bits}, {cpp_bool(self.stochastic)}, {self.divisor_position}>"

    def _scale_for(self, peaks: Tensor) -> Tensor:
        return peaks / (2 ** (self.bits - 1) - 1)

    def _compress(self, ratio: Tensor, dither: Tensor | None) -> Tensor:
        return (ratio * 256).round_().add_(128 if dither is None else dither >> 8).div_(256).floor_()


class _RelativeNibbles(_InNibbles, RelativeMoment):
    pass


def scaled_formats(key: str, squared: bool, stochastic: bool = False) -> dict[str, MomentFormat]:
    """Every scaled format of one moment, by name."""
    formats = (
        HalfMoment(key, torch.float16, squared, stochastic),
        ByteMoment(key, torch.uint8 if squared else torch.int8, squared, stochastic),
        NibbleMoment(key, torch.uint8, squared, stochastic),
    )
    return {form.name: form for form in formats}


def _in_blocks(matrix: Tensor) -> Tensor:
    rows, length = matrix.shape
    padded = torch.nn.functional.pad(matrix, (0, -length % BLOCK_SIZE)) if length % BLOCK_SIZE else matrix
    return padded.reshape(rows, blocks_in(length), BLOCK_SIZE)


def _by_block(operation: Callable[[Tensor, Tensor], Tensor], matrix: Tensor, scales: Tensor) -> Tensor:
    """The operation on each element and its block's scale."""
    result = operation(_in_blocks(matrix), scales.unsqueeze(2)).flatten(1)
    return result[:, : matrix.shape[1]] if matrix.shape[1] % BLOCK_SIZE else result
