"""The formats of one parameter's weight and moments, and the state tensors that they need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from halfstep.ops.formats.moments import MomentFormat, blocks_in
from halfstep.ops.formats.weights import WeightFormat
from halfstep.ops.kernels.abi import BLOCK_SIZE
from halfstep.ops.tensors.layout import rows_of


@dataclass(frozen=True)
class Storage:
    weight: WeightFormat
    moments: tuple[MomentFormat, ...]

    @property
    def scaled(self) -> bool:
        return any(moment.scaled for moment in self.moments)

    @property
    def stochastic(self) -> bool:
        return self.weight.stochastic or any(moment.stochastic for moment in self.moments)

    def tensors(self, shape: Sequence[int]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each state tensor but the step count, for a parameter or shard of this shape."""
        tensors = {}
        for moment in self.moments:
            tensors[moment.key] = (tuple(shape), moment.dtype)
            if moment.scaled:
                tensors[moment.scale_key] = (scale_shape(shape), torch.float32)
        if self.weight.key:
            tensors[self.weight.key] = (tuple(shape), self.weight.extra_dtype)
        return tensors

    def grid(self, shape: Sequence[int]) -> tuple[int, int]:
        """The rows that blocks must not cross, and their length. Where none could, the tensor is one row."""
        rows, length = rows_of(shape)
        return (rows, length) if self.scaled and length % BLOCK_SIZE else (1, rows * length)


def scale_shape(shape: Sequence[int]) -> tuple[int, int]:
    rows, length = rows_of(shape)
    return rows, blocks_in(length)
