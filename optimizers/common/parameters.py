"""An optimizer's parameters: finding them, and refusing those that no backend could update correctly."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from halfstep.errors import ConfigError
from halfstep.ops.abi import DTYPE_CODES
from halfstep.ops.tensors.layout import extent_of, is_addressable, is_released, overlaps_itself
from halfstep.ops.tensors.sharding import local_part, placement_problem
from halfstep.optimizers.common.naming import describe_parameter
from halfstep.optimizers.common.options import Group

_DTYPES = (*DTYPE_CODES, torch.float64)


class UnsupportedTensorError(ConfigError, RuntimeError):
    """Also a RuntimeError, which is what torch's optimizers raise for a sparse gradient."""


def parameters_of(groups: Sequence[Group]) -> list[Tensor]:
    return list(itertools.chain.from_iterable(group["params"] for group in groups))


def group_numbers(groups: Sequence[Group]) -> list[int]:
    """The number of each parameter's group, by the parameter's position."""
    return [number for number, group in enumerate(groups) for _ in group["params"]]


def full_dtype(param: Tensor) -> torch.dtype:
    """The dtype that holds the weight with its low bits."""
    return param.dtype if param.dtype == torch.float64 or param.is_complex() else torch.float32


def is_trainable(param: Tensor) -> bool:
    """Whether a step could update it. A lazy module's parameter counts once it has a shape."""
    return not is_lazy(param) and (param.requires_grad or param.grad is not None)


def find_parameter(groups: Sequence[Group], param: Tensor, places: dict[int, Any]) -> tuple[int, Group]:
    """Its position among all parameters, and its group. `places` is a cache, which follows edits of the groups."""
    with contextlib.suppress(LookupError):
        position, number, index = places[id(param)]
        if groups[number]["params"][index] is param:
            return position, groups[number]
    places.clear()
    for number, group in enumerate(groups):
        for index, member in enumerate(group["params"]):
            places[id(member)] = len(places), number, index
    if id(param) not in places:
        raise ValueError(f"This tensor of shape {tuple(param.shape)} is not one of the optimizer's parameters.")
    return find_parameter(groups, param, places)


def check_new_parameters(groups: Sequence[Group], first: int) -> list[Tensor]:
    """Checks and returns the last group's trainable parameters. The others are checked if they ever get a gradient."""
    trainable = {index: param for index, param in enumerate(groups[-1]["params"], first) if is_trainable(param)}
    check_parameters(groups, trainable)
    return list(trainable.values())


def check_parameters(groups: Sequence[Group], params: Mapping[int, Tensor]) -> None:
    seen: set[int] = set()
    for index, param in params.items():
        _refuse(groups, index, "is listed twice" if id(param) in seen else _parameter_problem(param))
        seen.add(id(param))


def check_step(
    groups: Sequence[Group], params: Mapping[int, Tensor], grads: Mapping[int, Tensor], resting: Mapping[int, Tensor]
) -> set[int]:
    """For the parameters that have gradients. Returns those `resting` ones that share memory with another."""
    check_parameters(groups, params)
    for index, grad in grads.items():
        _refuse(groups, index, _gradient_problem(params[index], grad))
    for first, second in _overlaps(params):
        other = describe_parameter(groups, first)
        _refuse(groups, second, f"shares memory with {other}; tie weights by using one Parameter for both")
    return {index for pair in _overlaps({**resting, **params}) for index in pair} & resting.keys() if resting else set()


def _overlaps(params: Mapping[int, Tensor]) -> Iterator[tuple[int, int]]:
    weights = {index: local_part(param) for index, param in params.items()}
    spans = sorted(
        (str(weight.device), weight.data_ptr(), extent_of(weight), weight.nbytes, index)
        for index, weight in weights.items()
        if weight.numel() and is_addressable(weight)
    )
    for position, (device, start, extent, size, index) in enumerate(spans):
        # Tensors with gaps, such as the column blocks of one matrix, may interleave without touching.
        end = start + (extent if extent == size else 1)
        for later in range(position + 1, len(spans)):
            if spans[later][:2] >= (device, end):
                break
            yield index, spans[later][-1]


def _parameter_problem(param: Tensor) -> str | None:
    if param.dtype not in _DTYPES:
        return f"has the dtype {param.dtype}; it must be float32, bfloat16, float16 or float64"
    if param.layout != torch.strided:
        return "is sparse"
    if problem := placement_problem(param):
        return problem
    return "has elements that share memory, as after expand()" if overlaps_itself(local_part(param)) else None


def _gradient_problem(param: Tensor, grad: Tensor) -> str | None:
    if grad.layout != torch.strided:
        return "has a sparse gradient; use torch.optim.SparseAdam for it, or make the gradient dense"
    if grad.shape != param.shape or grad.device != param.device or grad.dtype not in _DTYPES:
        return (
            f"is on {param.device}, but its gradient is {grad.dtype} of shape {tuple(grad.shape)} on {grad.device}. "
            "Move or replace a parameter only between step() and the next backward pass"
        )
    if is_released(local_part(param)) or is_released(local_part(grad)):
        return "or its gradient has had its storage released"
    return None


def _refuse(groups: Sequence[Group], index: int, problem: str | None) -> None:
    if problem:
        raise UnsupportedTensorError(f"The {describe_parameter(groups, index)} {problem}.")
