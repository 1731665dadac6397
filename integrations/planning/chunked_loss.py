"""Takes the memory that TRL's loss takes, on fake tensors. It computes nothing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_TILE_TOKENS = 4096
_TILE_WORDS = 32768
_WIDE_TILES = 7  # the fp32 temporaries of backward. Where Triton is installed there are none


def chunked_loss(hidden: Tensor, weight: Tensor) -> Tensor:
    """`hidden` is the input of the output layer, and `weight` its matrix."""
    return _ChunkedLoss.apply(hidden.flatten(0, -2).clone(), weight)  # TRL copies the tokens that have labels


class _ChunkedLoss(torch.autograd.Function):
    """Only one tile of the logits exists at a time, but both gradients are summed in fp32."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return _tile(hidden, weight).new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        inputs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=True)
        sums = [torch.zeros_like(tensor, dtype=torch.float32) if needed else None for tensor, needed in inputs]
        tile = _tile(*ctx.saved_tensors)
        tile.new_empty(_WIDE_TILES, *tile.shape, dtype=torch.float32)
        return tuple(None if total is None else total.to(tile.dtype) for total in sums)


def _tile(hidden: Tensor, weight: Tensor) -> Tensor:
    """Its rows are as long as the vocabulary, by which the trace knows logits."""
    elements = min(len(hidden), _TILE_TOKENS) * _TILE_WORDS
    return hidden.new_empty(-(-elements // len(weight)), len(weight))
