"""The update of csrc/update.h, in torch ops."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats.noise import Noise, noise_key
from halfstep.ops.portable.pieces import Piece, pieces_of
from halfstep.ops.rule import Hyper
from halfstep.ops.step.result import StepResult, scalar_dtype, scalar_on
from halfstep.ops.step.target import Target


class PortableUpdate:
    """Updates the targets on one device. It has the calls of `KernelUpdate`."""

    def __init__(self, device: torch.device, targets: Sequence[Target], count: int) -> None:
        self._device, self._targets, self._count = device, targets, count
        self._steps: list[_TensorStep] = []
        self.layer_sums: Tensor | None = None

    def begin(self, grads: Mapping[int, Tensor], hypers: Sequence[Hyper], verdict: StepResult | None) -> None:
        on_device = {
            group: Hyper(**{**vars(hypers[group]), "lr": scalar_on(self._device, hypers[group].lr)})
            for group in dict.fromkeys(target.group for target in self._targets)
        }
        self._steps = [_TensorStep(t, grads[t.index], on_device[t.group], verdict) for t in self._targets]
        layerwise = [step for step in self._steps if step.rule.layer_factor]
        if layerwise:
            sums = [torch.zeros(2, dtype=scalar_dtype(self._device), device=self._device)] * self._count
            for step in layerwise:
                sums[step.target.index] = step.layer_squares()
            self.layer_sums = torch.stack(sums)

    def finish(self) -> None:
        steps, self._steps = self._steps, []
        for step in steps:
            step.apply(None if self.layer_sums is None else self.layer_sums[step.target.index].sqrt())


class _TensorStep:
    def __init__(self, target: Target, grad: Tensor, hyper: Hyper, verdict: StepResult | None) -> None:
        self.target, self.grad, self.hyper = target, grad, hyper
        self.rule, self.storage, _ = target.variant
        self.weight = target.weight
        self.count = target.state["step"] + 1
        self.skipped = None if verdict is None else verdict.skipped.to(grad.device)
        self.factor = None if verdict is None else scalar_on(grad.device, verdict.factor)

    def layer_squares(self) -> Tensor:
        dtype = scalar_dtype(self.grad.device)
        sums = torch.zeros(2, dtype=dtype, device=self.grad.device)
        for _, value, delta, _ in self._deltas():
            squares = torch.stack([value * value, delta * delta])
            sums = sums + torch.where(squares < torch.inf, squares, 0).sum((1, 2), dtype=dtype)
        return sums

    def apply(self, norms: Any) -> None:
        target, form = self.target, self.storage.weight
        key = noise_key(target.noise_seed, self.count) if self.storage.stochastic else None
        factor = self.rule.layer_factor(self.hyper, norms[0], norms[1]) if self.rule.layer_factor else None
        for piece, _, delta, moments in self._deltas():
            noise: Any = None if key is None else Noise(key, target.noise_offset + piece.first, piece.shape)
            delta = delta if factor is None else delta * factor
            dither = noise.bits() if form.stochastic else None
            weight, extra = form.add(piece.read(self.weight), self._read(piece, form.key), delta, dither)
            piece.write(self.weight, weight, self.skipped)
            self._write(piece, form.key, extra)
            self._store_moments(piece, moments, noise)
        step = target.state["step"]
        step.copy_(self.count if self.skipped is None else torch.where(self.skipped, step, self.count))

    def _deltas(self) -> Iterator[tuple[Piece, Tensor, Tensor, list[Tensor]]]:
        form, count = self.storage.weight, self.count.to(scalar_dtype(self.grad.device))
        largest = torch.finfo(torch.promote_types(form.dtype, torch.float32)).max
        for piece in pieces_of(*self.storage.grid(self.weight.shape), self.weight.device):
            value = form.decode(piece.read(self.weight), self._read(piece, form.key))
            grad = piece.read(self.grad).to(value.dtype)
            moments = [
                moment.decode(self._read(piece, moment.key), self._read(piece.of_scales, moment.scale_key))
                for moment in self.storage.moments
            ]
            grad = grad if self.factor is None else grad * self.factor
            # Masks use infinite weights. Decaying a finite stand-in leaves them infinite instead of NaN.
            yield (
                piece,
                value,
                self.rule.delta(self.hyper, count, value.clamp(-largest, largest), grad, moments),
                moments,
            )

    def _store_moments(self, piece: Piece, moments: list[Tensor], noise: Any) -> None:
        pairs = list(zip(self.storage.moments, moments, strict=True))
        if self.storage.scaled:
            # An element whose moments overflowed starts again from zero, so that it cannot spoil its block's scale.
            total: Any = sum(value.sqrt() if form.squared else value for form, value in pairs)
            healthy = total.abs() < torch.inf
        for form, value in pairs:
            value = torch.where(healthy, value, 0) if form.scaled else value
            stored, scales = form.encode(value, noise.bits(form.squared) if form.stochastic else None)
            self._write(piece, form.key, stored)
            self._write(piece.of_scales, form.scale_key, scales)

    def _read(self, piece: Piece, key: str) -> Any:
        tensor = self.target.local(key)
        return None if tensor is None else piece.read(tensor)

    def _write(self, piece: Piece, key: str, values: Tensor | None) -> None:
        if values is not None:
            piece.write(self.target.local(key), values, self.skipped)
