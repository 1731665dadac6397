"""The Newton-Schulz iteration, which takes every singular value of a matrix close to 1 with products alone."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.linalg import vector_norm


def orthogonalise(matrices: Tensor, coefficients: tuple[float, ...], steps: int, eps: float, gain: float) -> None:
    """In place, for a batch, and then times `gain`. It needs at most three times the batch's memory besides.

    Each step is X <- (a + b A + c A A) X with A = X X'. A tall X is multiplied from the right, to keep A small.
    """
    count, rows, columns = matrices.shape
    a, b, c = coefficients
    tall, side = rows > columns, min(rows, columns)
    # Row by row, because one long fp32 sum loses digits.
    norms = vector_norm(vector_norm(matrices, dim=2, keepdim=True), dim=1, keepdim=True)
    norms.clamp_(min=max(eps, torch.finfo(norms.dtype).tiny))
    # The steps go back and forth between two buffers, and must end in `matrices`.
    spare = matrices.new_empty(matrices.shape)
    x, following = (spare, matrices) if steps % 2 else (matrices, spare)
    torch.div(matrices, norms, out=x)
    gram, factor = matrices.new_empty((count, side, side)), matrices.new_empty((count, side, side))
    for step in range(1, steps + 1):
        scale = gain if step == steps else 1.0
        torch.bmm(*((x.mT, x) if tall else (x, x.mT)), out=gram)
        torch.baddbmm(gram, gram, gram, beta=b * scale, alpha=c * scale, out=factor)
        factor.diagonal(dim1=1, dim2=2).add_(a * scale)  # adding a X to the product would take a pass over X
        torch.bmm(*((x, factor) if tall else (factor, x)), out=following)
        x, following = following, x
    if not steps:
        matrices.mul_(gain)
