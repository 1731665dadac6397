"""The formats of one parameter's gradient, weight, moments and average, and the state tensors that they need."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from halfstep.ops.formats.average import AverageFormat
from halfstep.ops.formats.moments import MomentFormat, blocks_in
from halfstep.ops.formats.weights import WeightFormat
from halfstep.ops.kernels.abi import BLOCK_SIZE
from halfstep.ops.tensors.layout import rows_of


@dataclass(frozen=True)
class Storage:
    """With a rule, all that an update kernel is compiled for."""

    gradient: MomentFormat
    weight: WeightFormat
    moments: tuple[MomentFormat, ...]
    average: AverageFormat | None = None

    @property
    def scaled(self) -> bool:
        return any(moment.scaled for moment in self.moments)

    @property
    def coarse(self) -> bool:
        return any(moment.bits <= 8 for moment in self.moments)

    @property
    def stochastic(self) -> bool:
        return self.weight.stochastic or self.average is not None or any(form.stochastic for form in self.moments)

    @property
    def depends_on_order(self) -> bool:
        """Whether an element's result depends on its position, which picks its block and its random bits."""
        return self.scaled or self.stochastic or self.gradient.scaled

    def tensors(self, shape: Sequence[int]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each state tensor but the step count, for a parameter or shard of this shape."""
        tensors = {}
        for moment in self.moments:
            tensors[moment.key] = (moment.stored_shape(shape), moment.dtype)
            if moment.scaled:
                tensors[moment.scale_key] = (scale_shape(shape), torch.float32)
        if self.weight.key:
            tensors[self.weight.key] = (tuple(shape), self.weight.extra_dtype)
        if self.average:
            tensors[self.average.key] = (tuple(shape), self.average.dtype)
        return tensors


def grid_of(shape: Sequence[int], by_rows: bool) -> tuple[int, int]:
    """The lines that blocks must not cross, and their length. Where none could, the tensor is one line."""
    rows, length = rows_of(shape)
    return (rows, length) if by_rows and length % BLOCK_SIZE else (1, math.prod(shape))


def scale_shape(shape: Sequence[int]) -> tuple[int, int]:
    rows, length = rows_of(shape)
    return rows, blocks_in(length)
