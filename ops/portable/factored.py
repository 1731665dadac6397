"""csrc/factored.h in torch ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from halfstep.ops.formats.factored import FactoredMoment, Matrices, floor_roots, relative_columns
from halfstep.ops.portable.pieces import Piece
from halfstep.ops.step.result import scalar_dtype


class FactorStep:
    """One tensor's factored moment during one step: `include` each piece, `advance`, and then ask for roots."""

    def __init__(self, form: FactoredMoment, buffers: Mapping[str, Tensor], part: Matrices, whole: Matrices) -> None:
        self._part, self._counts = part, (max(whole.columns, 1), max(whole.rows, 1))
        shapes = (part.stack, part.rows), (part.stack, part.columns)
        self._means = [buffers[key] for key in form.keys]
        device = self._means[0].device
        self._row_sums, self.column_norms = (
            torch.zeros(shape, dtype=scalar_dtype(device), device=device) for shape in shapes
        )
        # The old and the new, each for rows and for columns.
        self._lines: dict[bool, tuple[Tensor, Tensor]] = {}
        self._roots: dict[bool, tuple[Tensor, Tensor]] = {}

    def include(self, piece: Piece, grad: Tensor) -> None:
        """An element that is not finite is left out of its row and column, and is lost alone."""
        squares = grad.nan_to_num(0, 0, 0).to(self._row_sums.dtype).square_().flatten()
        for span, shape, (matrices, rows, columns) in _boxes(piece, self._part):
            box = squares[span].view(shape)
            self._row_sums[matrices, rows] += box.sum(2)
            self.column_norms[matrices, columns] += box.sum(1)

    def fold(self) -> Tensor:
        """Returns the columns' norms, which other shards may yet add to."""
        return self.column_norms.sqrt_().view(-1)

    def advance(self, rate: float | Tensor, floor: float, skipped: Tensor | None) -> None:
        self._note_lines(old=True)
        for mean, sums, count in zip(
            self._means, (self._row_sums, self.column_norms.square()), self._counts, strict=True
        ):
            news = sums.view(mean.shape) / count + floor
            advanced = (mean + rate * (news - mean)).clamp(max=torch.finfo(mean.dtype).max)
            mean.copy_(advanced if skipped is None else torch.where(skipped, mean, advanced))
        self._note_lines(old=False)

    def roots(self, piece: Piece, old: bool) -> Tensor:
        return self._for_each_element(torch.mul, *self._roots[old], piece)

    def floors(self, piece: Piece, old: bool) -> Tensor:
        return self._for_each_element(floor_roots, *self._lines[old], piece)

    def _for_each_element(
        self, join: Callable[[Tensor, Tensor], Tensor], of_rows: Tensor, of_columns: Tensor, piece: Piece
    ) -> Tensor:
        parts = [
            join(of_rows[matrices, rows, None], of_columns[matrices, None, columns]).flatten()
            for _, _, (matrices, rows, columns) in _boxes(piece, self._part)
        ]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(piece.shape)

    def _note_lines(self, old: bool) -> None:
        rows = self._means[0].clone().view(self._row_sums.shape)
        columns = self._means[1].clone().view(self.column_norms.shape)
        self._lines[old] = rows, columns
        self._roots[old] = rows.sqrt(), relative_columns(columns).sqrt()


def _boxes(piece: Piece, matrices: Matrices) -> Iterator[tuple[slice, tuple[int, int, int], tuple[slice, ...]]]:
    """Cuts a piece into parts of a row, whole rows of a matrix, and whole matrices.

    Each comes as its span in the piece, its shape, and its place in the stack.
    """
    done, count = 0, piece.shape[0] * piece.shape[1]
    while left := count - done:
        line, column = divmod(piece.first + done, matrices.columns)
        matrix, row = divmod(line, matrices.rows)
        if column or left < matrices.columns:
            shape = (1, 1, min(matrices.columns - column, left))
        elif row or left < matrices.rows * matrices.columns:
            shape = (1, min(matrices.rows - row, left // matrices.columns), matrices.columns)
        else:
            shape = (left // (matrices.rows * matrices.columns), matrices.rows, matrices.columns)
        size = shape[0] * shape[1] * shape[2]
        place = tuple(slice(start, start + length) for start, length in zip((matrix, row, column), shape, strict=True))
        yield slice(done, done + size), shape, place
        done += size
