"""`gradients="int8"`: backward adds each gradient to an 8-bit buffer and frees it, and the step reads the buffers."""

from __future__ import annotations

import math
from collections.abc import Mapping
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
from halfstep.ops.step.launch import Step
from halfstep.ops.step.plan import Selection
from halfstep.ops.step.slot import Slot, Stage
from halfstep.ops.tensors import memory
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.gradients.hooks import HookedGradients
from halfstep.optimizers.gradients.open_step import OpenStep
from halfstep.optimizers.gradients.planner import Planner, update_stages
from halfstep.optimizers.state.recipe import can_scale
from halfstep.optimizers.state.store import Member, StateStore
from halfstep.torch_compat import zero_all

_SALT_SPACING = 0x2545F491
_CODES = CODED_GRADIENT.key
_SCALES = CODED_GRADIENT.scale_key


def _add(h: Hyper, step: Tensor, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> Tensor:
    moments[0] = moments[0] + grad
    return weight


# Accumulating is an update that has the buffer for its one moment, and no weight.
ACCUMULATE = Rule((Moment(_CODES),), (), _add)


def adding_stage(gradient: MomentFormat) -> Stage:
    return Stage(ACCUMULATE, Storage(gradient, Output(None), (CODED_GRADIENT,)))


class _Adder(Planner):
    """Its slots add each gradient to a buffer of codes and scales. The parameter's step count picks the random bits.

    Offloading moves only the codes: emptying a buffer clears its scales, and the host would have to wait to do that.
    """

    def __init__(self, store: StateStore) -> None:
        super().__init__(store)
        self.buffers: dict[int, dict[str, Tensor]] = {}  # by the id of the parameter

    def slot_for(self, member: Member, source: Tensor) -> Slot:
        param = member.param
        slot = self.new_slot(member, [adding_stage(plain_gradient(source.dtype))], source)
        slot.grid = lines, length = _grid(param)
        device = local_part(param).device
        home = torch.device("cpu") if member.is_offloaded else device
        buffer = self.buffer_of(param)
        self.store.state_for(member)
        if _CODES not in buffer:
            buffer[_SCALES] = memory.zeros((lines, blocks_in(length)), torch.float32, device)
            buffer[_CODES] = memory.zeros(CODED_GRADIENT.stored_shape(slot.grid), torch.int8, home)
        codes = buffer[_CODES]
        if codes.device != home or (home != device and not is_on_host_for(codes, device)):
            self.store.wait_for_copies()
            with self.store.explaining_host_memory():
                buffer[_CODES] = codes.to(home) if home == device else host_copy(codes, device)
        state = slot.state
        slot.state = lambda: {**buffer, "step": dict.get(state() or {}, "step")}
        return slot

    def buffer_of(self, param: Tensor) -> dict[str, Tensor]:
        """Without tensors, if it had none that fit the parameter."""
        buffer = self.buffers.setdefault(id(param), {})
        expected = CODED_GRADIENT.stored_shape(_grid(param)), local_part(param).device
        if _CODES in buffer and (buffer[_CODES].shape, buffer[_SCALES].device) != expected:
            if buffer[_SCALES].any():
                raise RuntimeError("A parameter changed its shape or device while its gradient was waiting in 8 bits.")
            buffer.clear()
        return buffer


class _Applier(Planner):
    """Its slots update each weight from the codes in its buffer."""

    def __init__(self, adder: _Adder) -> None:
        super().__init__(adder.store)
        self._adder = adder

    def slot_for(self, member: Member, source: Tensor) -> Slot:
        buffer = self._adder.buffer_of(member.param)
        slot = self.new_slot(member, update_stages(member, CODED_GRADIENT))
        slot.grid = _grid(member.param)
        slot.gradient_scales = buffer[_SCALES]
        self.store.ready_for_update(member)
        return slot


class Int8Gradients(HookedGradients):
    name = "int8"

    def __init__(self, optimizer: Any, store: StateStore) -> None:
        super().__init__(optimizer, store)
        self._adder = _Adder(store)
        self.planner = _Applier(self._adder)
        self._filled: dict[int, dict[str, Tensor]] = {}  # the buffers that hold a gradient, by position

    def check_idle(self) -> None:
        super().check_idle()
        self.notice_edits()
        if self.open is not None:
            raise RuntimeError(
                "Gradients are waiting in 8 bits. Call step() or zero_grad() before changing `gradients`."
            )

    def forget(self) -> None:
        if self.half_written:
            self.abandon()
        super().forget()
        self._adder.forget()
        self.begin(None)

    def abandon(self) -> None:
        self.worker.cancel()
        self._empty(list(self._filled))
        super().abandon()

    def stages_in_backward(self, param: Tensor) -> list[Stage]:
        return [adding_stage(super().format_for(param))]

    def format_for(self, param: Tensor) -> MomentFormat:
        return CODED_GRADIENT

    def bytes_for(self, param: Tensor, offloaded: bool) -> int:
        lines, length = grid = _grid(param)
        return (0 if offloaded else math.prod(CODED_GRADIENT.stored_shape(grid))) + 4 * lines * blocks_in(length)

    def begin(self, scale: float | Tensor | None) -> None:
        groups = self.store.groups
        self._adder.follow_groups([self.optimizer.recipe_for(group) for group in groups])
        self._adding = Step([Hyper(lr=0.0, ema_decay=0.0, ema_warmup=0.0)] * len(groups), counts=0)

    def lay_out(self, params: list[Tensor]) -> None:
        super().lay_out(params)
        self.begin(None)

    def reenter(self, step: OpenStep, position: int) -> None:
        # Until the pass ends, autograd finds no placeholder. Adding to one is slow, and makes FSDP2's copies block.
        self.uncover(step, [self.places[covered] for covered in step.covered])
        if step.failed and step is self.open:
            self.leave(step)
            raise RuntimeError(
                "The last batch failed half way, and gradients='int8' still holds a part of it. Call zero_grad() on "
                "the optimizer or the model to drop all that it holds, or step() to apply it."
            )
        if position in step.batches:
            self.flush()  # so that a bucket holds one batch, whose number picks the random bits

    def leave(self, step: OpenStep) -> None:
        for position in step.batches.keys() - step.covered:
            self.cover(step, self.places[position])

    def drop(self, step: OpenStep, positions: list[int]) -> None:
        if len(positions) == len(step.batches):
            self.abandon()
            return
        self.check_whole()
        for position in positions:
            del step.batches[position]
            self.places[position].bucket.grads.pop(position, None)
        self._empty([position for position in positions if position in self._filled])

    def consume(self, grads: dict[int, Tensor], batch: int) -> None:
        # The step count and the number of the batch pick the random bits, so a resumed run draws the same ones.
        self._adding.noise_salt = batch * _SALT_SPACING
        selection = self.select(self._adder, self._adding, self._adder.local_parts(grads), grads)
        self.begin_writing()
        for position in grads:
            self._filled[position] = self._adder.buffers[id(self.params[position])]
        phases.update(selection, self._adding)
        self._adding.sources = {}

    def step(self, scale: float | Tensor | None) -> Step:
        with self.lock:
            step = self.new_step(scale)
            self.drain(self.resume(scale))
            self.update_all(step, {position: self._filled[position][_CODES] for position in sorted(self._filled)}, {})
            self.abandon()
            return step

    def select(
        self, planner: Planner, step: Step, sources: Mapping[int, Tensor], grads: Mapping[int, Tensor]
    ) -> Selection:
        selection = super().select(planner, step, sources, grads)
        if selection.any_portable:  # torch ops copy by themselves, what kernels may have written
            self.store.wait_for_copies()
        return selection

    def _empty(self, positions: list[int]) -> None:
        if positions:
            self.streams.follow_all()
            zero_all([self._filled[position][_SCALES] for position in positions])
        for position in positions:
            del self._filled[position]


def _grid(param: Tensor) -> tuple[int, int]:
    """Returns the buffer's rows and row length. They match the moments', because one kernel reads both."""
    return grid_of(local_part(param).shape, can_scale(param))
