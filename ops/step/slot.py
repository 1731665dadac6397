"""One parameter's lasting record: its rule, its formats, and where to find its tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from halfstep.ops.formats.gradients import plain_gradient
from halfstep.ops.formats.storage import Storage
from halfstep.ops.formats.weights import Output
from halfstep.ops.rule import Rule, TwoStageRule
from halfstep.ops.step.launch import Launch
from halfstep.ops.tensors.sharding import is_sharded, local_part


class Stage(NamedTuple):
    """One pass over a tensor, and so one kernel."""

    rule: Rule
    storage: Storage


def stages_of(rule: Rule, storage: Storage, device: torch.device) -> list[Stage]:
    if not isinstance(rule, TwoStageRule):
        return [Stage(rule, storage)]
    scratch = torch.float64 if storage.weight.dtype == torch.float64 else rule.scratch_dtype(device)
    return [
        Stage(rule, replace(storage, weight=Output(scratch), average=None)),
        Stage(rule.second, replace(storage, gradient=plain_gradient(scratch), moments=())),
    ]


class Backend(Protocol):
    """One way of updating tensors on one device, with what it keeps for the slots of one plan."""

    name: str

    def bind(self, slot: Slot, source: Tensor) -> None:
        """`source` shows what kind of tensor the slot's gradient will be."""

    def launch_for(self, kinds: Sequence[Sequence[Slot]]) -> Launch:
        """The slots of one kind share a kernel. The kinds of one rule are adjacent."""


@dataclass(eq=False)
class Slot:
    """One parameter's record. It looks its state up and never holds it, so that state which a user clears is freed."""

    index: int  # among all the optimizer's parameters
    group: int
    param: Tensor
    rule: Rule
    storage: Storage
    backend: Backend
    state: Callable[[], Any]  # a dict, or None once it is cleared
    grid: tuple[int, int]  # the lines that blocks must not cross, and their length
    order: tuple[int, ...] | None = None  # in which to walk the dimensions, if not as they are
    noise_seed: int = 0
    noise_offset: int = 0
    gradient_scales: Tensor | None = None  # where the gradient is held in 8 bits
    then: Slot | None = None  # the second stage of a `TwoStageRule`
    kind: tuple[int, ...] = ()  # the plan's numbers for its backend, its rule and its kernel

    @property
    def weight(self) -> Tensor:
        return self.walked(local_part(self.param))

    @property
    def has_output(self) -> bool:
        return isinstance(self.storage.weight, Output)

    @property
    def shares_columns(self) -> bool:
        """Whether other ranks hold more rows of the matrix whose second moment is factored."""
        return bool(self.storage.replicated_keys) and is_sharded(self.param)

    def walked(self, tensor: Tensor) -> Tensor:
        """A tensor of the parameter's shape, with its elements in the order of the walk."""
        return tensor if self.order is None else tensor.permute(self.order)

    def buffers(self) -> dict[str, Tensor]:
        """This rank's part of each state tensor that these formats use."""
        state = self.state()
        buffers = {key: self.walked(local_part(state[key])) for key in self.storage.tensors(())}
        return {"step": state["step"], **buffers}

    def state_keys(self) -> list[str]:
        """Of the tensors that a user can replace."""
        if self.storage.weight.dtype is None:  # it adds to one of our own buffers
            return ["step"]
        return ["step", *self.storage.tensors(()), *(self.then.storage.tensors(()) if self.then else ())]
