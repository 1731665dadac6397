"""`gradients="int8"`: backward adds each gradient to an 8-bit buffer and frees it, and the step reads the buffers."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from halfstep.ops.formats.gradients import CODED_GRADIENT, plain_gradient
from halfstep.ops.formats.moments import MomentFormat, blocks_in
from halfstep.ops.formats.storage import Storage, grid_of
from halfstep.ops.formats.weights import Output
from halfstep.ops.offload.pinned import host_copy
from halfstep.ops.rule import Hyper, Moment, Rule
from halfstep.ops.step import phases
from halfstep.ops.step.launch import Step
from halfstep.ops.step.slot import Slot, Stage
from halfstep.ops.tensors import memory
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.gradients.hooks import HookedGradients
from halfstep.optimizers.gradients.open_step import OpenStep, Place
from halfstep.optimizers.gradients.planner import Planner, update_stages
from halfstep.optimizers.state.recipe import can_scale
from halfstep.optimizers.state.store import Member, StateStore
from halfstep.torch_compat import zero_all

_SALT_SPACING = 0x2545F491
_CODES = CODED_GRADIENT.key
_SCALES = CODED_GRADIENT.scale_key

_Buffers = dict[int, dict[str, Tensor]]  # by the id of the parameter


def _add(h: Hyper, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
    moments[0] = moments[0] + grad
    return weight


# Accumulating is an update that has the buffer for its one moment, and no weight.
ACCUMULATE = Rule((Moment(_CODES),), (), _add)


def adding_stage(gradient: MomentFormat) -> Stage:
    return Stage(ACCUMULATE, Storage(gradient, Output(None), (CODED_GRADIENT,)))


def _buffer_of(buffers: _Buffers, member: Member) -> dict[str, Tensor]:
    """Returns the parameter's codes and scales, or an empty dict for them if it has none that fit."""
    buffer = buffers.setdefault(id(member.param), {})
    local = local_part(member.param)
    expected = CODED_GRADIENT.stored_shape(_grid(member.param)), member.is_offloaded or local.is_cpu, local.device
    if buffer and (buffer[_CODES].shape, buffer[_CODES].is_cpu, buffer[_SCALES].device) != expected:
        if buffer[_SCALES].any():
            raise RuntimeError("A parameter was resized, moved or offloaded while its gradient was waiting in 8 bits.")
        buffer.clear()
    return buffer


def _adding_slot(buffers: _Buffers, planner: Planner, member: Member, source: Tensor) -> Slot:
    """One that adds a gradient to its buffer. The parameter's step count picks the random bits.

    Offloading moves only the codes: emptying a buffer clears its scales, and the host would have to wait to do that.
    """
    slot = planner.new_slot(member, [adding_stage(plain_gradient(source.dtype))], source)
    slot.grid = lines, length = _grid(member.param)
    planner.store.state_for(member)
    buffer = _buffer_of(buffers, member)
    home = torch.device("cpu") if member.is_offloaded else source.device
    if not buffer:
        codes = memory.zeros(CODED_GRADIENT.stored_shape(slot.grid), torch.int8, home)
        with planner.store.explaining_host_memory():
            buffer[_CODES] = host_copy(codes, source.device) if member.is_offloaded else codes
        buffer[_SCALES] = memory.zeros((lines, blocks_in(length)), torch.float32, source.device)
    state = slot.state
    slot.state = lambda: {**buffer, "step": dict.get(state() or {}, "step")}
    return slot


def _applying_slot(buffers: _Buffers, planner: Planner, member: Member, codes: Tensor) -> Slot:
    """One that updates the weight from its buffer."""
    slot = planner.new_slot(member, update_stages(member, CODED_GRADIENT))
    slot.grid = _grid(member.param)
    slot.gradient_scales = _buffer_of(buffers, member)[_SCALES]
    planner.store.ready_for_update(member)
    return slot


class Int8Gradients(HookedGradients):
    name = "int8"

    def __init__(self, store: StateStore) -> None:
        super().__init__(store)
        self._buffers: _Buffers = {}
        self._adder = Planner(store, self.streams, partial(_adding_slot, self._buffers))
        self.planner = Planner(store, self.streams, partial(_applying_slot, self._buffers))

    def forget(self) -> None:
        if self.half_written:
            self.abandon()
        super().forget()
        self._adder.forget()
        self.begin(None)

    def abandon(self) -> None:
        self.finish_work()
        self._empty(self.open.taken if self.open else ())
        super().abandon()

    def stages_in_backward(self, param: Tensor) -> list[Stage]:
        return [adding_stage(super().format_for(param))]

    def format_for(self, param: Tensor) -> MomentFormat:
        return CODED_GRADIENT

    def bytes_for(self, param: Tensor, offloaded: bool) -> int:
        lines, length = grid = _grid(param)
        return (0 if offloaded else math.prod(CODED_GRADIENT.stored_shape(grid))) + 4 * lines * blocks_in(length)

    def begin(self, scale: float | Tensor | None) -> None:
        self.check_whole()
        groups = self.store.groups
        self._adder.follow_groups([self.store.rules.recipe_for(group) for group in groups])
        self._adding = Step([Hyper(lr=0.0, ema_decay=0.0, ema_warmup=0.0)] * len(groups), counts=0)

    def reenter(self, step: OpenStep, place: Place) -> None:
        # Until the pass ends, autograd finds no placeholder. Adding to one is slow, and makes FSDP2's copies block.
        self.uncover(step, list(step.covered))
        if step.failed and step is self.open:
            self.leave(step)
            raise RuntimeError(
                "The last batch failed half way, and gradients='int8' still holds a part of it. Call zero_grad() on "
                "the optimizer or the model to drop all that it holds, or step() to apply it."
            )

    def leave(self, step: OpenStep) -> None:
        for place in step.taken.keys() - step.covered:
            self.cover(step, place)

    def drop(self, step: OpenStep, places: list[Place]) -> None:
        if len(places) == len(step.taken):
            self.abandon()
            return
        self.check_whole()
        for place in places:
            del step.taken[place]
            place.bucket.grads.pop(place.position, None)
        self._empty(places)

    def consume(self, grads: dict[int, Tensor], batch: int) -> None:
        # The step count and the number of the batch pick the random bits, so a resumed run draws the same ones.
        self._adding.noise_salt = batch * _SALT_SPACING
        selection = self._adder.point(self._adding, grads)
        self.half_written = True
        phases.update(selection, self._adding)
        self._adding.sources = {}

    def step(self, scale: float | Tensor | None) -> Step:
        with self.lock:
            step = self.new_step(scale)
            open_step = self.resume(scale)
            self.drain(open_step)
            taken = (place for place in self.places if place in open_step.taken)
            self.update_all(step, {place.position: self._buffers[id(place.param)][_CODES] for place in taken}, True)
            self.abandon()
            return step

    def _empty(self, places: Iterable[Place]) -> None:
        buffers = (self._buffers.get(id(place.param)) for place in places)
        if scales := [buffer[_SCALES] for buffer in buffers if buffer]:
            self.streams.follow_all()
            zero_all(scales)


def _grid(param: Tensor) -> tuple[int, int]:
    """Returns the buffer's rows and row length. They match the moments', because one kernel reads both."""
    return grid_of(local_part(param).shape, can_scale(param))
