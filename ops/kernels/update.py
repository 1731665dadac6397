"""The update kernels: one table for all the targets on a device, and one launch for each set of formats."""

from __future__ import annotations

import ctypes
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats.moments import blocks_in
from halfstep.ops.kernels import abi
from halfstep.ops.kernels.lists import TensorList
from halfstep.ops.kernels.tables import RowTable
from halfstep.ops.rule import Hyper, Rule
from halfstep.ops.runtimes.sources import Program, update_program
from halfstep.ops.step.result import StepResult
from halfstep.ops.step.target import Target, Variant
from halfstep.ops.tensors import memory


@dataclass(frozen=True)
class _Batch:
    """The consecutive chunks that one kernel updates."""

    program: Program
    first_chunk: int
    chunks: int


@dataclass(frozen=True)
class _Section:
    """The consecutive rows of one rule. A row names its group by its position in `groups`."""

    rule: Rule
    groups: list[int]
    first_row: int
    row_count: int
    batches: list[_Batch]


class KernelUpdate:
    """A step is `begin`, then `finish`. In between, the caller may add other ranks' `layer_sums`."""

    def __init__(
        self, gradients: TensorList, targets: Sequence[Target], grads: Mapping[int, Tensor], count: int
    ) -> None:
        self._runtime = runtime = gradients.runtime
        tensors = [tensor for target in targets for tensor in (grads[target.index], target.weight)]
        self._table = RowTable(runtime, abi.UpdateRow, len(targets), tensors)
        self._slots = {index: slot for slot, index in enumerate(gradients.indices)}
        self._rows: list[abi.UpdateRow] = []
        self._chunks = 0
        by_rule: dict[Rule, dict[Variant, list[Target]]] = defaultdict(lambda: defaultdict(list))
        for target in targets:
            by_rule[target.variant.rule][target.variant].append(target)
        self._sections = [self._add_section(rule, variants, grads) for rule, variants in by_rule.items()]
        self._table.fill(self._rows)

        self._prepared = memory.empty((len(targets) * abi.PREPARED_BYTES // 8,), torch.int64, runtime.device)
        self._buffers = [self._table.buffer, self._prepared]
        head = (self._table.address, len(targets), 0, runtime.update_chunk_blocks)
        self._args = abi.UpdateArgs(*head, gradients.addresses.address, self._prepared.data_ptr())
        self.layer_sums: Tensor | None = None
        if any(rule.layer_factor for rule in by_rule):
            partials = memory.zeros((self._chunks, 2), torch.float64, runtime.device)
            self.layer_sums = memory.zeros((count, 2), torch.float64, runtime.device)
            self._args.partials, self._args.sums = partials.data_ptr(), self.layer_sums.data_ptr()
            self._buffers += [partials, self.layer_sums]
        self._verdict: list[Tensor] = []

    def begin(self, grads: object, hypers: Sequence[Hyper], verdict: StepResult | None) -> None:
        """Counts the step and works out its coefficients. The gradients are those that the list points at."""
        runtime, args = self._runtime, self._args
        runtime.hold(self._buffers)
        self._table.send()
        args.skipped = args.factor = None
        if verdict is not None:
            self._verdict = [verdict.skipped.to(runtime.device), verdict.factor.to(runtime.device, torch.float64)]
            args.skipped, args.factor = (tensor.data_ptr() for tensor in self._verdict)
        for section in self._sections:
            self._prepare(section, hypers)
        layerwise = [batch for section in self._sections if section.rule.layer_factor for batch in section.batches]
        for batch in layerwise:
            self._launch(batch, "layer_squares")
        if layerwise:
            runtime.launch(runtime.kernel(layerwise[0].program, "layer_sums"), args, len(self._rows))

    def finish(self) -> None:
        for section in self._sections:
            for batch in section.batches:
                self._launch(batch, "update")

    def _launch(self, batch: _Batch, name: str) -> None:
        self._args.first_chunk = batch.first_chunk
        self._runtime.launch(self._runtime.kernel(batch.program, name), self._args, batch.chunks)

    def _prepare(self, section: _Section, hypers: Sequence[Hyper]) -> None:
        names = section.rule.hyperparameters
        per_launch = abi.HYPER_WORDS // (3 + len(names))
        kernel = self._runtime.kernel(section.batches[0].program, "prepare")
        rows = self._table.address + section.first_row * ctypes.sizeof(abi.UpdateRow)
        prepared = self._prepared.data_ptr() + section.first_row * abi.PREPARED_BYTES
        for first in range(0, len(section.groups), per_launch):
            groups = [hypers[group] for group in section.groups[first : first + per_launch]]
            rates = [abi.readable_on(self._runtime.device, hyper.lr) for hyper in groups]
            words = b"".join(
                bytes(abi.scalar(rate)) + struct.pack(f"{len(names)}d", *(getattr(hyper, name) for name in names))
                for rate, hyper in zip(rates, groups, strict=True)
            )
            args = abi.PrepareArgs(rows, section.row_count, prepared, self._args.skipped, first, len(groups))
            ctypes.memmove(args.hyper, words, len(words))
            self._runtime.launch(kernel, args, -(-section.row_count // abi.PREPARE_ROWS))

    def _add_section(
        self, rule: Rule, variants: Mapping[Variant, list[Target]], grads: Mapping[int, Tensor]
    ) -> _Section:
        first_row, batches = len(self._rows), []
        groups: dict[int, int] = {}
        for variant, targets in variants.items():
            first_chunk = self._chunks
            for target in targets:
                self._add_row(target, grads[target.index], groups.setdefault(target.group, len(groups)))
            batches.append(_Batch(update_program(variant), first_chunk, self._chunks - first_chunk))
        return _Section(rule, list(groups), first_row, len(self._rows) - first_row, batches)

    def _add_row(self, target: Target, grad: Tensor, group: int) -> None:
        storage, weight = target.variant.storage, target.weight
        rows, length = storage.grid(weight.shape)
        chunks = -(-rows * blocks_in(length) // self._runtime.update_chunk_blocks)
        operands: list[Any] = [None, weight, target.local(storage.weight.key)]
        operands += [target.local(moment.key) for moment in storage.moments]
        row = abi.UpdateRow(
            span=abi.Span(self._chunks, chunks, target.index, weight.numel()),
            row_length=length,
            group=group,
            gradient_slot=self._slots[target.index],
            noise_seed=target.noise_seed,
            noise_offset=target.noise_offset,
            step=target.state["step"].data_ptr(),
            grad_layout=self._table.layout_address(grad),
            weight_layout=self._table.layout_address(weight),
            data=tuple(map(abi.address_of, operands)),
            scales=tuple(abi.address_of(target.local(moment.scale_key)) for moment in storage.moments),
        )
        self._rows.append(row)
        self._chunks += chunks
