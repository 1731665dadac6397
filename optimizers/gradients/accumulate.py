"""`gradients="int8"`: backward adds each gradient to an 8-bit buffer and frees it, and the step reads the buffers."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats.gradients import CODED_GRADIENT, plain_gradient
from halfstep.ops.formats.moments import MomentFormat, blocks_in
from halfstep.ops.formats.storage import Storage, grid_of
from halfstep.ops.formats.weights import Output
from halfstep.ops.offload.pinned import host_copy, is_on_host_for
from halfstep.ops.rule import Hyper, Moment, Rule
from halfstep.ops.step import phases
from halfstep.ops.step.plan import Selection
from halfstep.ops.step.slot import Stage
from halfstep.ops.tensors import memory
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.engine.binding import Binding, backend_for, update_from
from halfstep.optimizers.engine.outcome import Outcome
from halfstep.optimizers.engine.planner import Planner
from halfstep.optimizers.gradients.hooks import HookedGradients
from halfstep.optimizers.gradients.open_step import OpenStep
from halfstep.optimizers.state.placement import offloads
from halfstep.optimizers.state.recipe import can_scale
from halfstep.optimizers.state.store import Member, StateStore
from halfstep.torch_compat import zero_all

_SALT_SPACING = 0x2545F491
_batches = attrgetter("batches")
_CODES, _SCALES = CODED_GRADIENT.key, CODED_GRADIENT.scale_key


@dataclass
class _Buffer:
    """One parameter's sum of gradients.

    Offloading moves only the codes: emptying a buffer clears its scales, and the host would have to wait to do that.
    """

    made_for: tuple[torch.Size, torch.device]
    tensors: dict[str, Any]  # the codes and their scales
    param: Tensor  # held, so that its id stays its own
    batches: int = 0

    def check(self) -> bool:
        """Whether it still fits its parameter. Gradients that it holds must."""
        local = local_part(self.param)
        fits = self.made_for == (local.shape, local.device)
        if self.batches and not fits:
            raise RuntimeError("A parameter changed its shape or device while its gradient was waiting in 8 bits.")
        return fits


_Buffers = dict[int, _Buffer]  # by the id of the parameter


def _add(h: Hyper, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
    moments[0] = moments[0] + grad
    return weight


# Accumulating is an update that has the buffer for its one moment, and no weight.
ACCUMULATE = Rule((Moment(_CODES),), (), _add, '#include "rules/accumulate.h"', "Accumulate")


def adding_stage(gradient: MomentFormat) -> Stage:
    return Stage(ACCUMULATE, Storage(gradient, Output(None), (CODED_GRADIENT,)))


class _AccumulatingStep(OpenStep):
    def __init__(self, captured: bool) -> None:
        super().__init__(captured)
        self.filled: _Buffers = {}
        # By position, the buffers that `step()` has set out to apply, and the codes of those that it has not reached.
        self.applying: tuple[dict[int, int], dict[int, Tensor]] = {}, {}

    def empty(self, keys: Collection[int]) -> None:
        if keys:
            zero_all([self.filled[key].tensors[_SCALES] for key in keys])
        for key in keys:
            self.filled.pop(key).batches = 0

    def empty_applied(self) -> None:
        keys, waiting = self.applying
        self.empty([key for position, key in keys.items() if position not in waiting and key in self.filled])
        self.applying = {}, {}

    def close(self) -> None:
        self.empty(list(self.filled))


class Int8Gradients(HookedGradients[_AccumulatingStep]):
    name = "int8"

    def __init__(self, store: StateStore) -> None:
        super().__init__(store)
        self._buffers: _Buffers = {}
        add = functools.partial(_add_to_buffer, store, self._buffers)
        self._adder = Planner(store, add, functools.partial(_buffer_as_state, store, self._buffers))
        self.planner = Planner(store, functools.partial(_update_from_buffer, store, self._buffers), coded=True)

    def check_idle(self) -> None:
        if self.open is not None and (self.open.buckets or self.open.filled):
            raise RuntimeError(
                "Gradients are waiting in 8 bits. Call step() or zero_grad() before changing `gradients`."
            )

    def forget(self) -> None:
        super().forget()
        self._adder.forget()

    def abandon(self) -> None:
        if self.open is not None:
            self.streams.follow_all()
        super().abandon()

    def zero_grad(self, ids: set[int] | None = None) -> None:
        if (step := self.open) is None:
            return
        held = set(step.filled).union(*(bucket.grads for bucket in step.buckets.values()))
        if ids is not None and held - ids:
            for bucket in step.buckets.values():
                for key in ids & bucket.grads.keys():
                    bucket.elements -= bucket.grads.pop(key)[0].numel()
            self.streams.follow_all()
            step.empty(ids & step.filled.keys())
        else:
            self.abandon()

    def stages_in_backward(self, param: Tensor) -> list[Stage]:
        return [adding_stage(super().format_for(param))]

    def format_for(self, param: Tensor) -> MomentFormat:
        return CODED_GRADIENT

    def bytes_for(self, param: Tensor, offloaded: bool) -> int:
        lines, length = grid = _grid(param)
        return (0 if offloaded else math.prod(CODED_GRADIENT.stored_shape(grid))) + 4 * lines * blocks_in(length)

    def begin(self, captured: bool, scale: float | Tensor | None) -> _AccumulatingStep:
        return _AccumulatingStep(captured)

    def enter_backward(self, step: _AccumulatingStep) -> None:
        if step.has_failed:
            raise RuntimeError(
                "The last batch failed half way, and gradients='int8' still holds a part of it. Call zero_grad() on "
                "the optimizer or the model to drop all that it holds, or step() to apply it."
            )
        self._follow_groups()

    def arrive(self, step: _AccumulatingStep, param: Tensor, position: int) -> None:
        if step.holds(param):  # from the last batch
            self.flush(step)

    def consume(self, step: _AccumulatingStep, grads: dict[int, Tensor]) -> None:
        selection, sources = self._adder.select(grads)
        buffers = {position: self._buffers[id(self._adder.params[position])] for position in grads}
        # The step count and the number of the batch pick the random bits, so a resumed run draws the same ones.
        salt = (1 + max(map(_batches, buffers.values()))) * _SALT_SPACING
        self.before_running(selection, sources, self._adder)
        step.filled.update({id(buffer.param): buffer for buffer in buffers.values()})
        try:
            self._adder.run(phases.accumulate(selection, sources, salt), phases.ONE_PASS, grads)
        finally:
            for position, buffer in buffers.items():
                buffer.batches += position not in grads

    def step(self, scale: float | Tensor | None) -> Outcome:
        with self.lock:
            settings, step = self.store.settings(scale), self.resume(scale)
            self._adder.follow_groups(settings.recipes)
            step.empty_applied()  # if the last call was interrupted
            self.drain(step)
            keys = {position: key for position, key in enumerate(map(id, self.store.params)) if key in step.filled}
            codes = {position: step.filled[key].tensors[_CODES] for position, key in keys.items()}
            step.applying = keys, codes
            outcome = self.whole_step(settings, codes)
            self.abandon()
            return outcome

    def before_running(
        self, selection: Selection, sources: Mapping[int, Tensor], planner: Planner | None = None
    ) -> None:
        super().before_running(selection, sources, planner)
        if any(kind.first.backend.name == "portable" for kind in selection.kinds):
            for staging in self.store.stagings.values():  # torch ops copy by themselves, what kernels may have written
                staging.wait()

    def _follow_groups(self) -> None:
        self._adder.follow_groups(list(map(self.store.rules.recipe_for, self.store.groups)))


def _grid(param: Tensor) -> tuple[int, int]:
    """That of scaled moments, if the parameter could have them, because one kernel walks both."""
    return grid_of(local_part(param).shape, can_scale(param))


def _buffer_as_state(store: StateStore, buffers: _Buffers, param: Tensor) -> dict[str, Any]:
    """With the parameter's own step count, which picks the random bits."""
    return {**buffers[id(param)].tensors, "step": dict.get(store.states.get(param) or {}, "step")}


def _add_to_buffer(store: StateStore, buffers: _Buffers, member: Member, source: Tensor) -> Binding:
    param, local, grid = member.param, local_part(member.param), _grid(member.param)
    fits = id(param) in buffers and buffers[id(param)].check()
    stages = [adding_stage(plain_gradient(source.dtype))]
    backend = backend_for(store, member, stages, source)
    store.settle(member)
    home = torch.device("cpu") if offloads(param, member.recipe) else local.device
    if not fits:
        codes = memory.zeros(CODED_GRADIENT.stored_shape(grid), torch.int8, home)
        scales = memory.zeros((grid[0], blocks_in(grid[1])), torch.float32, local.device)
        buffers[id(param)] = _Buffer((local.shape, local.device), {_CODES: codes, _SCALES: scales}, param)
    tensors = buffers[id(param)].tensors
    codes = tensors[_CODES]
    if codes.device != home or (home != local.device and not is_on_host_for(codes, local.device)):
        store.staging_for(param).wait()
        with store.explaining_host_memory():
            tensors[_CODES] = codes.to(home) if home == local.device else host_copy(codes, local.device)
    owner = weakref.proxy(store)
    return Binding(stages, backend, lambda: _buffer_as_state(owner, buffers, param), grid)


def _update_from_buffer(store: StateStore, buffers: _Buffers, member: Member, codes: Tensor) -> Binding:
    buffer = buffers[id(member.param)]
    buffer.check()
    binding = update_from(store, member, codes, CODED_GRADIENT)
    return replace(binding, grid=_grid(member.param), gradient_scales=buffer.tensors[_SCALES])
