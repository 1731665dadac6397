"""The Newton-Schulz iteration, which takes every singular value of a matrix close to 1 with products alone.

Each step is X <- F X, where F = a + b R + c R R and R = X X'. If X is much wider than tall, a few steps are cheaper
on the small Gram matrix alone: R <- F R F. The product Q of their Fs is applied to X at the end of such a leg.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

# From this ratio of a matrix's sides, steps on the Gram matrix save time and need no more memory than a square's.
_GRAM_RATIO = 2
# From this side, computing only three quarters of a symmetric product pays for the further calls.
_SMALLEST_MIRRORED = 512

Coefficients = tuple[float, ...]  # a, b and c

POLAR_EXPRESS = "polar_express"
# Of Amsel et al. (2025): each step has the best polynomial for the singular values that the one before leaves.
POLAR_EXPRESS_STEPS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
# They diverge for a singular value just above 1, so the norm is taken to be this much larger.
_POLAR_EXPRESS_MARGIN = 1.02


def orthogonalise(matrices: Tensor, coefficients: Coefficients | str, steps: int, eps: float, gain: float) -> None:
    """In place, for a batch, and then times `gain`. A tall X is multiplied from the right, to keep R small."""
    count, rows, columns = matrices.shape
    tall, side, oblong = rows > columns, min(rows, columns), _is_oblong(rows, columns)
    # Row by row, because one long fp32 sum loses digits.
    norms = vector_norm(vector_norm(matrices, dim=2, keepdim=True), dim=1, keepdim=True)
    smallest = max(eps, torch.finfo(norms.dtype).tiny)
    schedule: Sequence[Coefficients]
    if isinstance(coefficients, str):
        schedule = POLAR_EXPRESS_STEPS
        norms.mul_(_POLAR_EXPRESS_MARGIN).add_(smallest)
    else:
        schedule = [coefficients] * steps
        norms.clamp_(min=smallest)
    legs = _legs(schedule, matrices.dtype) if oblong else [[step] for step in schedule]
    # The legs go back and forth between two buffers, and must end in `matrices`.
    spare = matrices.new_empty(matrices.shape)
    x, following = (spare, matrices) if len(legs) % 2 else (matrices, spare)
    torch.div(matrices, norms, out=x)
    squares = [x.new_empty((count, side, side)) for _ in range(4 if oblong else 2)]
    for number, leg in enumerate(legs, 1):
        _symmetric_product(*((x.mT, x) if tall else (x, x.mT)), out=squares[0])
        factor = _product_of_factors(squares, leg, gain if number == len(legs) else 1.0)
        torch.bmm(*((x, factor) if tall else (factor, x)), out=following)
        x, following = following, x
    if not steps:
        matrices.mul_(gain)


def scratch_elements(count: int, rows: int, columns: int) -> int:
    """What `orthogonalise` allocates for a batch of this shape."""
    return count * (rows * columns + (4 if _is_oblong(rows, columns) else 2) * min(rows, columns) ** 2)


def _is_oblong(rows: int, columns: int) -> bool:
    return max(rows, columns) >= _GRAM_RATIO * min(rows, columns)


def _legs(schedule: Sequence[Coefficients], dtype: torch.dtype) -> list[Sequence[Coefficients]]:
    """The steps that follow each product X X'. Each makes R's rounding errors a^2 times larger.

    In bf16, a third step can make them diverge, and so can a second after the steep first one of Polar Express.
    """
    is_narrow = dtype.itemsize < 4
    first = 1 if is_narrow and schedule is POLAR_EXPRESS_STEPS else 2
    later = 2 if is_narrow else 3
    bounds = [0, *range(first, len(schedule), later), len(schedule)]
    return [schedule[start:stop] for start, stop in itertools.pairwise(bounds) if start < stop]


def _product_of_factors(squares: list[Tensor], leg: Sequence[Coefficients], scale: float) -> Tensor:
    """Q times `scale`, after the leg's steps from the R in the first of the `squares`. All of them are overwritten."""
    steps = len(leg)
    r, z = squares[:2]
    if steps == 1:
        a, b, c = leg[0]
        _symmetric_product(r, r, out=z, added=r, alpha=c * scale, beta=b * scale)
        z.diagonal(dim1=1, dim2=2).add_(a * scale)  # adding a X to the product would take a pass over X
        return z
    q, spare = squares[2:]
    for step, (a, b, c) in enumerate(leg, 1):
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
