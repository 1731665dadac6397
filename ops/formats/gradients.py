"""How a gradient is held: as plain floats, or in the 8-bit buffer of csrc/formats/gradients.h."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.ops.abi import BLOCK_SIZE
from halfstep.ops.formats.moments import ByteMoment, MomentFormat, blocks_in
from halfstep.ops.tensors.layout import rows_of

_LOST = -128


class CodedGradient(ByteMoment):
    """The signed moment's codes, and one more for a value that is not finite. Each row is padded to whole blocks.

    A scale of zero empties its block.
    """

    def cpp_type(self) -> str:
        return "CodedGradient"

    def stored_length(self, length: int) -> int:
        return blocks_in(length) * BLOCK_SIZE

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        rows, length = rows_of(shape)
        return rows, self.stored_length(length)

    def encode(self, value: Tensor, dither: Tensor | None = None) -> tuple[Tensor, Tensor]:
        codes, scales = super().encode(value, dither)
        codes = torch.where(value.abs() < torch.inf, codes, _LOST)
        return torch.nn.functional.pad(codes, (0, -value.shape[1] % BLOCK_SIZE)), scales

    def decode(self, stored: Tensor, scales: Tensor) -> Tensor:
        value = super().decode(stored, scales)
        return torch.where((stored == _LOST) & (value != 0), torch.nan, value)


CODED_GRADIENT = CodedGradient("gradient", torch.int8, squared=False, stochastic=True)


def plain_gradient(dtype: torch.dtype) -> MomentFormat:
    return MomentFormat("gradient", dtype, squared=False)
