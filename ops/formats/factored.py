"""A squared moment that keeps one number for each row and each column of a matrix: v = r c' / mean(c).

A rule may put a floor of min(r, c) / 2 under v. A step then stores a relative moment as its ratio to the root with that
floor, since without it the ratio has outliers. It marks this by giving each block a negative scale. A block with a
positive scale is relative to the root without the floor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.ops.abi import BLOCK_SIZE
from halfstep.ops.formats.moments import MomentFormat, TensorKinds


class Matrices(NamedTuple):
    """How a tensor's elements, in logical order, divide into matrices."""

    stack: int
    rows: int
    columns: int


@dataclass(frozen=True, kw_only=True)
class FactoredMoment(MomentFormat):
    """There is no tensor under `key`.

    A `stacked` tensor has a matrix in its last two dimensions for each index of the others. Any other is one matrix,
    with a row for each index of dimension 0. Its shards all hold the same, whole vector of columns.
    """

    stacked: bool
    name = "factored"

    @property
    def row_key(self) -> str:
        return f"{self.key}_row"

    @property
    def column_key(self) -> str:
        return f"{self.key}_col"

    def cpp_type(self) -> str:
        return "FactoredMoment"

    def matrices(self, shape: Sequence[int]) -> Matrices:
        if self.stacked:
            return Matrices(math.prod(shape[:-2]), shape[-2], shape[-1])
        return Matrices(1, shape[0], math.prod(shape[1:]))

    def tensors(self, shape: Sequence[int]) -> TensorKinds:
        if self.stacked:
            rows, columns = tuple(shape[:-1]), (*shape[:-2], *shape[-1:])
        else:
            rows, columns = tuple(shape[:1]), (math.prod(shape[1:]),)
        return {self.row_key: (rows, self.dtype), self.column_key: (columns, self.dtype)}


def relative_columns(columns: Tensor) -> Tensor:
    """c / mean(c) for each matrix, or zero before its first gradient."""
    mean = columns.mean(-1, keepdim=True)
    return torch.where(mean > 0, columns / mean, 0)


def floor_roots(rows: Tensor, columns: Tensor) -> Tensor:
    """The root of the floor, from means that broadcast."""
    return torch.minimum((rows / 2).sqrt(), (columns / 2).sqrt())


def stored_divisor(roots: Tensor, floors: Tensor, scales: Tensor) -> Tensor:
    """What blocks with these scales are relative to. All three are matrices."""
    marked = (scales < 0).unsqueeze(2).expand(-1, -1, BLOCK_SIZE).flatten(1)[:, : roots.shape[1]]
    return torch.where(marked, torch.maximum(roots, floors), roots)
