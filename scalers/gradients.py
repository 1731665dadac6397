"""Measuring and unscaling the gradients of an optimizer that cannot do it inside its step."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep.ops.copy import TensorCopier
from halfstep.ops.measure import GradientMeter
from halfstep.ops.sharding import local_part
from halfstep.ops.verdict import StepResult
from halfstep.optimizers.parameters import parameters_of


def stored_values(tensor: Tensor) -> Tensor:
    """The dense, real numbers of a sparse or complex tensor, as an alias that a kernel can read and write."""
    if tensor.is_sparse:
        tensor = tensor._values()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class InPlaceUnscaler:
    """Divides an optimizer's gradients where they lie, and then checks them."""

    def __init__(self) -> None:
        self._tools: dict[int, tuple[TensorCopier, GradientMeter]] = {}

    def __reduce__(self) -> tuple[type[InPlaceUnscaler], tuple[()]]:
        return InPlaceUnscaler, ()

    @torch.no_grad()
    def __call__(self, optimizer: Optimizer, divisor: Tensor | None, allowed: Tensor) -> StepResult:
        if id(optimizer) not in self._tools:
            self._tools[id(optimizer)] = TensorCopier(), GradientMeter()
        copier, meter = self._tools[id(optimizer)]
        params = parameters_of(optimizer.param_groups)
        for param in params:
            if param.grad is not None and param.grad.is_sparse:
                param.grad = param.grad.coalesce()  # duplicates may overflow only once summed
        # Keyed by parameter, so that one listed twice is divided once.
        values = [local_part(stored_values(p.grad)) for p in dict.fromkeys(params) if p.grad is not None]
        if values and divisor is not None:
            copier(values, values, 1 / divisor)
        grads = [None if param.grad is None else stored_values(param.grad) for param in params]
        return meter(grads, torch.where(allowed, 1.0, math.nan))
