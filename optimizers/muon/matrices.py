"""Which matrices a parameter holds, and the options of a group that say what is done to them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import ConfigError, describe_unknown
from halfstep.optimizers.common.options import parse_flag, parse_float_name, parse_in_range, parse_number
from halfstep.optimizers.muon.newton_schulz import orthogonalise, scratch_elements

Split = int | Sequence[int]  # a number of equal parts, or the size of each

_GAINS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


@dataclass(frozen=True)
class Treatment:
    """The options of a group that say how to orthogonalise. A batch has one shape and one treatment."""

    ns_coefficients: tuple[float, ...]
    ns_steps: int
    eps: float
    adjust_lr_fn: str
    split: int | tuple[int, ...]
    split_dim: int  # of each matrix: 0 cuts between rows, and 1 between columns
    flatten: bool  # whether three dimensions are a convolution's, and not a stack of matrices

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

    def apply(self, params: Tensor, most_elements: int) -> None:
        """Orthogonalises stacked parameters in place, working on `most_elements` or one matrix at a time."""
        for matrices in self._batches_in(params, most_elements):
            gain = _GAINS[self.adjust_lr_fn](*matrices.shape[1:])
            orthogonalise(matrices, self.ns_coefficients, self.ns_steps, self.eps, gain)

    def scratch_elements(self, params: Tensor, most_elements: int) -> int:
        """The most that `apply` allocates."""
        return max((scratch_elements(*batch.shape) for batch in self._batches_in(params, most_elements)), default=0)

    def _batches_in(self, params: Tensor, most_elements: int) -> Iterator[Tensor]:
        for matrices in self.matrices_in(params) if params.numel() else ():
            yield from matrices.split(max(most_elements // matrices.shape[1:].numel(), 1))

    def _matrix_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        return (shape[1], shape[2]) if self.is_stack(shape) else (shape[0], math.prod(shape[1:]))


def treatment_of(group: Mapping[str, Any]) -> Treatment:
    values = (group[key] for key in Treatment.__dataclass_fields__)
    return _treatment(*(tuple(value) if _is_list(value) else value for value in values))


def parse_options(group: Mapping[str, Any]) -> dict[str, Any]:
    """Muon's own options as plain values, which any checkpoint can hold."""
    dtype = group["matmul_dtype"]
    return {
        **{key: value for key, value in vars(treatment_of(group)).items() if key != "eps"},
        "momentum": parse_in_range("momentum", group["momentum"], limit=1),
        "matmul_dtype": parse_float_name("matmul_dtype", dtype) if isinstance(dtype, torch.dtype) else dtype,
    }


def parse_split(split: Any) -> int | tuple[int, ...]:
    sizes = tuple(split) if _is_list(split) else (split,)
    if not sizes or not all(_is_count(size) and size > 0 for size in sizes):
        raise ConfigError(f"split must be a number of equal parts, or a list of their sizes, not {split!r}.")
    return sizes if _is_list(split) else split


@functools.lru_cache(maxsize=256, typed=True)
def _treatment(coefficients: Any, steps: Any, eps: Any, adjust: Any, split: Any, dim: Any, flatten: Any) -> Treatment:
    numbers = tuple(parse_number("ns_coefficients", value) for value in coefficients) if _is_list(coefficients) else ()
    if len(numbers) != 3 or not all(map(math.isfinite, numbers)):
        raise ConfigError(f"ns_coefficients must be three finite numbers, not {coefficients!r}.")
    if not (_is_count(steps) and steps < 100):
        raise ConfigError(f"ns_steps must be a whole number from 0 to 99, not {steps!r}.")
    if (adjust := adjust or "original") not in _GAINS:  # torch saves None for it
        raise ConfigError(describe_unknown("adjust_lr_fn", adjust, _GAINS))
    if not (_is_count(dim) and dim < 2):
        raise ConfigError(f"split_dim must be 0 (rows) or 1 (columns), not {dim!r}.")
    eps = parse_in_range("eps", eps, limit=math.inf)
    return Treatment(numbers, steps, eps, adjust, parse_split(split), dim, parse_flag("flatten", flatten))


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0
