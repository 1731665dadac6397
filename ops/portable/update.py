"""The update of csrc/update.h, in torch ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats.average import warming_decay
from halfstep.ops.formats.factored import FactoredMoment, stored_divisor
from halfstep.ops.formats.gradients import CodedGradient
from halfstep.ops.formats.moments import MomentFormat, RelativeMoment, ScaledMoment, blocks_in
from halfstep.ops.formats.noise import Noise, noise_key
from halfstep.ops.formats.rounding import widen
from halfstep.ops.formats.weights import KahanWeight
from halfstep.ops.portable.factored import FactorStep
from halfstep.ops.portable.lists import square_sums
from halfstep.ops.portable.pieces import Piece, pieces_of
from halfstep.ops.rule import Hyper, TwoStageRule
from halfstep.ops.step.launch import Step
from halfstep.ops.step.result import Total, scalar_dtype, scalar_on
from halfstep.ops.step.shares import Shares
from halfstep.ops.step.slot import Slot
from halfstep.ops.tensors.layout import refuse_released
from halfstep.ops.tracing.rules import trace_of


@dataclass(eq=False)
class Portable:
    """The backend of torch ops on one device, for `count` slots."""

    device: torch.device
    count: int
    name = "portable"

    def bind(self, slot: Slot, source: Tensor) -> None:
        """Torch ops find their tensors anew at each step."""

    def launch_for(self, kinds: Sequence[Sequence[Slot]]) -> PortableLaunch:
        return PortableLaunch(self.device, [slot for kind in kinds for slot in kind], self.count)


class PortableLaunch:
    """The selected slots on one device."""

    def __init__(self, device: torch.device, slots: Sequence[Slot], count: int) -> None:
        self._device, self.slots, self._count = device, slots, count
        self._layer_sums: Tensor | None = None
        self._factors: dict[int, FactorStep] = {}

    def point(self, step: Step) -> None:
        refuse_released(step.sources[slot.index] for slot in self.slots)

    def square_sums(self, step: Step) -> Tensor:
        grads = {slot.index: (step.sources[slot.index], slot.gradient_scales) for slot in self.slots}
        return square_sums(grads, self._count, self._device)

    def decide(self, step: Step) -> bool:
        return False

    def decide_each(self, shares: Shares, step: Step, shard_sum: Total | None) -> bool:
        return False

    def prepare(self, step: Step) -> None:
        """Each tensor works out its own coefficients."""

    def fold_factors(self, step: Step) -> dict[int, Tensor]:
        factored = [slot for slot in self.slots if slot.storage.factored]
        self._factors = {each.slot.index: each.measure_lines() for each in self._tensor_steps(factored, step)}
        norms = {slot: self._factors[slot.index].fold() for slot in factored}
        return {slot.index: norm for slot, norm in norms.items() if slot.shares_columns}

    def advance_factors(self, step: Step) -> None:
        for each in self._tensor_steps([slot for slot in self.slots if slot.storage.factored], step):
            assert each.rule.factoring is not None
            each.factors.advance(*each.rule.factoring.averaging(*each.numbers()), each.skipped)

    def layer_squares(self, step: Step, sharded: bool) -> Tensor | None:
        layerwise = [slot for slot in self.slots if slot.rule.layerwise]
        if layerwise:
            sums = [torch.zeros(2, dtype=scalar_dtype(self._device), device=self._device)] * self._count
            for tensor_step in self._tensor_steps(layerwise, step):
                sums[tensor_step.slot.index] = tensor_step.layer_squares()
            self._layer_sums = torch.stack(sums)
        return self._layer_sums

    def update(self, step: Step) -> None:
        sums, self._layer_sums = self._layer_sums, None
        slots = [slot for slot in self.slots if step.destinations or not isinstance(slot.rule, TwoStageRule)]
        for tensor_step in self._tensor_steps(slots, step):
            tensor_step.apply(None if sums is None else sums[tensor_step.slot.index].sqrt())
        self._factors = {}

    def _tensor_steps(self, slots: Sequence[Slot], step: Step) -> Iterator[_TensorStep]:
        groups = dict.fromkeys(slot.group for slot in slots)
        rates = {group: scalar_on(self._device, step.hypers[group].lr) for group in groups}
        for slot in slots:
            numbers = {
                **vars(step.hypers[slot.group]),
                "lr": rates[slot.group],
                "factored": bool(slot.storage.factored),
            }
            yield _TensorStep(slot, step, Hyper(**numbers), self._factors.get(slot.index))


class _TensorStep:
    def __init__(self, slot: Slot, step: Step, hyper: Hyper, factors: Any) -> None:
        self.factors: FactorStep = factors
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
            self.skipped = skipped.to(self.weight.device)  # type: ignore[union-attr]
            self.factor = None if factor is None else scalar_on(self.weight.device, factor)

    def measure_lines(self) -> FactorStep:
        form = self.storage.factored
        assert form is not None
        factors = FactorStep(form, self.buffers, form.matrices(self.weight.shape), form.matrices(self.slot.param.shape))
        for piece in pieces_of(*self.slot.grid, self.weight.device):
            factors.include(piece, self._gradient(piece))
        return factors

    def layer_squares(self) -> Tensor:
        dtype = scalar_dtype(self.weight.device)
        sums = torch.zeros(2, dtype=dtype, device=self.weight.device)
        for _, value, delta, _ in self._deltas(self.rule.direction or self.rule.delta):
            squares = torch.stack([value * value, delta * delta])
            sums = sums + torch.where(squares < torch.inf, squares, 0).sum((1, 2), dtype=dtype)
        return sums

    def apply(self, norms: Any) -> None:
        key = noise_key(self.noise_seed, self.count) if self.storage.stochastic else None
        factor = self.rule.layer_factor(self.numbers()[0], *norms.clone()) if self.rule.layer_factor else None
        if self.rule.direction:
            self.hyper.weight_rms, self.hyper.direction_rms = norms / math.sqrt(max(self.slot.param.numel(), 1))
        for piece, value, delta, moments in self._deltas(self.rule.delta):
            noise = None if key is None else Noise(key, self.slot.noise_offset + piece.first, piece.shape)
            delta = delta if factor is None else delta * factor
            if not self.slot.has_output:
                self._move_weight(piece, value, delta, noise)
            elif self.output is not None:
                piece.write(self.output, delta)
            self._store_moments(piece, moments, noise)
        step = self.buffers["step"]
        step.copy_(self.count if self.skipped is None else torch.where(self.skipped, step, self.count))

    def _deltas(self, formula: Callable[..., Tensor]) -> Iterator[tuple[Piece, Tensor, Tensor, list[Tensor]]]:
        form = self.storage.weight
        trace = trace_of(self.rule)
        # A formula that cannot be traced may look beyond one element, so it gets the whole tensor.
        for piece in pieces_of(*self.slot.grid, self.weight.device, whole=trace is None):
            grad = self._gradient(piece)
            moments = self._moments(piece)
            if trace is None or trace.needs_copies:
                grad = grad.clone()
                moments = [moment.clone() for moment in moments]
            if self.slot.has_output:
                value = torch.zeros_like(grad)
            else:
                value = form.decode(piece.read(self.weight), self._read(piece.stored_as(form.stored_length), form.key))
            # Masks use infinite weights. Decaying a finite stand-in leaves them infinite instead of NaN.
            largest = torch.finfo(grad.dtype).max
            call = formula if trace else functools.partial(self._in_own_shape, formula)
            yield piece, value, call(*self.numbers(), value.clamp(-largest, largest), grad, moments), moments

    def numbers(self) -> tuple[Hyper, Tensor]:
        """Copies of the hyperparameters and of the step count, which a rule's function is free to change."""
        values = {name: v.clone() if isinstance(v, Tensor) else v for name, v in vars(self.hyper).items()}
        return Hyper(**values), self.count.to(scalar_dtype(self.weight.device))

    def _in_own_shape(self, formula: Any, h: Hyper, step: Tensor, weight: Tensor, grad: Tensor, moments: Any) -> Tensor:
        """Calls the formula on tensors of the parameter's shape, in place of these matrices."""
        order = self.slot.order or ()

        def shaped(matrix: Tensor) -> Tensor:
            return matrix.reshape(self.weight.shape).movedim(tuple(range(len(order))), order)

        own_grad = shaped(grad)
        own_moments = [shaped(moment) for moment in moments]
        delta = formula(h, step, shaped(weight), own_grad, own_moments)
        matrices = [self.slot.walked(each.expand_as(own_grad)).reshape_as(grad) for each in (delta, *own_moments)]
        moments[:] = matrices[1:]
        return matrices[0]

    def _gradient(self, piece: Piece) -> Tensor:
        grad = _decoded(self.storage.gradient, piece, self.grad, self.slot.gradient_scales)
        grad = grad.double() if self.weight.dtype == torch.float64 else grad.float()
        return grad if self.factor is None else grad * self.factor

    def _moments(self, piece: Piece) -> list[Tensor]:
        moments = [
            self._factored_roots(piece, form)
            if isinstance(form, FactoredMoment)
            else _decoded(form, piece, self.buffers[form.key], self.buffers.get(form.scale_key))
            for form in self.storage.moments
        ]
        for position, form in enumerate(self.storage.moments):
            if isinstance(form, RelativeMoment):
                is_factored = isinstance(form.divisor, FactoredMoment)
                root = self._old_roots(piece, form) if is_factored else moments[form.divisor_position].sqrt()
                moments[position] = moments[position] * root
        return moments

    def _has_floor(self, form: MomentFormat) -> bool:
        return isinstance(form, FactoredMoment) and self.rule.factoring is not None and self.rule.factoring.floored

    def _factored_roots(self, piece: Piece, form: FactoredMoment) -> Tensor:
        roots = self.factors.roots(piece, old=False)
        return torch.maximum(roots, self.factors.floors(piece, old=False)) if self._has_floor(form) else roots

    def _old_roots(self, piece: Piece, form: RelativeMoment) -> Tensor:
        scales = self._read(piece.stored_as(blocks_in), form.scale_key)
        return stored_divisor(self.factors.roots(piece, old=True), self.factors.floors(piece, old=True), scales)

    def _move_weight(self, piece: Piece, value: Tensor, delta: Tensor, noise: Any) -> None:
        form, average = self.storage.weight, self.storage.average
        dither, extra_piece = noise.bits() if form.stochastic else None, piece.stored_as(form.stored_length)
        if isinstance(form, KahanWeight):
            weight, extra = form.add(piece.read(self.weight), self._read(extra_piece, form.key), delta, dither)
        else:
            weight, extra = form.encode(value + delta, dither)
        if average:
            after, stored, decay = form.decode(weight, extra), self._read(piece, average.key), self.hyper.ema_decay
            if self.hyper.ema_warmup:
                decay = warming_decay(decay, self.count.to(scalar_dtype(weight.device)) + (self.hyper.ema_warmup - 1))
            self._write(piece, average.key, average.follow(stored, value, after, decay, noise.bits(True)))
        piece.write(self.weight, weight, self.skipped)
        self._write(extra_piece, form.key, extra)

    def _store_moments(self, piece: Piece, moments: list[Tensor], noise: Any) -> None:
        forms = self.storage.moments
        held = [
            value.sqrt() if form.scaled and form.squared else value for form, value in zip(forms, moments, strict=True)
        ]
        for position, form in enumerate(forms):
            if isinstance(form, RelativeMoment):
                held[position] = self._ratio(form, held[position], held[form.divisor_position])
        if self.storage.scaled:
            # An element whose moments overflowed starts again from zero, so that it cannot spoil its block's scale.
            healthy = sum(held[1:], held[0]).abs() < torch.inf
        for form, value in zip(forms, held, strict=True):
            if isinstance(form, FactoredMoment):
                continue
            dither = noise.bits(form.squared) if form.stochastic else None
            if isinstance(form, RelativeMoment) and self._has_floor(form.divisor):
                stored, scales = form.encode_finite(torch.where(healthy, -value, 0), dither)
                scales = -scales  # which marks the floor
            elif isinstance(form, ScaledMoment) and not isinstance(form, CodedGradient):
                stored, scales = form.encode_finite(torch.where(healthy, value, 0), dither)
            else:
                stored, scales = form.encode(value, dither)
            self._write(piece.stored_as(form.stored_length), form.key, stored)
            self._write(piece.stored_as(blocks_in), form.scale_key, scales)

    def _ratio(self, form: RelativeMoment, value: Tensor, divisor: Tensor) -> Tensor:
        """A scaled or factored `divisor` is a root already."""
        is_factored = isinstance(form.divisor, FactoredMoment)
        root = divisor if is_factored or form.divisor.scaled else divisor.sqrt()
        if self.rule.ratio_betas:
            beta1, beta2 = (getattr(self.hyper, name) for name in self.rule.ratio_betas)
            value = form.limited(value, root, (beta1, beta2), self.count.to(scalar_dtype(self.weight.device)))
        return form.ratio(value, root)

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
