"""The tensors that the benchmarks step."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable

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


def resnet50_shapes() -> Shapes:
    """161 tensors, 25.6M parameters."""
    kernels, channels = [(64, 3, 7, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        kernels.append((4 * width, channels, 1, 1))  # the stage's shortcut
        for _ in range(blocks):
            kernels += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            channels = 4 * width
    return [*(shape for kernel in kernels for shape in (kernel, kernel[:1], kernel[:1])), (1000, channels), (1000,)]


def parameters(shapes: Shapes, dtype: torch.dtype, device: torch.device, channels_last: bool = False) -> list[Tensor]:
    """With gradients large enough to be clipped."""
    # Tiling is far quicker than drawing every value, and a period of a million defeats any branch predictor.
    pool = torch.randn(2, 1_000_003, device=device).mul(0.02).to(dtype)
    params = []
    for shape in shapes:
        weight, grad = (torch.empty(shape, dtype=dtype, device=device) for _ in range(2))
        for tensor, values in zip((weight, grad), pool, strict=True):
            for piece in tensor.view(-1).split(len(values)):
                piece.copy_(values[: len(piece)])
        if channels_last and len(shape) == 4:
            weight, grad = (tensor.to(memory_format=torch.channels_last) for tensor in (weight, grad))
        params.append(torch.nn.Parameter(weight))
        params[-1].grad = grad
    return params


def with_idle_tenth(step: Callable[[], object], params: list[Tensor]) -> Callable[[], object]:
    """At each step a different tenth of the parameters has no gradient, as in a mixture of experts."""
    pairs, draw = [(param, param.grad) for param in params], random.Random(0)
    tenths = itertools.cycle([draw.sample(pairs, len(pairs) // 10) for _ in range(500)])

    def partial_step() -> None:
        idle = next(tenths)
        for param, _ in idle:
            param.grad = None
        step()
        for param, grad in idle:
            param.grad = grad

    return partial_step
