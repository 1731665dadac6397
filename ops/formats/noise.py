"""The random bits of csrc/formats/noise.h, in int32 arithmetic that wraps as the kernels' does."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_STRIDE = 0x9E3779B9


def noise_key(seed: int, step: Tensor) -> Tensor:
    x = step.to(torch.int32).reshape(1) * _wrapped(_STRIDE) + _wrapped(seed)
    x = _fold(x, 16) * 0x21F0AAAD
    return _fold(_fold(x, 15) * 0x735A2D97, 15)


class Noise:
    """Two independent sets of 16 random bits for each of some consecutive elements."""

    def __init__(self, key: Tensor, first_element: int, shape: Sequence[int]) -> None:
        elements = torch.arange(math.prod(shape), dtype=torch.int32, device=key.device).reshape(shape)
        counter = elements.mul_(_wrapped(_STRIDE)).add_(key + _wrapped(first_element * _STRIDE))
        self._mixed = _fold(counter, 15).mul_(0x735A2D97)
        self._bits: dict[bool, Tensor] = {}

    def bits(self, squared: bool = False) -> Tensor:
        if squared not in self._bits:
            self._bits[squared] = (_shifted(self._mixed, 16) if squared else self._mixed) & 0xFFFF
        return self._bits[squared]


def _fold(x: Tensor, shift: int) -> Tensor:
    return x ^ (_shifted(x, shift) & (1 << 32 - shift) - 1)


def _shifted(x: Tensor, shift: int) -> Tensor:
    # XLA shifts by dividing, which rounds a negative number the other way unless nothing remains.
    return (x & -(1 << shift) if x.device.type == "xla" else x) >> shift


def _wrapped(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31
