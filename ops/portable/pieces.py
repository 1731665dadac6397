"""Walks a tensor in pieces, so that no temporary is as large as a parameter."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from halfstep.ops.formats.moments import blocks_in
from halfstep.ops.kernels.abi import BLOCK_SIZE

# A CPU's temporaries should stay in its cache; a GPU wants few launches; XLA fuses whole tensors by itself.
_PIECE_SIZES = {"cpu": 1 << 16, "xla": 1 << 62}
_ACCELERATOR_PIECE_SIZE = 1 << 21


@dataclass(frozen=True)
class Piece:
    """Consecutive elements, in logical order, seen as a matrix."""

    first: int
    shape: tuple[int, int]
    first_block: int = 0

    @property
    def of_scales(self) -> Piece:
        return Piece(self.first_block, (self.shape[0], blocks_in(self.shape[1])))

    def read(self, tensor: Tensor) -> Tensor:
        if self._count == tensor.numel():
            return tensor.reshape(self.shape)
        if tensor.is_contiguous():
            return tensor.view(-1)[self.first : self.first + self._count].view(self.shape)
        return tensor[self._indices(tensor)].view(self.shape)

    def write(self, tensor: Tensor, values: Tensor, unless: Tensor | None = None) -> None:
        if unless is not None:
            values = torch.where(unless, self.read(tensor), values)
        if self._count == tensor.numel():
            tensor.copy_(values.reshape(tensor.shape))
        elif tensor.is_contiguous():
            self.read(tensor).copy_(values)
        else:
            tensor[self._indices(tensor)] = values.reshape(-1)

    @property
    def _count(self) -> int:
        return self.shape[0] * self.shape[1]

    def _indices(self, tensor: Tensor) -> tuple[Tensor, ...]:
        rest, indices = torch.arange(self.first, self.first + self._count, device=tensor.device), []
        for size in reversed(tensor.shape):
            indices.append(rest % size)
            rest = rest // size
        return tuple(reversed(indices))


def pieces_of(rows: int, length: int, device: torch.device) -> Iterator[Piece]:
    """Whole rows or, if they are long, whole blocks of one row."""
    size = _PIECE_SIZES.get(device.type, _ACCELERATOR_PIECE_SIZE)
    height = max(size // max(length, 1), 1)
    for row in range(0, rows, height):
        for column in range(0, length, size):
            shape = (min(height, rows - row), min(size, length - column))
            yield Piece(row * length + column, shape, row * blocks_in(length) + column // BLOCK_SIZE)
