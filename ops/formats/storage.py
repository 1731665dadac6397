"""The formats of one parameter's gradient, weight, moments and average, and the state tensors that they need."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from halfstep.ops.abi import BLOCK_SIZE
from halfstep.ops.formats.average import AverageFormat
from halfstep.ops.formats.factored import FactoredMoment
from halfstep.ops.formats.moments import MomentFormat, RelativeMoment, TensorKinds
from halfstep.ops.formats.weights import NibbleWeight, WeightFormat
from halfstep.ops.rule import RowState
from halfstep.ops.tensors.layout import rows_of


@dataclass(frozen=True)
class Storage:
    """With a rule, all that an update kernel is compiled for."""

    gradient: MomentFormat
    weight: WeightFormat
    moments: tuple[MomentFormat, ...]
    average: AverageFormat | None = None
    row_state: tuple[RowState, ...] = ()  # which no kernel touches

    @property
    def scaled(self) -> bool:
        return any(moment.scaled for moment in self.moments)

    @property
    def by_rows(self) -> bool:
        """Whether each row of the state starts a new block, or a new byte."""
        return self.scaled or isinstance(self.weight, NibbleWeight)

    @property
    def factored(self) -> FactoredMoment | None:
        return next((moment for moment in self.moments if isinstance(moment, FactoredMoment)), None)

    @property
    def relative(self) -> list[RelativeMoment]:
        return [moment for moment in self.moments if isinstance(moment, RelativeMoment)]

    @property
    def contiguous(self) -> bool:
        """Whether the state must be, because not all of it has the parameter's shape."""
        return self.by_rows or self.factored is not None or bool(self.row_state)

    @property
    def row_keys(self) -> tuple[str, ...]:
        return tuple(rows.name for rows in self.row_state)

    @property
    def resident_keys(self) -> tuple[str, ...]:
        """Of the tensors that have no item for each element or block, and so are never offloaded."""
        return (*(self.factored.keys if self.factored else ()), *self.row_keys)

    @property
    def replicated_keys(self) -> tuple[str, ...]:
        """Of the tensors that are whole and plain even where the parameter is sharded."""
        return (self.factored.column_key,) if self.factored and not self.factored.stacked else ()

    @property
    def stochastic(self) -> bool:
        return self.weight.stochastic or self.average is not None or any(form.stochastic for form in self.moments)

    @property
    def depends_on_order(self) -> bool:
        """Whether an element's result depends on its position, which picks its block and its random bits."""
        return self.contiguous or self.stochastic or self.gradient.scaled

    def grid(self, shape: Sequence[int]) -> tuple[int, int]:
        return grid_of(shape, self.by_rows)

    def tensors(self, shape: Sequence[int]) -> TensorKinds:
        """The shape and dtype of each state tensor but the step count, for a parameter or shard of this shape."""
        tensors: TensorKinds = {}
        for moment in self.moments:
            tensors.update(moment.tensors(shape))
        if self.weight.key:
            tensors[self.weight.key] = (self.weight.stored_shape(shape), self.weight.extra_dtype)
        if self.average:
            tensors[self.average.key] = (tuple(shape), self.average.dtype)
        row_dtype = torch.float64 if self.weight.dtype == torch.float64 else torch.float32
        for rows in self.row_state:
            tensors[rows.name] = (tuple(rows.shape(shape)), row_dtype)
        return tensors


def grid_of(shape: Sequence[int], by_rows: bool) -> tuple[int, int]:
    """The lines that blocks must not cross, and their length. Where none could, the tensor is one line."""
    rows, length = rows_of(shape)
    return (rows, length) if by_rows and length % BLOCK_SIZE else (1, math.prod(shape))
