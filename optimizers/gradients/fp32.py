"""`gradients="fp32"`: autograd adds each batch's gradient to an fp32 `.grad`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from halfstep.errors import ConfigError
from halfstep.ops.step.launch import Step
from halfstep.ops.tensors.sharding import is_sharded
from halfstep.optimizers.gradients.mode import GradientMode
from halfstep.optimizers.gradients.replicas import refuse_ddp
from halfstep.optimizers.gradients.streams import is_offloaded
from halfstep.optimizers.state.store import StateStore
from halfstep.torch_compat import accumulation_hooks


class Fp32Gradients(GradientMode):
    name = "fp32"

    def __init__(self, store: StateStore) -> None:
        super().__init__(store)
        self._handles: dict[Tensor, RemovableHandle] = {}
        self._checked = False
        if not hasattr(Tensor, "grad_dtype"):
            raise ConfigError(
                f"gradients='fp32' needs Tensor.grad_dtype, which torch {torch.__version__} lacks. Upgrade to torch "
                "2.10 or later, or accumulate without bias with gradients='int8'."
            )

    def attach(self) -> None:
        for param in self.store.params:
            if _sums_in_16_bits(param):
                if param not in self._handles:
                    self._handles[param] = _hook(param, self.hook)
                # With fp32 as its `grad_dtype`, the parts of a shared weight's gradient are summed in fp32 too. But
                # FSDP2 assigns 16-bit gradients, and so does `get_state_dict` for an optimizer without state.
                is_exact = bool(self.store.states) and not is_sharded(param)
                _set_grad_dtype(param, torch.float32 if is_exact else None, torch.float32)

    def leave_parameters(self) -> None:
        """torch cannot unset `grad_dtype`, and a dtype would outlast a cast of the model. So a hook takes its place."""
        while self._handles:
            param, handle = self._handles.popitem()
            handle.remove()
            _set_grad_dtype(param, None, param.dtype)
            _hook(param, _follow_weight)

    def take(self, param: Any) -> None:
        if not self._checked:  # now, because a framework may wrap the model after the optimizer is built
            refuse_ddp(list(self._handles), self.name)
            self._checked = True
        if param.grad is not None and param.grad.dtype != torch.float32:
            if is_offloaded(param):
                torch.cuda.current_stream().synchronize()
            param.grad = param.grad.float()

    def step(self, scale: float | Tensor | None) -> Step:
        step = super().step(scale)
        self.attach()
        return step

    def forget(self) -> None:
        super().forget()
        self.attach()


def _sums_in_16_bits(param: Tensor) -> bool:
    is_narrow = not is_lazy(param) and param.dtype in (torch.bfloat16, torch.float16)
    return is_narrow and param.grad_dtype in (param.dtype, None)


def _follow_weight(param: Any) -> None:
    if param.grad is not None and param.grad_dtype is None and param.grad.dtype != param.dtype:
        param.grad = param.grad.to(param.dtype)


def _hook(param: Tensor, function: Any) -> RemovableHandle:
    """Replaces `_follow_weight`, if the parameter has it. It also hooks a frozen parameter, which may thaw."""
    hooks = accumulation_hooks(param)
    for key in [key for key, hook in hooks.items() if hook is _follow_weight]:
        del hooks[key]
    trained = param.requires_grad
    handle = param.requires_grad_().register_post_accumulate_grad_hook(function)
    param.requires_grad_(trained)
    return handle


def _set_grad_dtype(param: Any, allowed: torch.dtype | None, now: torch.dtype) -> None:
    grad = param.grad
    param.grad = None
    param.grad_dtype = allowed
    param.grad = None if grad is None else grad.to(now)
