"""`gradients="int8"`: backward adds each gradient to an 8-bit buffer and frees it, and the step reads the buffers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from halfstep.ops.formats.gradients import CODED_GRADIENT
from halfstep.ops.formats.moments import MomentFormat, blocks_in
from halfstep.ops.formats.storage import Storage, grid_of
from halfstep.ops.formats.weights import Output
from halfstep.ops.rule import Hyper, Moment, Rule
from halfstep.ops.step import phases
from halfstep.ops.step.result import StepResult
from halfstep.ops.step.slot import Kind, Slot, Stage
from halfstep.ops.tensors import memory
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.common.parameters import parameters_of
from halfstep.optimizers.common.planner import Planner
from halfstep.optimizers.gradients.hooks import HookedGradients
from halfstep.optimizers.state.recipe import Recipe, can_scale

if TYPE_CHECKING:
    from halfstep.optimizers.base import FusedOptimizer

_SALT_SPACING = 0x2545F491


def _add(h: Hyper, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
    moments[0] = moments[0] + grad
    return weight


# Accumulating is an update that has the buffer for its one moment, and no weight.
ACCUMULATE = Rule((Moment(CODED_GRADIENT.key),), (), _add, '#include "rules/accumulate.h"', "Accumulate")


def adding_stage(gradient: MomentFormat) -> Stage:
    return Stage(ACCUMULATE, Storage(gradient, Output(None), (CODED_GRADIENT,)))


@dataclass
class _Buffer:
    param: Tensor
    grid: tuple[int, int]
    codes: Tensor
    scales: Tensor
    batches: int = 0


class Int8Gradients(HookedGradients):
    name = "int8"

    def __init__(self, optimizer: FusedOptimizer) -> None:
        super().__init__(optimizer)
        self._buffers: dict[int, _Buffer] = {}  # by the id of the parameter
        self.planner, self._adder = _ReadingPlanner(optimizer, self._buffers), _AddingPlanner(optimizer, self._buffers)

    def detach(self) -> None:
        if not self._replaced and (self.buckets or any(buffer.batches for buffer in self._buffers.values())):
            raise RuntimeError(
                "Gradients are waiting in 8 bits. Call step() or zero_grad() before changing `gradients`."
            )
        super().detach()

    def discard(self) -> None:
        self.buckets.clear()
        if filled := [buffer for buffer in self._buffers.values() if buffer.batches]:
            torch._foreach_zero_([buffer.scales for buffer in filled])
        for buffer in filled:
            buffer.batches = 0

    def stages_in_backward(self, param: Tensor) -> list[Stage]:
        return [adding_stage(super().format_for(param))]

    def format_for(self, param: Tensor) -> MomentFormat:
        return CODED_GRADIENT

    def bytes_for(self, param: Tensor) -> int:
        lines, length = grid = _grid(param)
        return math.prod(CODED_GRADIENT.stored_shape(grid)) + 4 * lines * blocks_in(length)

    def arrive(self, param: Tensor, index: int) -> None:
        if self.holds(param):  # from the last batch
            self.flush()

    def consume(self, grads: dict[int, Tensor]) -> None:
        groups = self.optimizer.param_groups
        params = parameters_of(groups)
        buffers = [self._buffer_for(params[index]) for index in grads]
        selection, sources = self._adder.select(list(map(self.optimizer.recipe_for, groups)), grads)
        # The step count and the number of the batch pick the random bits, so a resumed run draws the same ones.
        salt = (1 + max(buffer.batches for buffer in buffers)) * _SALT_SPACING
        hypers = [Hyper(lr=0.0, ema_decay=0.0)] * len(groups)
        phases.Step(selection, sources, hypers, counts=0, noise_salt=salt).run(phases.ONE_PASS)
        for buffer in buffers:
            buffer.batches += 1

    def step(self, scale: float | Tensor | None) -> StepResult:
        with self.lock:
            self.attach()
            settings = self.optimizer._settings(scale)
            self.take_leftovers()
            self.flush()
            buffers = map(self._buffers.get, map(id, parameters_of(self.optimizer.param_groups)))
            codes = {index: self._buffer_for(b.param).codes for index, b in enumerate(buffers) if b and b.batches}
            result = self.whole_step(settings, codes)
            self.discard()  # Hugging Face's Trainer never calls the optimizer's zero_grad
            return result

    def _buffer_for(self, param: Tensor) -> _Buffer:
        buffer, grid, device = self._buffers.get(id(param)), _grid(param), local_part(param).device
        if buffer is not None and (buffer.grid, buffer.codes.device) == (grid, device):
            return buffer
        if buffer is not None and buffer.batches:
            raise RuntimeError("A parameter changed its shape or device while its gradient was waiting in 8 bits.")
        if buffer is not None:
            self.planner.forget()
        codes = memory.zeros(CODED_GRADIENT.stored_shape(grid), torch.int8, device)
        scales = memory.zeros((grid[0], blocks_in(grid[1])), torch.float32, device)
        self._buffers[id(param)] = _Buffer(param, grid, codes, scales)
        return self._buffers[id(param)]


def _grid(param: Tensor) -> tuple[int, int]:
    """That of scaled moments, if the parameter could have them, because one kernel walks both."""
    return grid_of(local_part(param).shape, can_scale(param))


class _BufferPlanner(Planner):
    def __init__(self, optimizer: FusedOptimizer, buffers: Mapping[int, _Buffer]) -> None:
        super().__init__(optimizer)
        self._buffers = buffers


class _AddingPlanner(_BufferPlanner):
    """Its slots add gradients to the buffers."""

    def _states_of(self, kind: Kind) -> list[Any]:
        return [slot.state() for slot in kind.slots]

    def _stages(self, recipe: Recipe, storage: Storage, device: torch.device) -> list[Stage]:
        return [adding_stage(storage.gradient)]

    def _make_slot(self, index: int, number: int, param: Tensor, recipe: Recipe, source: Tensor) -> Slot:
        slot, buffers = super()._make_slot(index, number, param, recipe, source), self._buffers

        def state() -> dict[str, Any]:
            buffer, step = buffers[id(param)], (slot.state() or {}).get("step")
            return {"step": step, CODED_GRADIENT.key: buffer.codes, CODED_GRADIENT.scale_key: buffer.scales}

        return replace(slot, state=state, grid=buffers[id(param)].grid)


class _ReadingPlanner(_BufferPlanner):
    """Its slots update the weights from the buffers' codes."""

    def _local_gradients(self, params: list[Tensor], grads: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        return grads

    def _checked(self, grads: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        return {}

    def _storage(self, recipe: Recipe, param: Tensor, source: Tensor) -> Storage:
        return recipe.storage_for(param, CODED_GRADIENT)

    def _make_slot(self, index: int, number: int, param: Tensor, recipe: Recipe, source: Tensor) -> Slot:
        buffer = self._buffers[id(param)]
        slot = super()._make_slot(index, number, param, recipe, source)
        return replace(slot, grid=buffer.grid, gradient_scales=buffer.scales)
