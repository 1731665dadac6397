"""The Newton-Schulz iteration, which takes every singular value of a matrix close to 1 with products alone.

Each step is X <- F X, where F = a + b R + c R R and R = X X'. If X is much wider than tall, a few steps are cheaper
on the small Gram matrix alone: R <- F R F. The product Q of their Fs is applied to X at the end of such a leg.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.linalg import vector_norm

# From this ratio of a matrix's sides, steps on the Gram matrix save time and need no more memory than a square's.
_GRAM_RATIO = 2
# From this side, computing only three quarters of a symmetric product pays for the further calls.
_SMALLEST_MIRRORED = 512


def orthogonalise(matrices: Tensor, coefficients: tuple[float, ...], steps: int, eps: float, gain: float) -> None:
    """In place, for a batch, and then times `gain`. A tall X is multiplied from the right, to keep R small."""
    count, rows, columns = matrices.shape
    tall, side, oblong = rows > columns, min(rows, columns), _is_oblong(rows, columns)
    legs = _legs(steps, matrices.dtype) if oblong else [1] * steps
    # Row by row, because one long fp32 sum loses digits.
    norms = vector_norm(vector_norm(matrices, dim=2, keepdim=True), dim=1, keepdim=True)
    norms.clamp_(min=max(eps, torch.finfo(norms.dtype).tiny))
    # The legs go back and forth between two buffers, and must end in `matrices`.
    spare = matrices.new_empty(matrices.shape)
    x, following = (spare, matrices) if len(legs) % 2 else (matrices, spare)
    torch.div(matrices, norms, out=x)
    squares = [x.new_empty((count, side, side)) for _ in range(4 if oblong else 2)]
    for number, length in enumerate(legs, 1):
        _symmetric_product(*((x.mT, x) if tall else (x, x.mT)), out=squares[0])
        factor = _product_of_factors(squares, coefficients, length, gain if number == len(legs) else 1.0)
        torch.bmm(*((x, factor) if tall else (factor, x)), out=following)
        x, following = following, x
    if not steps:
        matrices.mul_(gain)


def scratch_elements(count: int, rows: int, columns: int) -> int:
    """What `orthogonalise` allocates for a batch of this shape."""
    return count * (rows * columns + (4 if _is_oblong(rows, columns) else 2) * min(rows, columns) ** 2)


def _is_oblong(rows: int, columns: int) -> bool:
    return max(rows, columns) >= _GRAM_RATIO * min(rows, columns)


def _legs(steps: int, dtype: torch.dtype) -> list[int]:
    """How many steps follow each product X X'. Each step makes R's rounding errors twelve times larger.

    In bf16, a third step can make them diverge.
    """
    first, later = min(steps, 2), 2 if dtype.itemsize < 4 else 3
    return [first, *(min(later, steps - done) for done in range(first, steps, later))] if steps else []


def _product_of_factors(squares: list[Tensor], coefficients: tuple[float, ...], steps: int, scale: float) -> Tensor:
    """Q times `scale`, after `steps` from the R in the first of the `squares`. All of them are overwritten."""
    a, b, c = coefficients
    r, z = squares[:2]
    if steps == 1:
        _symmetric_product(r, r, out=z, added=r, alpha=c * scale, beta=b * scale)
        z.diagonal(dim1=1, dim2=2).add_(a * scale)  # adding a X to the product would take a pass over X
        return z
    q, spare = squares[2:]
    for step in range(1, steps + 1):
        _symmetric_product(r, r, out=z, added=r, alpha=c, beta=b)  # F without its a, for accuracy in 16 bits
        if step == 1:
            q.copy_(z).diagonal(dim1=1, dim2=2).add_(a)
        else:
            times = scale if step == steps else 1.0
            _symmetric_product(q, z, out=spare, added=q, alpha=times, beta=a * times)
            q, spare = spare, q
        if step < steps:
            _symmetric_product(r, z, out=spare, added=r, beta=a)
            _symmetric_product(z, spare, out=r, added=spare, beta=a)
    return q


def _symmetric_product(
    left: Tensor, right: Tensor, out: Tensor, added: Tensor | None = None, alpha: float = 1.0, beta: float = 1.0
) -> None:
    """As `bmm`, or with `added` as `baddbmm`. The lower left quarter of a large result is mirrored, not computed."""

    def compute(rows: slice, columns: slice) -> None:
        factors, part = (left[:, rows], right[:, :, columns]), out[:, rows, columns]
        if added is None:
            torch.bmm(*factors, out=part)
        else:
            torch.baddbmm(added[:, rows, columns], *factors, alpha=alpha, beta=beta, out=part)

    side = out.shape[1]
    if side < _SMALLEST_MIRRORED:
        compute(slice(None), slice(None))
        return
    first, second = slice(side // 2), slice(side // 2, None)
    compute(first, slice(None))
    compute(second, second)
    out[:, second, first] = out[:, first, second].mT
