"""The Newton-Schulz iteration, which takes every singular value of a matrix close to 1 with products alone.

Each step is X <- F X, where F = a + b R + c R R and R = X X'. If X is much wider than tall, several steps are cheaper
on the small Gram matrix alone: R <- F R F, with the product Q of all the Fs applied to X once at the end.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.linalg import vector_norm

# From this ratio of a matrix's sides, steps on the Gram matrix save time and need no more memory than a square's.
_GRAM_RATIO = 2
# Rounding errors in R grow tenfold with each step, so it is computed afresh from X after this many.
_FIRST_LEG, _LATER_LEGS = 2, 3


def orthogonalise(matrices: Tensor, coefficients: tuple[float, ...], steps: int, eps: float, gain: float) -> None:
    """In place, for a batch, and then times `gain`. A tall X is multiplied from the right, to keep R small."""
    count, rows, columns = matrices.shape
    tall, side = rows > columns, min(rows, columns)
    gram_dtype = _gram_dtype(matrices.dtype, matrices.device) if max(rows, columns) >= _GRAM_RATIO * side else None
    legs, dtype = _legs(steps) if gram_dtype else [1] * steps, gram_dtype or matrices.dtype
    # Row by row, because one long fp32 sum loses digits.
    norms = vector_norm(vector_norm(matrices, dim=2, keepdim=True), dim=1, keepdim=True)
    norms.clamp_(min=max(eps, torch.finfo(norms.dtype).tiny))
    # The legs go back and forth between two buffers. In the matrices' own dtype they end in `matrices`.
    spare = matrices.new_empty(matrices.shape, dtype=dtype)
    if dtype != matrices.dtype:
        x, following = spare, matrices.view(dtype)
    else:
        x, following = (spare, matrices) if len(legs) % 2 else (matrices, spare)
    torch.div(matrices, norms, out=x)
    squares = [x.new_empty((count, side, side)) for _ in range(4 if gram_dtype else 2)]
    for number, length in enumerate(legs, 1):
        torch.bmm(*((x.mT, x) if tall else (x, x.mT)), out=squares[0])
        factor = _product_of_factors(squares, coefficients, length, gain if number == len(legs) else 1.0)
        torch.bmm(*((x, factor) if tall else (factor, x)), out=following)
        x, following = following, x
    if dtype != matrices.dtype:
        matrices.copy_(x if x is spare else spare.copy_(x))
    if not steps:
        matrices.mul_(gain)


def scratch_elements(count: int, rows: int, columns: int) -> int:
    """The most that `orthogonalise` allocates for a batch of this shape."""
    side = min(rows, columns)
    return count * (rows * columns + (4 if max(rows, columns) >= _GRAM_RATIO * side else 2) * side * side)


def _product_of_factors(squares: list[Tensor], coefficients: tuple[float, ...], steps: int, scale: float) -> Tensor:
    """Q times `scale`, after `steps` from the R in the first of the `squares`. All of them are overwritten."""
    a, b, c = coefficients
    r, z = squares[:2]
    if steps == 1:
        torch.baddbmm(r, r, r, beta=b * scale, alpha=c * scale, out=z)
        z.diagonal(dim1=1, dim2=2).add_(a * scale)  # adding a X to the product would take a pass over X
        return z
    q, spare = squares[2:]
    for step in range(1, steps + 1):
        torch.baddbmm(r, r, r, beta=b, alpha=c, out=z)  # F without its a, which would swamp it in 16 bits
        if step == 1:
            q.copy_(z).diagonal(dim1=1, dim2=2).add_(a)
        else:
            times = scale if step == steps else 1.0
            q, spare = torch.baddbmm(q, q, z, beta=a * times, alpha=times, out=spare), q
        if step < steps:
            torch.baddbmm(r, r, z, beta=a, out=spare)
            torch.baddbmm(spare, z, spare, beta=a, out=r)
    return q


def _legs(steps: int) -> list[int]:
    """How many steps follow each product X X'."""
    later = [min(_LATER_LEGS, steps - done) for done in range(_FIRST_LEG, steps, _LATER_LEGS)]
    return [min(_FIRST_LEG, steps), *later] if steps else []


def _gram_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype | None:
    """bf16 has too few digits for steps on R. fp16 has enough, but only a GPU multiplies it as fast."""
    if dtype != torch.bfloat16:
        return dtype
    return torch.float16 if device.type == "cuda" else None
