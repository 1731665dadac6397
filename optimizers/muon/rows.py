"""NorMuon (Li et al., 2025): evens out the rows of an orthogonalised matrix by a running mean of their squares."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

ROW_KEY = "row_avg_sq"
_EPS = 1e-10


@dataclass(frozen=True)
class RowsShape:
    """Gives the shape of a parameter's running means: that of its matrices, each with a single column."""

    flatten: bool
    side_by_side: int  # how many matrices a split between columns makes

    def __call__(self, shape: Sequence[int]) -> Sequence[int]:
        is_stack = len(shape) == 3 and not self.flatten
        return (*shape[: 2 if is_stack else 1], self.side_by_side)


def normalise_rows(matrices: Tensor, means: Tensor, beta: float, gain: float) -> None:
    """Advances the `means` and divides each row by the root of its own, but keeps each matrix's norm, times `gain`."""
    row_norms = vector_norm(matrices, dim=2, keepdim=True).to(means.dtype)
    means.lerp_(row_norms.square() / matrices.shape[2], 1 - beta)
    factors = 1 / (means.sqrt() + _EPS)
    before = vector_norm(row_norms, dim=1, keepdim=True)
    after = vector_norm(row_norms * factors, dim=1, keepdim=True)
    factors *= gain * before / after.clamp(min=torch.finfo(after.dtype).tiny)
    matrices.mul_(factors.to(matrices.dtype))
