"""One parameter's lasting record: its rule, its formats, and where to find its tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.ops.formats.gradients import plain_gradient
from halfstep.ops.formats.storage import Storage
from halfstep.ops.formats.weights import Output
from halfstep.ops.rule import Rule, TwoStageRule
from halfstep.ops.step.backend import Backend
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


@dataclass(eq=False)
class Slot:
    """It looks its state up and never holds it, so that state which a user clears or offloads is really freed."""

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
        if self.storage.scaled and self.param.device.type != "xla":
            # Through `.data`, which leaves their version counters to tell of a user's edits.
            buffers = {key: tensor.data for key, tensor in buffers.items()}
        return {"step": state["step"], **buffers}


class Kind(NamedTuple):
    """Selected slots that share a device, a rule and formats, and so a kernel."""

    slots: list[Slot]
    indices: list[int]
    params: list[Tensor]

    @classmethod
    def of(cls, indices: list[int], slots: Mapping[int, Slot]) -> Kind:
        members = list(map(slots.__getitem__, indices))
        return cls(members, indices, list(map(attrgetter("param"), members)))

    @property
    def first(self) -> Slot:
        return self.slots[0]
