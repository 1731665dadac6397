"""The kernels again, for slots of which some have their state or their 8-bit gradient on the host.

Each launch is cut into pieces, and each piece gets rows that point into its bay. The kernels and their work items are
the ordinary ones, so the result is too, bit for bit.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from halfstep.ops import abi
from halfstep.ops.formats.gradients import CODED_GRADIENT
from halfstep.ops.formats.moments import blocks_in
from halfstep.ops.kernels.launch import KernelLaunch
from halfstep.ops.kernels.lists import ListKernels
from halfstep.ops.kernels.tables import SelectionTable
from halfstep.ops.kernels.update import Kernels
from halfstep.ops.offload.pieces import Piece, Span, cut
from halfstep.ops.offload.staging import Staging, Transfer
from halfstep.ops.runtimes.base import Runtime, Table
from halfstep.ops.step.launch import Step
from halfstep.ops.step.slot import Slot
from halfstep.ops.tensors.sharding import local_part

_EXTRA, _AVERAGE, _FIRST_MOMENT = 2, 3, 4  # `Operand` in csrc/tables.h
_ROW_SIZE = ctypes.sizeof(abi.UpdateRow)


class _Operand(NamedTuple):
    key: str | None  # in the state, or None for the gradient
    field: str  # of the row, and then the place in that field
    place: int
    items_for: Callable[[int], int]  # the first n elements of a line
    itemsize: int


class _Lists(ListKernels):
    """Measures gradients, of which the 8-bit ones may be on the host."""

    launch: _Launch  # the one whose step is running

    def measure_range(self, selection: SelectionTable, args: abi.MeasureArgs, first: int, stop: int) -> None:
        self.launch.measure_range(args, first, stop, functools.partial(super().measure_range, selection))


class OffloadingKernels(Kernels):
    list_type = _Lists

    def __init__(self, runtime: Runtime, count: int, staging: Staging) -> None:
        super().__init__(runtime, count)
        self.staging = staging
        self.operands: dict[int, list[_Operand]] = {}  # those on the host

    def bind(self, slot: Slot, source: Tensor) -> None:
        super().bind(slot, source)
        tensors: dict[str | None, Tensor] = {None: source}
        tensors.update(slot.buffers().items())
        self.operands[slot.index] = [each for each in _operands_of(slot) if tensors[each.key].is_cpu]

    def check_devices(self, tensors: Iterable[Tensor | None]) -> None:
        super().check_devices([tensor for tensor in tensors if tensor is not None and not tensor.is_cpu])

    def launch_for(self, kinds: Sequence[Sequence[Slot]]) -> KernelLaunch:
        return _Launch(self, kinds)


class _Launch(KernelLaunch):
    tables: OffloadingKernels

    def __init__(self, tables: OffloadingKernels, kinds: Sequence[Sequence[Slot]]) -> None:
        super().__init__(tables, kinds)
        self._operands = [tables.operands[slot.index] for slot in self.slots]
        self._offloads_gradients = any(each.key is None for operands in self._operands for each in operands)
        self._pieces: dict[tuple[str, int, int], list[Piece]] = {}
        self._codes: list[Tensor] = []

    def point(self, step: Step) -> None:
        if any(self._operands) and self._runtime.is_capturing():
            raise RuntimeError("A step with offload=True cannot be captured in a CUDA graph.")
        super().point(step)
        self.tables.lists.launch = weakref.proxy(self)  # type: ignore[attr-defined]
        if self._offloads_gradients:  # they are lasting buffers, so holding them frees nothing later
            self._codes = list(map(step.sources.__getitem__, self.selection.indices))

    def launch_range(self, batch: Any, name: str, first: int, stop: int) -> None:
        args, writes, launch = self._args, name == "update", super().launch_range

        def spans_of(entry: int, first: int, stop: int) -> list[Span]:
            start, end = (self._place(entry, chunk) for chunk in (first, stop))
            operands = (each for each in self._operands[entry] if writes or each.place != _AVERAGE)
            return [Span(entry, each, start(each.items_for), end(each.items_for), each.itemsize) for each in operands]

        def launch_piece(piece: Piece, bay: int) -> None:
            args.rows = self._rows_for(piece, bay)
            args.selection.sources = self._sources_for(piece, bay) or sources
            launch(batch, name, piece.first, piece.stop)

        rows, sources = args.rows, args.selection.sources
        try:
            self._run(self._cut(name, 1, first, stop, spans_of), writes, launch_piece)
        finally:
            args.rows, args.selection.sources = rows, sources

    def measure_range(
        self, args: abi.MeasureArgs, first: int, stop: int, launch: Callable[[abi.MeasureArgs, int, int], None]
    ) -> None:
        if not self._offloads_gradients:
            return launch(args, first, stop)

        def spans_of(entry: int, first: int, stop: int) -> list[Span]:
            extent = self.tables.lists.extent(self.slots[entry].index, first, stop)
            return [Span(entry, each, *extent, each.itemsize) for each in self._operands[entry] if each.key is None]

        def launch_piece(piece: Piece, bay: int) -> None:
            own = abi.MeasureArgs.from_buffer_copy(args)
            own.list.selection.sources = self._sources_for(piece, bay) or args.list.selection.sources
            launch(own, piece.first, piece.stop)

        self._run(self._cut("measure", 0, first, stop, spans_of), False, launch_piece)

    def _cut(self, name: str, kind: int, first: int, stop: int, spans_of: Any) -> list[Piece]:
        if (name, first, stop) not in self._pieces:
            starts = self.selection.first_chunks[kind]
            entries = [entry for entry in range(len(self.slots)) if first <= starts[entry] < stop]
            self._pieces[name, first, stop] = cut(entries, starts, spans_of, self.tables.staging.bay_size)
        return self._pieces[name, first, stop]

    def _run(self, pieces: list[Piece], writes: bool, launch: Callable[[Piece, int], None]) -> None:
        for piece in pieces:
            if not piece.spans:
                launch(piece, 0)
                continue
            transfers = [
                Transfer(self._host_items(span), offset, writes and span.operand.key is not None)
                for span, offset in piece.spans
            ]
            self.tables.staging.run(transfers, functools.partial(launch, piece))

    def _host_items(self, span: Span) -> Tensor:
        """Looked up each time, so that state which a user clears is freed. `dict.get` does not wait for the copies."""
        key, slot = span.operand.key, self.slots[span.entry]
        tensor = self._codes[span.entry] if key is None else local_part(dict.get(slot.state(), key))
        # Through `.data`, which leaves the version counter to tell of a user's edits.
        return tensor.data.as_strided((span.stop - span.start,), (1,), tensor.storage_offset() + span.start)

    def _place(self, entry: int, chunk: int) -> Callable[[Callable[[int], int]], int]:
        """Where one of an entry's work items starts, in a tensor that has `items_for(n)` items for n elements."""
        lines, length = self.slots[entry].grid
        per_line = blocks_in(length)
        line, block = divmod(min(chunk * self._runtime.update_chunk_blocks, lines * per_line), per_line)
        return lambda items_for: line * items_for(length) + items_for(block * abi.BLOCK_SIZE)

    def _rows_for(self, piece: Piece, bay: int) -> int:
        indices = [self.slots[entry].index for entry in piece.entries]

        def payload() -> bytes:
            rows = {index: self.tables.rows.get(index) for index in indices}
            for span, offset in piece.spans:
                if span.operand.key is not None:
                    row = rows[self.slots[span.entry].index]
                    getattr(row, span.operand.field)[span.operand.place] = piece.base(span, offset, bay)
            return b"".join(bytes(rows.get(index, bytes(_ROW_SIZE))) for index in range(min(rows), max(rows) + 1))

        return self._table(piece, ("rows", bay), payload) - min(indices) * _ROW_SIZE

    def _sources_for(self, piece: Piece, bay: int) -> int | None:
        if not self._offloads_gradients:
            return None
        entries = range(piece.entries[0], piece.entries[-1] + 1)

        def payload() -> bytes:
            addresses = {entry: self._codes[entry].data_ptr() for entry in entries}
            addresses.update(
                {s.entry: piece.base(s, offset, bay) for s, offset in piece.spans if s.operand.key is None}
            )
            return array("Q", addresses.values()).tobytes()

        return self._table(piece, ("sources", bay), payload) - 8 * entries.start

    def _table(self, piece: Piece, key: tuple[str, int], payload: Callable[[], bytes]) -> int:
        if key not in piece.tables:
            contents = payload()
            table = Table(self._runtime, len(contents))
            table.keep_at(contents)
            piece.tables[key] = table
        self._runtime.hold([piece.tables[key].buffer])
        return piece.tables[key].address


def _operands_of(slot: Slot) -> list[_Operand]:
    """Those that have an item for each element or block."""
    storage, operands = slot.storage, []
    if storage.gradient.scaled:
        operands.append(_Operand(None, "", 0, CODED_GRADIENT.stored_length, 1))
    if (weight := storage.weight).key:
        operands.append(_Operand(weight.key, "data", _EXTRA, weight.stored_length, weight.extra_dtype.itemsize))
    if storage.average:
        operands.append(_Operand(storage.average.key, "data", _AVERAGE, int, storage.average.dtype.itemsize))
    for place, form in enumerate(storage.moments, _FIRST_MOMENT):
        if form is not storage.factored:
            operands.append(_Operand(form.key, "data", place, form.stored_length, form.dtype.itemsize))
        if form.scaled:
            operands.append(_Operand(form.scale_key, "scales", place, blocks_in, 4))
    return operands
