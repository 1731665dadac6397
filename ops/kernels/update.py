"""The update kernels: one table for all the slots on a device, and one launch for each set of formats."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.ops import abi
from halfstep.ops.formats.moments import blocks_in
from halfstep.ops.kernels.lists import SCRATCH_FLOATS, ListKernels
from halfstep.ops.kernels.tables import RowTable, SelectionTable
from halfstep.ops.kernels.tiling import Tiling
from halfstep.ops.rule import Hyper, Rule
from halfstep.ops.runtimes.base import Runtime
from halfstep.ops.runtimes.sources import Program, update_program
from halfstep.ops.step.phases import Step
from halfstep.ops.step.shares import Shares
from halfstep.ops.step.slot import Kind, Slot
from halfstep.ops.tensors import memory

_UPDATE_CHUNKS = 1  # the second kind of chunk in a selection; the norm's is the first
_LINE_ITEMS = SCRATCH_FLOATS + 1
_NO_JUDGING = abi.Judging()
_group = attrgetter("group")


@dataclass(frozen=True)
class Kernels:
    """The backend of one runtime."""

    runtime: Runtime

    @property
    def name(self) -> str:
        return self.runtime.name

    def tables(self, count: int) -> SlotTables:
        return SlotTables(self.runtime, count)


class SlotTables:
    """What one runtime keeps for each of `count` slots."""

    list_type = ListKernels

    def __init__(self, runtime: Runtime, count: int) -> None:
        self.runtime, self.count, self.chunks = runtime, count, [0] * count
        self.lists = self.list_type(runtime, count)
        self.rows = RowTable(runtime, abi.UpdateRow, count)
        self.prepared = memory.empty((count * abi.PREPARED_BYTES // 8,), torch.int64, runtime.device)

    def bind(self, slot: Slot, source: Tensor) -> None:
        """`source` shows what kind of tensor the gradient will be."""
        storage, buffers, weight = slot.storage, slot.buffers(), slot.weight
        extras = [buffers.get(storage.weight.key), buffers[storage.average.key] if storage.average else None]
        state = [*extras, *(buffers.get(moment.key) for moment in storage.moments)]
        scales = [slot.gradient_scales, None, None, None, *(buffers.get(form.scale_key) for form in storage.moments)]
        self.check_devices([tensor for tensor in (weight, *buffers.values(), *scales) if tensor is not None])
        lines, length = slot.grid
        row = abi.UpdateRow(
            numel=weight.numel(),
            line_length=length,
            group=slot.group,
            noise_seed=slot.noise_seed,
            noise_offset=slot.noise_offset,
            step=buffers["step"].data_ptr(),
            grad_layout=self.rows.layout_address(slot.walked(source)),
            weight_layout=0 if slot.has_output else self.rows.layout_address(weight),
            state_layout=next((self.rows.layout_address(tensor) for tensor in state if tensor is not None), 0),
            data=tuple(map(abi.address_of, [None, weight, *state])),
            scales=tuple(map(abi.address_of, scales)),
            whole_numel=slot.param.numel(),
        )
        tiling = None
        if form := storage.factored:
            coded_length = length if storage.gradient.scaled else 0
            floored = bool(slot.rule.factoring and slot.rule.factoring.min_line_share)
            tiling = Tiling.of(
                form.matrices(weight.shape), self.runtime.tile_columns, bool(storage.relative), coded_length, floored
            )
            row.factors, row.whole_rows = tiling.factors, form.matrices(slot.param.shape).rows
            row.row_means, row.column_means = (buffers[key].data_ptr() for key in form.keys)
        self.rows.set(slot.index, row)
        self.lists.bind(slot.index, source, scales=slot.gradient_scales, tiling=tiling)
        self.chunks[slot.index] = -(-lines * blocks_in(length) // self.runtime.update_chunk_blocks)

    def check_devices(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.device != self.runtime.device:
                raise RuntimeError(f"A kernel on {self.runtime.device} cannot be given a tensor on {tensor.device}.")

    def select(self, kinds: Sequence[Kind]) -> KernelUpdate:
        return KernelUpdate(self, kinds)


class _Batch(NamedTuple):
    """The consecutive entries that one kernel takes."""

    rule: Rule
    program: Program
    start: int
    stop: int


class KernelUpdate:
    """The selected slots of one runtime. The `kinds` of one rule are adjacent."""

    def __init__(self, tables: SlotTables, kinds: Sequence[Kind]) -> None:
        self.tables, self._runtime = tables, tables.runtime
        slots = list(itertools.chain.from_iterable(kind.slots for kind in kinds))
        indices = list(itertools.chain.from_iterable(kind.indices for kind in kinds))
        chunks: list[Iterable[int]] = [
            map(counts.__getitem__, indices) for counts in (tables.lists.chunks, tables.chunks)
        ]
        if any(kind.first.storage.factored for kind in kinds):
            tilings = list(map(tables.lists.tilings.get, indices))
            chunks.append([tiling.scratch_floats if tiling else 0 for tiling in tilings])
            chunks.append([tiling.line_items if tiling else 0 for tiling in tilings])
        self.selection = SelectionTable(self._runtime, indices, *chunks)
        ends = itertools.pairwise(itertools.accumulate((len(kind.slots) for kind in kinds), initial=0))
        self._batches = [
            _Batch(kind.first.rule, update_program(kind.first.rule, kind.first.storage), *span)
            for kind, span in zip(kinds, ends, strict=True)
        ]
        self._factored = [
            batch for batch, kind in zip(self._batches, kinds, strict=True) if kind.first.storage.factored
        ]
        self._shared_columns = [
            (slot.index, entry)
            for batch in self._factored
            for entry, slot in enumerate(slots[batch.start : batch.stop], batch.start)
            if slot.shares_columns
        ]
        self._by_rule = []
        for _, run in itertools.groupby(self._batches, attrgetter("rule")):
            first, *rest = run
            joined = first._replace(stop=(rest or [first])[-1].stop)
            self._by_rule.append((joined, set(map(_group, slots[joined.start : joined.stop]))))
        self._args = abi.UpdateArgs(
            selection=self.selection.struct(_UPDATE_CHUNKS),
            chunk_blocks=self._runtime.update_chunk_blocks,
            prepared=tables.prepared.data_ptr(),
        )
        self._buffers, self._judging = [tables.prepared], _NO_JUDGING
        self._layerwise = [batch for batch in self._batches if batch.rule.layerwise]
        if self._layerwise:
            shapes = (self.selection.first_chunks[_UPDATE_CHUNKS][-1], 2), (tables.count, 2)
            partials, self._layer_sums = (memory.zeros(shape, torch.float64, self._runtime.device) for shape in shapes)
            self._args.partials, self._args.sums = partials.data_ptr(), self._layer_sums.data_ptr()
            self._buffers += [partials, self._layer_sums]

    def point(self, step: Step) -> None:
        indices, self._judging = self.selection.indices, _NO_JUDGING
        destinations = list(map(step.destinations.__getitem__, indices)) if step.destinations else []
        self.selection.point_at(list(map(step.sources.__getitem__, indices)), destinations)
        self._runtime.hold(self._buffers)
        self._args.rows = self.tables.rows.send()
        if self._factored:
            self._args.scratch = self.tables.lists.scratch_for(self.selection)

    def square_sums(self, step: Step) -> Tensor:
        return self.tables.lists.square_sums(self.selection)

    def decide(self, step: Step) -> bool:
        lists = self.tables.lists
        step.result, step.sums = lists.decide(self.selection, step.divisor, step.max_norm or 0.0), lists.sums
        return True

    def decide_each(self, step: Step, shares: Shares) -> bool:
        if shares.sums.device != self._runtime.device:
            return False
        shard_sum, partials = step.selection.shard_sum, None
        if shard_sum is None:
            partials = self.tables.lists.partial_sums(self.selection)
        else:
            shares.note(shard_sum(self.square_sums(step)))
        self._runtime.hold([shares.scale, shares.limits, shares.sums, shares.skipped, shares.factors])
        self._judging = abi.Judging(
            shares.limits.data_ptr(), partials, shares.sums.data_ptr(), abi.scalar(shares.scale)
        )
        return True

    def prepare(self, step: Step) -> None:
        """Counts the step and works out its coefficients."""
        device = self._runtime.device
        args = abi.PrepareArgs(self._args.rows, prepared=self._args.prepared, judging=self._judging)
        args.counts, args.noise_salt = step.counts, step.noise_salt
        if step.correction is not None:
            skipped, factor = step.correction
            skipped, factor = skipped.to(device), None if factor is None else factor.to(device, torch.float64)
            args.skipped, args.factor, args.per_slot = skipped.data_ptr(), abi.address_of(factor), skipped.dim()
        for batch, groups in self._by_rule:
            args.selection = self.selection.struct(0, batch.start, batch.stop)
            self._prepare_rule(args, batch, groups, step.hypers)
            step.counted.append(self.selection.indices[batch.start : batch.stop])

    def fold_factors(self, step: Step) -> dict[int, Tensor]:
        lists = self.tables.lists
        if self._factored and not step.measured:
            lists.measure_factored(self.selection, [(batch.start, batch.stop) for batch in self._factored])
        step.moved += [self.selection.indices[batch.start : batch.stop] for batch in self._factored]
        self._launch_over_lines("fold_factors")
        norms = {}
        for index, entry in self._shared_columns:
            start = self.selection.first_chunks[SCRATCH_FLOATS][entry]
            norms[index] = lists.scratch[start : start + lists.tilings[index].factors.columns]
        return norms

    def advance_factors(self, step: Step) -> None:
        self._launch_over_lines("advance_factors")

    def layer_squares(self, step: Step) -> Tensor | None:
        """The squared norms of each slot's weight and update. The caller may replace them before `update`."""
        if not self._layerwise:
            return None
        if step.selection.shard_sum is not None:
            self._layer_sums.zero_()  # the last step left the other updates' sums there
        for batch in self._layerwise:
            self._launch(batch, "layer_squares")
        kernel = self._runtime.kernel(self._layerwise[0].program, "layer_sums")
        self._runtime.launch(kernel, self._args, len(self.selection.indices))
        return self._layer_sums

    def update(self, step: Step) -> None:
        for batch in self._batches:
            if step.updates(batch.rule):
                step.moved.append(self.selection.indices[batch.start : batch.stop])
                self._launch(batch, "update")

    def launch_range(self, batch: _Batch, name: str, first: int, stop: int) -> None:
        """Every pass over the state's elements comes here, with some of a batch's work items.

        They walk each tensor in order, and the results do not depend on how the range is cut.
        """
        self._args.first_chunk = first
        self._runtime.launch(self._runtime.kernel(batch.program, name), self._args, stop - first)

    def _launch(self, batch: _Batch, name: str) -> None:
        first_chunks = self.selection.first_chunks[_UPDATE_CHUNKS]
        self.launch_range(batch, name, first_chunks[batch.start], first_chunks[batch.stop])

    def _launch_over_lines(self, name: str) -> None:
        for batch in self._factored:
            args, first_items = abi.UpdateArgs.from_buffer_copy(self._args), self.selection.first_chunks[_LINE_ITEMS]
            args.selection, args.first_chunk = self.selection.struct(_LINE_ITEMS), first_items[batch.start]
            self._runtime.launch(
                self._runtime.kernel(batch.program, name), args, first_items[batch.stop] - args.first_chunk
            )

    def _prepare_rule(self, args: abi.PrepareArgs, batch: _Batch, groups: set[int], hypers: Sequence[Hyper]) -> None:
        names = ("ema_decay", "ema_warmup", *batch.rule.hyperparameters)
        words = ctypes.sizeof(abi.Scalar) // 8 + len(names)
        per_launch = abi.HYPER_WORDS // words
        kernel = self._runtime.kernel(batch.program, "prepare")
        items = -(-(batch.stop - batch.start) // (abi.SUMMING_SLOTS if self._judging.partials else abi.PREPARE_SLOTS))
        for launch, numbers in itertools.groupby(sorted(groups), lambda number: number // per_launch):
            args.first_group, args.group_count = launch * per_launch, per_launch
            rates = {number: abi.readable_on(self._runtime.device, hypers[number].lr) for number in numbers}
            for number, rate in rates.items():
                others = struct.pack(f"{len(names)}d", *(getattr(hypers[number], name) for name in names))
                place = ctypes.addressof(args.hyper) + 8 * words * (number - args.first_group)
                ctypes.memmove(place, bytes(abi.scalar(rate)) + others, 8 * words)
            self._runtime.launch(kernel, args, items)
