"""The kernels' calls for some slots. Their arguments are recorded once, so a bucket costs the host little."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from halfstep.ops import abi
from halfstep.ops.kernels.lists import SCRATCH_FLOATS, ListKernels
from halfstep.ops.kernels.tables import RowTable, SelectionTable
from halfstep.ops.rule import Rule, TwoStageRule
from halfstep.ops.runtimes.base import Runtime
from halfstep.ops.runtimes.sources import Program, update_program
from halfstep.ops.step.launch import Step
from halfstep.ops.step.result import Total
from halfstep.ops.step.shares import Shares
from halfstep.ops.step.slot import Slot
from halfstep.ops.tensors import memory

_UPDATE_CHUNKS = 1  # the second kind of chunk in a selection; the norm's is the first
_LINE_ITEMS = SCRATCH_FLOATS + 1


class Tables(Protocol):
    """What one runtime keeps for the slots of a plan."""

    runtime: Runtime
    count: int
    chunks: list[int]
    lists: ListKernels
    rows: RowTable
    prepared: Tensor
    groups: dict[Rule, set[int]]


class Batch(NamedTuple):
    """The consecutive entries that one kernel takes."""

    rule: Rule
    program: Program
    start: int
    stop: int


class KernelLaunch:
    """The selected slots of one runtime. The `kinds` of one rule are adjacent."""

    def __init__(self, tables: Tables, kinds: Sequence[Sequence[Slot]]) -> None:
        self.tables = tables
        self.slots = list(itertools.chain.from_iterable(kinds))
        self._runtime = tables.runtime
        ends = itertools.pairwise(itertools.accumulate(map(len, kinds), initial=0))
        self._batches = [
            Batch(kind[0].rule, update_program(kind[0].rule, kind[0].storage), *span)
            for kind, span in zip(kinds, ends, strict=True)
        ]
        self._factored = [batch for batch in self._batches if self.slots[batch.start].storage.factored]
        self._layerwise = [batch for batch in self._batches if batch.rule.layerwise]
        self.selection = self._selection_table()
        self._shared_columns = [
            (slot.index, entry)
            for batch in self._factored
            for entry, slot in enumerate(self.slots[batch.start : batch.stop], batch.start)
            if slot.shares_columns
        ]
        self._by_rule = []
        for _, run in itertools.groupby(self._batches, attrgetter("rule")):
            batches = list(run)
            entries = self.selection.struct(0, batches[0].start, batches[-1].stop)
            kernel = self._runtime.kernel(batches[0].program, "prepare")
            self._by_rule.append((batches[0].rule, self.slots[batches[0].start].kind[:2], entries, kernel))
        self._args = abi.UpdateArgs(
            selection=self.selection.struct(_UPDATE_CHUNKS),
            chunk_blocks=self._runtime.update_chunk_blocks,
            prepared=tables.prepared.data_ptr(),
        )
        self._buffers = [tables.prepared]
        if self._layerwise:
            chunks = self.selection.first_chunks[_UPDATE_CHUNKS][-1]
            partials = memory.zeros((chunks, 2), torch.float64, self._runtime.device)
            self._layer_sums = memory.zeros((tables.count, 2), torch.float64, self._runtime.device)
            self._args.partials = partials.data_ptr()
            self._args.sums = self._layer_sums.data_ptr()
            self._buffers += [partials, self._layer_sums]
        self._kernels: dict[tuple[int, str], Any] = {}
        self._recorded_for: object = None
        self._judges = False  # whether `prepare` is to clip by shares
        self._partials: int | None = None  # which it must then add up

    def point(self, step: Step) -> None:
        queue = self._runtime.queue()
        if (queue, self.tables.lists.changes) != self._recorded_for:
            self._record()
            self._recorded_for = queue, self.tables.lists.changes
        self._judges = False
        indices = self.selection.indices
        tensors = [step.sources[index] for index in indices]
        if step.destinations:
            tensors += [step.destinations[index] for index in indices]
        self.selection.write_addresses(tensors)

    def square_sums(self, step: Step) -> Tensor:
        return self.tables.lists.square_sums(self.selection, self._measuring)

    def decide(self, step: Step) -> bool:
        step.result = self.tables.lists.decide(self.selection, step.divisor, step.max_norm or 0.0)
        step.sums = self.tables.lists.sums
        return True

    def decide_each(self, shares: Shares, step: Step, shard_sum: Total | None) -> bool:
        if shares.device != self._runtime.device:
            return False
        if shard_sum is None:
            self.tables.lists.measure_range(self.selection, self._measuring, 0, self.selection.first_chunks[0][-1])
            self._partials = self._measuring.partials
        else:
            shares.note(shard_sum(self.square_sums(step)))
            self._partials = None
        self._judges = True
        return True

    def prepare(self, step: Step) -> None:
        partials = self._partials if self._judges else None
        # A correction that no kernel writes is made anew for each bucket.
        recorded = step.recorded if self._judges or step.correction is None else {}
        for rule, number, entries, kernel in self._by_rule:
            key = self.tables, number, self._recorded_for, self._judges
            if key not in recorded:
                recorded[key] = list(self._preparations(step, rule))
            for args, _ in recorded[key]:
                args.selection = entries
                args.judging.partials = partials
                args.noise_salt = step.noise_salt
                items = -(-entries.count // (abi.SUMMING_SLOTS if partials else abi.PREPARE_SLOTS))
                self._runtime.launch(kernel, args, items)

    def fold_factors(self, step: Step) -> dict[int, Tensor]:
        lists = self.tables.lists
        if self._factored and step.sums is None and step.shares is None:
            lists.measure_factored(self.selection, [(batch.start, batch.stop) for batch in self._factored])
        self._launch_over_lines("fold_factors")
        norms = {}
        for index, entry in self._shared_columns:
            start = self.selection.first_chunks[SCRATCH_FLOATS][entry]
            norms[index] = lists.scratch[start : start + lists.tilings[index].factors.columns]
        return norms

    def advance_factors(self, step: Step) -> None:
        self._launch_over_lines("advance_factors")

    def layer_squares(self, step: Step, sharded: bool) -> Tensor | None:
        if not self._layerwise:
            return None
        if sharded:
            self._layer_sums.zero_()  # the last step left the other launches' sums there
        for batch in self._layerwise:
            self._launch(batch, "layer_squares")
        self._runtime.launch(self._kernel(self._layerwise[0], "layer_sums"), self._args, len(self.slots))
        return self._layer_sums

    def update(self, step: Step) -> None:
        for batch in self._batches:
            if step.destinations or not isinstance(batch.rule, TwoStageRule):
                self._launch(batch, "update")

    def launch_range(self, batch: Batch, name: str, first: int, stop: int) -> None:
        """Every pass over the state's elements comes here, with some of a batch's work items.

        They walk each tensor in order, and the results do not depend on how the range is cut.
        """
        self._args.first_chunk = first
        self._runtime.launch(self._kernel(batch, name), self._args, stop - first)

    def _selection_table(self) -> SelectionTable:
        lists = self.tables.lists
        indices = [slot.index for slot in self.slots]
        chunks = [[counts[index] for index in indices] for counts in (lists.chunks, self.tables.chunks)]
        if self._factored:
            tilings = [lists.tilings.get(index) for index in indices]
            chunks.append([tiling.scratch_floats if tiling else 0 for tiling in tilings])
            chunks.append([tiling.line_items if tiling else 0 for tiling in tilings])
        return SelectionTable(self._runtime, indices, *chunks)

    def _record(self) -> None:
        """Uploads the tables, and notes their addresses. Needed again only on another stream, or if one has changed."""
        self.selection.send()
        self._runtime.hold(self._buffers)
        self._args.rows = self.tables.rows.send()
        self._measuring = self.tables.lists.measure_args(self.selection)
        self._args.scratch = self._measuring.list.scratch

    def _kernel(self, batch: Batch, name: str) -> Any:
        key = batch.start, name
        if key not in self._kernels:
            self._kernels[key] = self._runtime.kernel(batch.program, name)
        return self._kernels[key]

    def _launch(self, batch: Batch, name: str) -> None:
        first_chunks = self.selection.first_chunks[_UPDATE_CHUNKS]
        self.launch_range(batch, name, first_chunks[batch.start], first_chunks[batch.stop])

    def _launch_over_lines(self, name: str) -> None:
        for batch in self._factored:
            first_items = self.selection.first_chunks[_LINE_ITEMS]
            args = abi.UpdateArgs.from_buffer_copy(self._args)
            args.selection = self.selection.struct(_LINE_ITEMS)
            args.first_chunk = first_items[batch.start]
            self._runtime.launch(self._kernel(batch, name), args, first_items[batch.stop] - args.first_chunk)

    def _preparations(self, step: Step, rule: Rule) -> Iterable[tuple[abi.PrepareArgs, list[Any]]]:
        """The arguments that are the same for every bucket, each with the tensors that it points to.

        One launch has room for the hyperparameters of only so many groups.
        """
        device = self._runtime.device
        common = abi.PrepareArgs(self._args.rows, prepared=self._args.prepared, counts=step.counts)
        held: list[Any] = []
        if step.correction is not None:
            skipped = step.correction.skipped.to(device)
            factor = step.correction.factor
            factor = None if factor is None else factor.to(device, torch.float64)
            common.skipped = skipped.data_ptr()
            common.factor = abi.address_of(factor)
            common.per_slot = skipped.dim()
            held += [skipped, factor]
        if self._judges:
            shares = step.shares
            assert shares is not None
            common.judging = abi.Judging(
                shares.limits.data_ptr(), None, shares.sums.data_ptr(), abi.scalar(shares.scale)
            )
            self._runtime.hold([shares.scale, shares.limits, shares.sums, shares.skipped, shares.factors])
        names = ("ema_decay", "ema_warmup", *rule.hyperparameters)
        words = ctypes.sizeof(abi.Scalar) // 8 + len(names)
        per_launch = abi.HYPER_WORDS // words
        for launch, numbers in itertools.groupby(sorted(self.tables.groups[rule]), lambda number: number // per_launch):
            args = abi.PrepareArgs.from_buffer_copy(common)
            args.first_group = launch * per_launch
            args.group_count = per_launch
            for number in numbers:
                hyper = step.hypers[number]
                rate = abi.readable_on(device, hyper.lr)
                if isinstance(rate, Tensor):
                    self._runtime.hold([rate])
                    held.append(rate)
                others = struct.pack(f"{len(names)}d", *(getattr(hyper, name) for name in names))
                place = ctypes.addressof(args.hyper) + 8 * words * (number - args.first_group)
                ctypes.memmove(place, bytes(abi.scalar(rate)) + others, 8 * words)
            yield args, held
