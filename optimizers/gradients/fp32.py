"""`gradients="fp32"`: autograd adds each batch's gradient to an fp32 `.grad`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from halfstep.errors import ConfigError
from halfstep.ops.formats.gradients import plain_gradient
from halfstep.ops.formats.moments import MomentFormat
from halfstep.ops.step.result import StepResult
from halfstep.ops.tensors.sharding import is_sharded, local_part
from halfstep.optimizers.common.parameters import full_dtype, parameters_of
from halfstep.optimizers.gradients.plain import NativeGradients
from halfstep.optimizers.gradients.replicas import wrapped_by_ddp

if TYPE_CHECKING:
    from halfstep.optimizers.base import FusedOptimizer


class Fp32Gradients(NativeGradients):
    name = "fp32"

    def __init__(self, optimizer: FusedOptimizer) -> None:
        super().__init__(optimizer)
        self._widened: dict[int, tuple[Tensor, Any]] = {}  # each with the handle of its hook, if it has one
        self._first_backward: list[RemovableHandle] = []
        if not hasattr(Tensor, "grad_dtype"):
            raise ConfigError(
                f"gradients='fp32' needs Tensor.grad_dtype, which torch {torch.__version__} lacks. Upgrade to torch "
                "2.10 or later, or accumulate without bias with gradients='int8'."
            )

    def attach(self) -> None:
        narrow = [param for param in parameters_of(self.optimizer.param_groups) if _sums_in_16_bits(param)]
        if narrow:
            _refuse_ddp(narrow)
            self._first_backward += _refuse_ddp_later([param for param in narrow if param.requires_grad])
        for param in narrow:
            # FSDP2 assigns a 16-bit gradient by itself, and adds later ones to whatever it then finds in `.grad`.
            hook = param.register_post_accumulate_grad_hook(_widen) if is_sharded(param) else None
            _set_grad_dtype(param, torch.float32 if hook is None else None)
            self._widened[id(param)] = param, hook

    def detach(self) -> None:
        for handle in self._first_backward:
            handle.remove()
        for param, hook in self._widened.values():
            if hook is not None:
                hook.remove()
            _set_grad_dtype(param, param.dtype)

    def format_for(self, param: Tensor) -> MomentFormat:
        return plain_gradient(full_dtype(param))

    def bytes_for(self, param: Tensor) -> int:
        return local_part(param).numel() * full_dtype(param).itemsize

    def step(self, scale: float | Tensor | None) -> StepResult:
        self.attach()
        return super().step(scale)


def _sums_in_16_bits(param: Tensor) -> bool:
    if is_lazy(param) or (is_sharded(param) and not param.requires_grad):  # which cannot have a hook yet
        return False
    return param.dtype in (torch.bfloat16, torch.float16) and param.grad_dtype == param.dtype


def _refuse_ddp(params: list[Tensor]) -> None:
    if dist.is_available() and dist.is_initialized() and not wrapped_by_ddp().isdisjoint(map(id, params)):
        raise ConfigError(
            "DDP keeps gradients in the weights' dtype, so it cannot work with gradients='fp32'. Average them "
            "with halfstep.GradReducer instead, or shard the model with FSDP2."
        )


def _refuse_ddp_later(params: list[Tensor]) -> list[RemovableHandle]:
    """At the first gradient, because a framework may wrap the model after the optimizer is built."""

    def check(param: Tensor) -> None:
        _refuse_ddp([param])
        for handle in handles:
            handle.remove()

    handles = [param.register_post_accumulate_grad_hook(check) for param in params if not is_sharded(param)]
    return handles


def _widen(param: Any) -> None:
    if param.grad is not None and param.grad_dtype is None:
        param.grad = param.grad.float()


def _set_grad_dtype(param: Any, dtype: torch.dtype | None) -> None:
    grad, param.grad = param.grad, None
    param.grad_dtype = dtype
    param.grad = None if grad is None else grad.to(dtype or torch.float32)
