"""Which matrices a parameter holds, and the options of a group that say what is done to them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import ConfigError, describe_unknown
from halfstep.ops.rule import RowState
from halfstep.optimizers.common.options import parse_flag, parse_float_name, parse_in_range, parse_number
from halfstep.optimizers.muon.newton_schulz import POLAR_EXPRESS, POLAR_EXPRESS_STEPS, orthogonalise, scratch_elements
from halfstep.optimizers.muon.rows import ROW_KEY, RowsShape, normalise_rows

Split = int | Sequence[int]  # a number of equal parts, or the size of each

_GAINS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


@dataclass(frozen=True)
class Treatment:
    """The options of a group that say how to orthogonalise. A batch has one shape and one treatment."""

    ns_coefficients: tuple[float, ...] | str
    ns_steps: int
    eps: float
    adjust_lr_fn: str
    split: int | tuple[int, ...]
    split_dim: int  # of each matrix: 0 cuts between rows, and 1 between columns
    flatten: bool  # whether three dimensions are a convolution's, and not a stack of matrices
    row_beta: float | None

    @property
    def row_state(self) -> tuple[RowState, ...]:
        return () if self.row_beta is None else (RowState(ROW_KEY, RowsShape(self.flatten, self._side_by_side)),)

    @property
    def _side_by_side(self) -> int:
        parts = self.split if isinstance(self.split, int) else len(self.split)
        return parts if self.split_dim else 1

    def is_stack(self, shape: Sequence[int]) -> bool:
        return len(shape) == 3 and not self.flatten

    def check(self, shape: Sequence[int], name: str | None = None) -> None:
        described = f"The parameter {f'{name!r} ' if name else ''}of shape {tuple(shape)}"
        if len(shape) < 2:
            raise ConfigError(f"{described} is no matrix, so its group's algorithm must be 'adamw'.")
        length = self._matrix_shape(shape)[self.split_dim]
        if length % self.split if isinstance(self.split, int) else length != sum(self.split):
            lines = ("rows", "columns")[self.split_dim]
            raise ConfigError(f"{described} has {length} {lines}, which do not fit split={self.split}.")

    def matrices_in(self, params: Tensor) -> list[Tensor]:
        """Views of parameters that are stacked along a first dimension. Each is a batch of matrices."""
        rows, columns = self._matrix_shape(params.shape[1:])
        whole = params.view(-1, rows, columns)
        if not isinstance(self.split, int):
            return list(whole.split(list(self.split), 1 + self.split_dim))
        return list(whole.chunk(self.split, 2)) if self.split_dim else [whole.view(-1, rows // self.split, columns)]

    def apply(self, params: Tensor, means: Tensor | None = None, *, most_elements: int) -> None:
        """Orthogonalises stacked parameters in place, working on `most_elements` or one matrix at a time.

        With `row_beta`, it also advances their stacked `means`.
        """
        for part, matrices in enumerate(self.matrices_in(params) if params.numel() else ()):
            gain = _GAINS[self.adjust_lr_fn](*matrices.shape[1:])
            for batch in _batches_of(matrices, most_elements):
                gain_now = gain if means is None else 1.0
                orthogonalise(batch, self.ns_coefficients, self.ns_steps, self.eps, gain_now)
            if means is not None and self.row_beta is not None:
                normalise_rows(matrices, self._means_in(means)[part], self.row_beta, gain)

    def scratch_elements(self, params: Tensor, most_elements: int) -> int:
        """The most that `apply` allocates."""
        parts = self.matrices_in(params) if params.numel() else ()
        batches = (batch for matrices in parts for batch in _batches_of(matrices, most_elements))
        return max((scratch_elements(*batch.shape) for batch in batches), default=0)

    def _means_in(self, means: Tensor) -> list[Tensor]:
        """Views that match those of `matrices_in`."""
        return (replace(self, split=self._side_by_side) if self.split_dim else self).matrices_in(means)

    def _matrix_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        return (shape[1], shape[2]) if self.is_stack(shape) else (shape[0], math.prod(shape[1:]))


def _batches_of(matrices: Tensor, most_elements: int) -> Sequence[Tensor]:
    return matrices.split(max(most_elements // matrices.shape[1:].numel(), 1))


def treatment_of(group: Mapping[str, Any]) -> Treatment:
    values: list[Any] = [group.get(key) for key in Treatment.__dataclass_fields__]
    return _treatment(*(tuple(value) if _is_list(value) else value for value in values))


def parse_options(group: Mapping[str, Any]) -> dict[str, Any]:
    """Muon's own options as plain values, which any checkpoint can hold."""
    dtype = group["matmul_dtype"]
    return {
        **{key: value for key, value in vars(treatment_of(group)).items() if key in group and key != "eps"},
        "momentum": parse_in_range("momentum", group["momentum"], limit=1),
        "matmul_dtype": parse_float_name("matmul_dtype", dtype) if isinstance(dtype, torch.dtype) else dtype,
    }


def parse_split(split: Any) -> int | tuple[int, ...]:
    sizes = tuple(split) if _is_list(split) else (split,)
    if not sizes or not all(_is_count(size) and size > 0 for size in sizes):
        raise ConfigError(f"split must be a number of equal parts, or a list of their sizes, not {split!r}.")
    return sizes if _is_list(split) else split


@functools.lru_cache(maxsize=256, typed=True)
def _treatment(
    coefficients: Any, steps: Any, eps: Any, adjust: Any, split: Any, dim: Any, flatten: Any, row_beta: Any
) -> Treatment:
    if not (_is_count(steps) and steps < 100):
        raise ConfigError(f"ns_steps must be a whole number from 0 to 99, not {steps!r}.")
    if (adjust := adjust or "original") not in _GAINS:  # torch saves None for it
        raise ConfigError(describe_unknown("adjust_lr_fn", adjust, _GAINS))
    if not (_is_count(dim) and dim < 2):
        raise ConfigError(f"split_dim must be 0 (rows) or 1 (columns), not {dim!r}.")
    eps = parse_in_range("eps", eps, limit=math.inf)
    coefficients = _parse_coefficients(coefficients, steps)
    row_beta = None if row_beta is None else parse_in_range("row_beta", row_beta, limit=1)
    return Treatment(
        coefficients, steps, eps, adjust, parse_split(split), dim, parse_flag("flatten", flatten), row_beta
    )


def _parse_coefficients(coefficients: Any, steps: int) -> tuple[float, ...] | str:
    if coefficients == POLAR_EXPRESS:
        if steps != len(POLAR_EXPRESS_STEPS):
            raise ConfigError(f"ns_coefficients={POLAR_EXPRESS!r} is made for ns_steps=5, not {steps}.")
        return POLAR_EXPRESS
    numbers = tuple(parse_number("ns_coefficients", value) for value in coefficients) if _is_list(coefficients) else ()
    if len(numbers) != 3 or not all(map(math.isfinite, numbers)):
        raise ConfigError(f"ns_coefficients must be three finite numbers or {POLAR_EXPRESS!r}, not {coefficients!r}.")
    return numbers


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0
