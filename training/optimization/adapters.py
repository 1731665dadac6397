"""The three kinds of optimizer that a run can have, behind one interface."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers import FusedOptimizer, state_bytes
from halfstep.optimizers.common.options import keeps_average
from halfstep.optimizers.common.parameters import parameters_of
from halfstep.scalers import LossScaler, MasterWeights

#: Builds the configured optimizer from parameters or groups, and further keywords.
Builder = Callable[..., Optimizer]
Mode = Literal["train", "eval"]


class OptimizerAdapter(Protocol):
    """What the trainer needs of an optimizer. An adapter supplies what its kind of optimizer lacks."""

    optimizer: Optimizer
    #: Whether it is halfstep's own: it allocates its state ahead of time, and reads the lr on the device.
    is_fused: bool

    @property
    def backend(self) -> str: ...

    def prepare(self) -> None:
        """Allocates what can be allocated before the first step."""

    def bytes_per_param(self) -> float:
        """Weight, gradient and state. An optimizer that is not fused has no state to count before its first step."""

    def clip(self, scaler: LossScaler, batches: int) -> Tensor | None:
        """Clips the gradients and returns their norm, unless the optimizer's step does that."""

    def full_precision(self, param: Tensor, averaged: bool = False) -> Tensor | None:
        """The weight or its moving average in fp32, if the optimizer keeps more of it than the model does."""

    def widen_grad(self) -> None:
        """Makes `.grad` fp32. Asked only of a fused optimizer."""

    def averaged_groups(self) -> list[dict[str, Any]]:
        """The parameter groups whose weights have a moving average."""
        return []

    def averaged_weights(self, model: nn.Module) -> AbstractContextManager[None]:
        """A context in which the model holds its moving averages."""
        return nullcontext()

    def set_mode(self, mode: Mode) -> None:
        """Calls the optimizer's `train()` or `eval()`, if it has one. A schedule-free one moves the weights."""
        if switch := getattr(self.optimizer, mode, None):
            switch()


class FusedAdapter(OptimizerAdapter):
    optimizer: FusedOptimizer
    is_fused = True

    def __init__(self, build: Builder, params: Any, clip_norm: float | None) -> None:
        optimizer = build(params, **({} if clip_norm is None else {"max_grad_norm": clip_norm}))
        assert isinstance(optimizer, FusedOptimizer)
        self.optimizer = optimizer

    @property
    def backend(self) -> str:
        return self.optimizer.backend

    def prepare(self) -> None:
        self.optimizer.prepare()

    def bytes_per_param(self) -> float:
        return self.optimizer.bytes_per_param()

    def full_precision(self, param: Tensor, averaged: bool = False) -> Tensor:
        return self.optimizer.full_precision(param, averaged)

    def widen_grad(self) -> None:
        if self.optimizer.gradients == "native":
            self.optimizer.gradients = "fp32"

    def averaged_groups(self) -> list[dict[str, Any]]:
        return [group for group in self.optimizer.param_groups if keeps_average(group, self.optimizer.rule(group))]

    def averaged_weights(self, model: nn.Module) -> AbstractContextManager[None]:
        return self.optimizer.averaged_weights(model)


class MastersAdapter(OptimizerAdapter):
    optimizer: MasterWeights
    is_fused = False
    backend = "torch+masters"

    def __init__(self, build: Builder, params: Any, clip_norm: float | None) -> None:
        self.optimizer = MasterWeights(params, build, max_grad_norm=clip_norm)

    def bytes_per_param(self) -> float:
        return self.optimizer.bytes_per_param()

    def full_precision(self, param: Tensor, averaged: bool = False) -> Tensor:
        return self.optimizer.full_precision(param)

    def set_mode(self, mode: Mode) -> None:
        inner = self.optimizer.optimizer
        if switch := getattr(inner, mode, None):
            switch()
            masters = parameters_of(inner.param_groups)
            for param, master in zip(parameters_of(self.optimizer.param_groups), masters, strict=True):
                self.optimizer.set_full_precision(param, master.detach())


class PlainAdapter(OptimizerAdapter):
    """Any torch optimizer, stepping on the model's own weights. It may not know about parameters with names."""

    is_fused = False
    backend = "torch"

    def __init__(self, build: Builder, params: list[Any], clip_norm: float | None) -> None:
        self.optimizer = build(
            [
                {**item, "params": [param for _, param in item["params"]]} if isinstance(item, dict) else item[1]
                for item in params
            ]
        )
        self._clip_norm = clip_norm

    def bytes_per_param(self) -> float:
        parts = [local_part(param) for param in parameters_of(self.optimizer.param_groups)]
        return (2 * sum(part.nbytes for part in parts) + state_bytes(self.optimizer)) / sum(map(torch.numel, parts))

    def clip(self, scaler: LossScaler, batches: int) -> Tensor | None:
        if not self._clip_norm:
            return None
        scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(parameters_of(self.optimizer.param_groups), self._clip_norm * batches)
        return local_part(norm).float() / batches
