"""The tensors that the benchmarks step."""

from __future__ import annotations

import torch
from torch import Tensor

Shapes = list[tuple[int, ...]]

MANY_SMALL: Shapes = [(256,)] * 2000


def gpt2_shapes(layers: int = 12, width: int = 768) -> Shapes:
    """By default GPT-2 small: 148 tensors, 124M parameters."""
    norm: Shapes = [(width,), (width,)]
    attention: Shapes = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    feed_forward: Shapes = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(50257, width), (1024, width), *layers * [*norm, *attention, *norm, *feed_forward], *norm]


def parameters(shapes: Shapes, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """With gradients large enough to be clipped."""
    # Tiling is far quicker than drawing every value, and a period of a million defeats any branch predictor.
    pool = torch.randn(2, 1_000_003, device=device).mul(0.02).to(dtype)
    params = []
    for shape in shapes:
        weight, grad = (torch.empty(shape, dtype=dtype, device=device) for _ in range(2))
        for tensor, values in zip((weight, grad), pool, strict=True):
            for piece in tensor.view(-1).split(len(values)):
                piece.copy_(values[: len(piece)])
        params.append(torch.nn.Parameter(weight))
        params[-1].grad = grad
    return params
