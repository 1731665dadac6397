"""What halfstep's optimizers do by themselves, done from outside for any other torch optimizer."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from halfstep.ops.formats.rounding import widen
from halfstep.ops.tensors.sharding import check_replicas, local_part, sum_over
from halfstep.optimizers.common.parameters import full_dtype, parameters_of
from halfstep.torch_compat import skips_on_device


def takes_scale(optimizer: Optimizer) -> bool:
    """Whether `step(scale=...)` unscales, checks and skips, and reports in `last_step`."""
    return hasattr(optimizer, "last_step") and _has_scale_argument(type(optimizer).step)


@functools.cache
def _has_scale_argument(step: Any) -> bool:
    return "scale" in inspect.signature(step).parameters


def step_unless(optimizer: Optimizer, skipped: Tensor) -> bool:
    """Steps unless the flag is set, and returns whether it called `step()`.

    Only torch's fused optimizers can skip without the host reading the flag.
    """
    # Their first step is decided on the host too: fused SGD would keep an uninitialised momentum if it skipped.
    if skips_on_device(optimizer) and optimizer.state:
        vars(optimizer).update(grad_scale=None, found_inf=skipped.float())
        try:
            optimizer.step()
        finally:
            del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
    elif skipped:
        return False
    else:
        optimizer.step()
    return True


def read_weight(optimizer: Optimizer, param: Tensor) -> Tensor:
    """A copy in fp32 or wider, with the low bits if the optimizer keeps any."""
    weight = optimizer.full_precision(param) if hasattr(optimizer, "full_precision") else param
    return weight.detach().to(full_dtype(param), copy=True)


@torch.no_grad()
def write_weight(optimizer: Optimizer, param: Tensor, weight: Tensor) -> None:
    if hasattr(optimizer, "set_full_precision"):
        optimizer.set_full_precision(param, weight)
    else:
        param.copy_(weight)


def reset_moments(optimizer: Optimizer) -> None:
    """Forgets the moments and step counts."""
    if hasattr(optimizer, "reset_moments"):
        optimizer.reset_moments()
    elif isinstance(optimizer, torch.optim.Adagrad):  # it builds its state only in its constructor
        for state in filter(None, map(optimizer.state.get, parameters_of(optimizer.param_groups))):
            state["step"].zero_()
            state["sum"].fill_(optimizer.defaults["initial_accumulator_value"])
    else:
        optimizer.state.clear()


@torch.no_grad()
def average_moments(optimizer: Optimizer, group: dist.ProcessGroup | None) -> None:
    """Averages over ranks the element-wise floating-point state that every rank has."""
    if hasattr(optimizer, "average_params"):
        optimizer.average_params(group)
        return
    check_replicas(parameters_of(optimizer.param_groups), group)
    moments = {
        (index, name): local_part(value)
        for index, param in enumerate(parameters_of(optimizer.param_groups))
        for name, value in optimizer.state.get(param, {}).items()
        if name != "step" and isinstance(value, Tensor) and value.is_floating_point() and value.shape == param.shape
    }
    # A rank that has skipped every step, or never saw a gradient for some parameter, lacks that state.
    ranks = dist.get_world_size(group)
    held: list[Any] = [None] * ranks
    dist.all_gather_object(held, set(moments), group=group)
    for key in sorted(set.intersection(*held)):
        moments[key].copy_(sum_over(widen(moments[key]) / ranks, group))
