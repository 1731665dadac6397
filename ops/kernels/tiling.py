"""How the kernels divide a tensor that has a factored moment. `Factors` in csrc/tables.h describes the result."""

from __future__ import annotations

from dataclasses import dataclass

from halfstep.ops import abi
from halfstep.ops.formats.factored import Matrices
from halfstep.ops.formats.gradients import CODED_GRADIENT

_TILE_ROWS = 256
_SMALL_MATRIX = 256  # elements. A convolution under Adafactor is a stack of thousands
_SMALL_TILE = 8192
_ITEM_LINES = 256
_SMALL_ITEM_LINES = 4096  # such lines are less work than finding them is
_ALIGNMENT = 4  # floats, for the GPU's loads
_SPARE = 16  # floats, which the CPU's last vector may read


@dataclass(frozen=True)
class Tiling:
    factors: abi.Factors
    line_length: int  # of the gradient's codes, or 0 if it has none
    floored: bool  # whether each matrix keeps two numbers for its floor

    @classmethod
    def of(
        cls, matrices: Matrices, tile_columns: int, keeps_old_roots: bool, line_length: int, floored: bool
    ) -> Tiling:
        stack, rows, columns = matrices
        small = 0 < rows * columns <= min(_SMALL_MATRIX, tile_columns) and stack > 1
        tile = (_SMALL_TILE // (rows * columns) if small else 1, _TILE_ROWS, tile_columns)
        bands, strips = max(-(-rows // _TILE_ROWS), 1), max(-(-columns // tile_columns), 1)
        planes = (_aligned(stack * lines) for lines in (columns, rows))
        item_lines = _SMALL_ITEM_LINES if small else _ITEM_LINES
        factors = abi.Factors(*matrices, *tile, bands, strips, *planes, keeps_old_roots, item_lines)
        return cls(factors, line_length, floored)

    @property
    def tiles(self) -> int:
        f = self.factors
        return int(-(-f.stack // f.tile_matrices) * f.bands * f.strips) if f.rows and f.columns else 0

    @property
    def line_items(self) -> int:
        f = self.factors
        return sum(-(-f.stack * lines // f.item_lines) for lines in (f.columns, f.rows))

    @property
    def scratch_floats(self) -> int:
        f = self.factors
        columns = (f.bands + f.keeps_old_roots) * f.column_plane
        rows = (f.strips + f.keeps_old_roots) * f.row_plane
        return int(columns + rows + _aligned(2 * f.stack) * self.floored + _SPARE)

    def extent(self, first: int, stop: int) -> tuple[int, int]:
        """The items of the gradient among which the tiles from `first` to `stop` lie: whole bands of them."""
        strips = self.factors.strips
        begin, end = self._band_start(first // strips), self._band_start(-(-stop // strips))
        if not self.line_length:
            return begin, end
        padding = CODED_GRADIENT.stored_length(self.line_length) - self.line_length
        return begin + begin // self.line_length * padding, end + end // self.line_length * padding

    def _band_start(self, number: int) -> int:
        f = self.factors
        group, band = divmod(number, f.bands)
        return int((min(group * f.tile_matrices, f.stack) * f.rows + band * f.tile_rows) * f.columns)


def _aligned(floats: int) -> int:
    return -(-floats // _ALIGNMENT) * _ALIGNMENT
