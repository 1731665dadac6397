"""Two 4-bit codes to a uint8, the earlier in the low half. Each row of a matrix starts a new byte."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.ops.tensors.layout import rows_of


def packed_length(length: int) -> int:
    return -(-length // 2)


def packed_shape(shape: Sequence[int]) -> tuple[int, int]:
    rows, length = rows_of(shape)
    return rows, packed_length(length)


def pack(codes: Tensor) -> Tensor:
    """Whole numbers from -8 to 15, in any dtype."""
    codes = torch.nn.functional.pad(codes.int() & 15, (0, codes.shape[1] % 2))
    return torch.add(codes[:, 0::2], codes[:, 1::2], alpha=16).to(torch.uint8)


def unpack(pairs: Tensor, signed: bool) -> Tensor:
    """In int32. A row of odd length gains one code."""
    pairs = pairs.int()
    codes = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)
    return (codes ^ 8) - 8 if signed else codes
