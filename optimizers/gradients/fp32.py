"""`gradients="fp32"`: autograd adds each batch's gradient to an fp32 `.grad`."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from halfstep.errors import ConfigError
from halfstep.ops.formats.gradients import plain_gradient
from halfstep.ops.formats.moments import MomentFormat
from halfstep.ops.tensors.sharding import is_sharded
from halfstep.optimizers.common.parameters import full_dtype
from halfstep.optimizers.engine.outcome import Outcome
from halfstep.optimizers.gradients.mode import attached
from halfstep.optimizers.gradients.plain import NativeGradients
from halfstep.optimizers.gradients.replicas import wrapped_by_ddp
from halfstep.optimizers.gradients.streams import wait_for_offloaded_gradient
from halfstep.optimizers.state.store import StateStore
from halfstep.torch_compat import remove_accumulation_hook

_Widened = dict[int, tuple[Tensor, RemovableHandle | None]]  # by the id of the parameter


class Fp32Gradients(NativeGradients):
    name = "fp32"

    def __init__(self, store: StateStore) -> None:
        super().__init__(store)
        if not hasattr(Tensor, "grad_dtype"):
            raise ConfigError(
                f"gradients='fp32' needs Tensor.grad_dtype, which torch {torch.__version__} lacks. Upgrade to torch "
                "2.10 or later, or accumulate without bias with gradients='int8'."
            )
        self._widened: _Widened = {}
        self._first_backward: list[RemovableHandle] = []
        weakref.finalize(self, _restore, self._widened, self._first_backward).atexit = False

    def attach(self) -> None:
        narrow = [param for param in self.store.params if id(param) not in self._widened and _sums_in_16_bits(param)]
        if narrow:
            _refuse_ddp(narrow)
            _refuse_ddp_later([param for param in narrow if param.requires_grad], self._first_backward)
            attached.add(self)
        for param in narrow:
            remove_accumulation_hook(param, _follow_weight)
            # FSDP2 assigns a 16-bit gradient by itself, and adds later ones to whatever it then finds in `.grad`.
            hook = _hook(param, _widen) if is_sharded(param) else None
            _set_grad_dtype(param, torch.float32 if hook is None else None, torch.float32)
            self._widened[id(param)] = param, hook

    def detach(self) -> None:
        _restore(self._widened, self._first_backward)
        attached.discard(self)

    def has_any(self, ids: set[int]) -> bool:
        return not ids.isdisjoint(self._widened)

    def format_for(self, param: Tensor) -> MomentFormat:
        return plain_gradient(full_dtype(param))

    def step(self, scale: float | Tensor | None) -> Outcome:
        self.attach()
        return super().step(scale)


def _sums_in_16_bits(param: Tensor) -> bool:
    narrow = not is_lazy(param) and param.dtype in (torch.bfloat16, torch.float16)
    return narrow and param.grad_dtype in (param.dtype, None)


def _restore(widened: _Widened, handles: list[RemovableHandle]) -> None:
    """torch cannot unset `grad_dtype`, and a dtype would outlast a cast of the model. So a hook takes its place."""
    for handle in (*handles, *(hook for _, hook in widened.values() if hook is not None)):
        handle.remove()
    for param, _ in widened.values():
        _set_grad_dtype(param, None, param.dtype)
        _hook(param, _follow_weight)
    widened.clear()
    handles.clear()


def _follow_weight(param: Any) -> None:
    if param.grad is not None and param.grad_dtype is None and param.grad.dtype != param.dtype:
        param.grad = param.grad.to(param.dtype)


def _widen(param: Any) -> None:
    if param.grad is not None and param.grad.dtype != torch.float32:
        wait_for_offloaded_gradient(param)
        param.grad = param.grad.float()


def _hook(param: Tensor, function: Any) -> RemovableHandle:
    """Also on a frozen parameter, which may thaw."""
    trained = param.requires_grad
    handle = param.requires_grad_().register_post_accumulate_grad_hook(function)
    param.requires_grad_(trained)
    return handle


def _set_grad_dtype(param: Any, allowed: torch.dtype | None, now: torch.dtype) -> None:
    grad, param.grad = param.grad, None
    param.grad_dtype = allowed
    param.grad = None if grad is None else grad.to(now)


def _refuse_ddp(params: list[Tensor]) -> None:
    if not wrapped_by_ddp().isdisjoint(map(id, params)):
        raise ConfigError(
            "DDP keeps gradients in the weights' dtype, so it cannot work with gradients='fp32'. Average them "
            "with halfstep.GradReducer instead, or shard the model with FSDP2."
        )


def _refuse_ddp_later(params: list[Tensor], handles: list[RemovableHandle]) -> None:
    """At the first gradient, because a framework may wrap the model after the optimizer is built."""

    def check(param: Tensor) -> None:
        _refuse_ddp([param])
        while handles:
            handles.pop().remove()

    handles += [param.register_post_accumulate_grad_hook(check) for param in params if not is_sharded(param)]
