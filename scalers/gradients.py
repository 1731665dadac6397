"""Unscales gradients where they lie: for `unscale_()`, and for an optimizer that cannot do it inside its step."""

from __future__ import annotations

import math
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep.errors import ConfigError
from halfstep.ops.copy import TensorCopier
from halfstep.ops.meter import GradientMeter
from halfstep.ops.step.result import StepResult
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.common.callers import refuse_flat_shards
from halfstep.optimizers.common.parameters import parameters_of


class InPlaceUnscaler:
    """Divides an optimizer's gradients, and then checks them."""

    def __init__(self) -> None:
        self._tools: WeakKeyDictionary[Optimizer, tuple[TensorCopier, GradientMeter]] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[type[InPlaceUnscaler], tuple[()]]:
        return InPlaceUnscaler, ()

    @torch.no_grad()
    def __call__(self, optimizer: Optimizer, divisor: Tensor | None, allowed: Tensor) -> StepResult:
        refuse_flat_shards(optimizer.param_groups)
        params = parameters_of(optimizer.param_groups)
        if optimizer not in self._tools:
            # Nobody chose a backend here, so a device or dtype without kernels deserves no warning.
            plain = all(p.device.type in ("cpu", "cuda") and p.dtype.to_real().itemsize < 8 for p in params)
            backend = "auto" if plain else "portable"
            self._tools[optimizer] = TensorCopier(backend), GradientMeter(backend)
        copier, meter = self._tools[optimizer]
        grads = [_dense_gradient(param) for param in params]
        # By parameter, so that one listed twice is divided once.
        values = [local_part(grad) for grad in dict(zip(params, grads, strict=True)).values() if grad is not None]
        if values and divisor is not None:
            copier(values, values, 1 / divisor)
        return meter(grads, torch.where(allowed, 1.0, math.nan))


def refuse_underflow(optimizer: Optimizer) -> None:
    grads = (param.grad for param in parameters_of(optimizer.param_groups))
    if any(grad is not None and grad.dtype == torch.float16 for grad in grads):
        raise ConfigError(
            "Unscaling fp16 gradients in place would erase the small values that scaling has saved. Use a "
            "halfstep optimizer or halfstep.MasterWeights, and clip with its max_grad_norm instead of unscale_()."
        )


def _dense_gradient(param: Tensor) -> Tensor | None:
    """The real numbers of the gradient, which may be sparse or complex, as an alias that a kernel can write."""
    grad = param.grad
    if grad is None:
        return None
    if grad.is_sparse:
        param.grad = grad = grad.coalesce()  # duplicates may overflow only once summed
        grad = grad.values()
    if grad.is_complex():
        return torch.view_as_real(grad.conj() if grad.is_conj() else grad)
    return grad
