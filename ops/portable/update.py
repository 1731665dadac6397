"""The update of csrc/update.h, in torch ops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats.gradients import CodedGradient
from halfstep.ops.formats.moments import MomentFormat, blocks_in
from halfstep.ops.formats.noise import Noise, noise_key
from halfstep.ops.formats.rounding import widen
from halfstep.ops.portable.lists import square_sums
from halfstep.ops.portable.pieces import Piece, pieces_of
from halfstep.ops.rule import Hyper
from halfstep.ops.step.phases import Step
from halfstep.ops.step.result import scalar_dtype, scalar_on
from halfstep.ops.step.shares import Shares
from halfstep.ops.step.slot import Kind, Slot
from halfstep.ops.tensors.layout import refuse_released


@dataclass(frozen=True)
class Portable:
    """The backend of torch ops on one device."""

    device: torch.device
    name = "portable"

    def tables(self, count: int) -> _NoTables:
        return _NoTables(self.device, count)


@dataclass
class _NoTables:
    device: torch.device
    count: int

    def bind(self, slot: Slot, source: Tensor) -> None:
        """Torch ops find their tensors anew at each step."""

    def select(self, kinds: Sequence[Kind]) -> PortableUpdate:
        return PortableUpdate(self.device, [slot for kind in kinds for slot in kind.slots], self.count)


class PortableUpdate:
    """The selected slots on one device."""

    def __init__(self, device: torch.device, slots: Sequence[Slot], count: int) -> None:
        self._device, self.slots, self._count = device, slots, count
        self._layer_sums: Tensor | None = None

    def point(self, step: Step) -> None:
        refuse_released(step.sources[slot.index] for slot in self.slots)

    def square_sums(self, step: Step) -> Tensor:
        grads = {slot.index: (step.sources[slot.index], slot.gradient_scales) for slot in self.slots}
        return square_sums(grads, self._count, step.selection.device)

    def decide(self, step: Step) -> bool:
        return False

    def decide_each(self, step: Step, shares: Shares) -> bool:
        return False

    def prepare(self, step: Step) -> None:
        """Each tensor works out its own coefficients."""

    def layer_squares(self, step: Step) -> Tensor | None:
        layerwise = [slot for slot in self.slots if slot.rule.layer_factor]
        if layerwise:
            sums = [torch.zeros(2, dtype=scalar_dtype(self._device), device=self._device)] * self._count
            for tensor_step in self._tensor_steps(layerwise, step):
                sums[tensor_step.slot.index] = tensor_step.layer_squares()
            self._layer_sums = torch.stack(sums)
        return self._layer_sums

    def update(self, step: Step) -> None:
        sums, self._layer_sums = self._layer_sums, None
        for tensor_step in self._tensor_steps([slot for slot in self.slots if step.updates(slot.rule)], step):
            step.moved.append([tensor_step.slot.index])
            tensor_step.apply(None if sums is None else sums[tensor_step.slot.index].sqrt())

    def _tensor_steps(self, slots: Sequence[Slot], step: Step) -> Iterator[_TensorStep]:
        groups = dict.fromkeys(slot.group for slot in slots)
        rates = {group: scalar_on(self._device, step.hypers[group].lr) for group in groups}
        for slot in slots:
            numbers = {**vars(step.hypers[slot.group]), "lr": rates[slot.group], "coarse_moments": slot.storage.coarse}
            yield _TensorStep(slot, step, Hyper(**numbers))


class _TensorStep:
    def __init__(self, slot: Slot, step: Step, hyper: Hyper) -> None:
        self.slot, self.hyper, self.rule, self.storage = slot, hyper, slot.rule, slot.storage
        self.grad, self.weight, self.buffers = slot.walked(step.sources[slot.index]), slot.weight, slot.buffers()
        self.output = step.destinations[slot.index] if step.destinations else None
        self.count = self.buffers["step"] + step.counts
        self.noise_seed = slot.noise_seed + step.noise_salt
        self.skipped = self.factor = None
        if step.correction is not None:
            skipped, factor = (
                part[slot.index] if part is not None and part.dim() else part for part in step.correction
            )
            self.skipped = skipped.to(self.grad.device)  # type: ignore[union-attr]
            self.factor = None if factor is None else scalar_on(self.grad.device, factor)

    def layer_squares(self) -> Tensor:
        dtype = scalar_dtype(self.grad.device)
        sums = torch.zeros(2, dtype=dtype, device=self.grad.device)
        for _, value, delta, _ in self._deltas():
            squares = torch.stack([value * value, delta * delta])
            sums = sums + torch.where(squares < torch.inf, squares, 0).sum((1, 2), dtype=dtype)
        return sums

    def apply(self, norms: Any) -> None:
        key = noise_key(self.noise_seed, self.count) if self.storage.stochastic else None
        factor = self.rule.layer_factor(self.hyper, norms[0], norms[1]) if self.rule.layer_factor else None
        for piece, value, delta, moments in self._deltas():
            noise = None if key is None else Noise(key, self.slot.noise_offset + piece.first, piece.shape)
            delta = delta if factor is None else delta * factor
            if not self.slot.has_output:
                self._move_weight(piece, value, delta, noise)
            elif self.output is not None:
                piece.write(self.output, delta)
            self._store_moments(piece, moments, noise)
        step = self.buffers["step"]
        step.copy_(self.count if self.skipped is None else torch.where(self.skipped, step, self.count))

    def _deltas(self) -> Iterator[tuple[Piece, Tensor, Tensor, list[Tensor]]]:
        form, count = self.storage.weight, self.count.to(scalar_dtype(self.grad.device))
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        largest = torch.finfo(dtype).max
        for piece in pieces_of(*self.slot.grid, self.weight.device):
            grad = _decoded(self.storage.gradient, piece, self.grad, self.slot.gradient_scales).to(dtype)
            grad = grad if self.factor is None else grad * self.factor
            if self.slot.has_output:
                value = torch.zeros_like(grad)
            else:
                value = form.decode(piece.read(self.weight), self._read(piece, form.key))
            moments = [
                _decoded(moment, piece, self.buffers[moment.key], self.buffers.get(moment.scale_key))
                for moment in self.storage.moments
            ]
            # Masks use infinite weights. Decaying a finite stand-in leaves them infinite instead of NaN.
            delta = self.rule.delta(self.hyper, count, value.clamp(-largest, largest), grad, moments)
            yield piece, value, delta, moments

    def _move_weight(self, piece: Piece, value: Tensor, delta: Tensor, noise: Any) -> None:
        form, average = self.storage.weight, self.storage.average
        dither = noise.bits() if form.stochastic else None
        weight, extra = form.add(piece.read(self.weight), self._read(piece, form.key), delta, dither)
        if average:
            after, stored, decay = form.decode(weight, extra), self._read(piece, average.key), self.hyper.ema_decay
            self._write(piece, average.key, average.follow(stored, value, after, decay, noise.bits(True)))
        piece.write(self.weight, weight, self.skipped)
        self._write(piece, form.key, extra)

    def _store_moments(self, piece: Piece, moments: list[Tensor], noise: Any) -> None:
        pairs = list(zip(self.storage.moments, moments, strict=True))
        if self.storage.scaled:
            # An element whose moments overflowed starts again from zero, so that it cannot spoil its block's scale.
            total: Any = sum(value.sqrt() if form.squared else value for form, value in pairs)
            healthy = total.abs() < torch.inf
        for form, value in pairs:
            if form.scaled and not isinstance(form, CodedGradient):
                value = torch.where(healthy, value, 0)
            stored, scales = form.encode(value, noise.bits(form.squared) if form.stochastic else None)
            self._write(piece.stored_as(form.stored_length), form.key, stored)
            self._write(piece.stored_as(blocks_in), form.scale_key, scales)

    def _read(self, piece: Piece, key: str) -> Any:
        return piece.read(self.buffers[key]) if key else None

    def _write(self, piece: Piece, key: str, values: Tensor | None) -> None:
        if values is not None:
            piece.write(self.buffers[key], values, self.skipped)


def _decoded(form: MomentFormat, piece: Piece, stored: Tensor, scales: Any) -> Tensor:
    if not form.scaled:
        return widen(piece.read(stored))
    value = form.decode(piece.stored_as(form.stored_length).read(stored), piece.stored_as(blocks_in).read(scales))
    return value[:, : piece.shape[1]]
