"""Walks a tensor in pieces, so that no temporary is as large as a parameter."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_UNLIMITED = 1 << 62
# A CPU's temporaries should stay in its cache; a GPU wants few launches; XLA fuses whole tensors by itself.
_PIECE_SIZES = {"cpu": 1 << 18, "xla": _UNLIMITED}
_ACCELERATOR_PIECE_SIZE = 1 << 21
_FEW_ITEMS = 1 << 12


@dataclass(frozen=True)
class Piece:
    """Consecutive elements, in logical order, seen as a matrix on `device`. A tensor itself may be offloaded."""

    row: int
    column: int
    shape: tuple[int, int]
    row_length: int
    device: torch.device

    @property
    def first(self) -> int:
        return self.row * self.row_length + self.column

    def stored_as(self, items_for: Callable[[int], int]) -> Piece:
        """The same piece of a tensor that has `items_for(n)` items for the first n elements of each row."""
        height, width = self.shape
        return Piece(
            self.row, items_for(self.column), (height, items_for(width)), items_for(self.row_length), self.device
        )

    def read(self, tensor: Tensor) -> Tensor:
        values = self._view(tensor)
        return values if values.device == self.device else values.to(self.device)

    def _view(self, tensor: Tensor) -> Tensor:
        if self._count == tensor.numel():
            return tensor.reshape(self.shape)
        if tensor.is_contiguous():
            return tensor.as_strided(self.shape, (self.shape[1], 1), tensor.storage_offset() + self.first)
        return tensor[self._indices(tensor)].view(self.shape)

    def write(self, tensor: Tensor, values: Tensor, unless: Tensor | None = None) -> None:
        if unless is not None:
            alike = tensor.device == values.device and tensor.dtype == values.dtype
            if alike and tensor.is_contiguous() and tensor.device.type != "xla":
                return _overwrite(self._view(tensor), values, unless)
            values = torch.where(unless, self.read(tensor), values)
        if self._count == tensor.numel():
            tensor.copy_(values.reshape(tensor.shape))
        elif tensor.is_contiguous():
            self._view(tensor).copy_(values)
        else:
            tensor[self._indices(tensor)] = values.reshape(-1).to(tensor.device)

    @property
    def _count(self) -> int:
        return self.shape[0] * self.shape[1]

    def _indices(self, tensor: Tensor) -> tuple[Tensor, ...]:
        rest, indices = torch.arange(self.first, self.first + self._count, device=tensor.device), []
        for size in reversed(tensor.shape):
            indices.append(rest % size)
            rest = rest // size
        return tuple(reversed(indices))


def _overwrite(old: Tensor, values: Tensor, unless: Tensor) -> None:
    # `where` takes one item at a time on a CPU, however narrow. So a large piece goes in words of 8 bytes.
    if old.numel() >= _FEW_ITEMS and _is_whole_words(old) and _is_whole_words(values):
        old, values = old.view(torch.int64), values.view(torch.int64)
    torch.where(unless, old, values, out=old)


def _is_whole_words(matrix: Tensor) -> bool:
    counts = matrix.storage_offset(), matrix.shape[1], matrix.stride(0)
    return matrix.stride(1) == 1 and all(count * matrix.itemsize % 8 == 0 for count in counts)


def pieces_of(rows: int, length: int, device: torch.device, whole: bool = False) -> Iterator[Piece]:
    """Whole rows or, if they are long, whole blocks of one row. With `whole`, there is only one piece."""
    size = _UNLIMITED if whole else _PIECE_SIZES.get(device.type, _ACCELERATOR_PIECE_SIZE)
    height = max(size // max(length, 1), 1)
    for row in range(0, rows, height):
        for column in range(0, length, size):
            shape = (min(height, rows - row), min(size, length - column))
            yield Piece(row, column, shape, length, device)
