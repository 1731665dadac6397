"""The two kinds of table that a kernel reads: lasting rows, and the selection of rows for one launch."""

from __future__ import annotations

import ctypes
import itertools
from array import array
from collections.abc import Iterable, Sequence
from ctypes import Structure
from typing import Any

from torch import Tensor

from halfstep.ops import abi
from halfstep.ops.runtimes.base import Runtime, Table
from halfstep.ops.tensors.layout import addresses_of, layout_of, refuse_released


class RowTable:
    """One row for each of `count` slots, and the layouts of the strided tensors that the rows point to."""

    def __init__(self, runtime: Runtime, row_type: type[Structure], count: int) -> None:
        self._runtime, self._row_type, self._row_size = runtime, row_type, ctypes.sizeof(row_type)
        self._rows = bytearray(self._row_size * count)
        self._table = Table(runtime, len(self._rows))
        self._layouts: dict[tuple[int, ...], Table] = {}
        self._unsent: list[int] = []
        self._in_graph = False

    def layout_address(self, tensor: Tensor) -> int:
        layout = layout_of(tensor)
        if layout and layout not in self._layouts:
            self._layouts[layout] = Table(self._runtime, 8 * len(layout))
        return self._layouts[layout].address if layout else 0

    def get(self, index: int) -> Any:
        """A copy of the row."""
        return self._row_type.from_buffer_copy(self._rows, index * self._row_size)

    def set(self, index: int, row: Structure) -> None:
        if self._in_graph:  # which must go on reading the rows that it was captured with
            self._table, self._in_graph = Table(self._runtime, len(self._rows)), False
            self._unsent = [0, len(self._rows) // self._row_size - 1]
        self._rows[index * self._row_size : (index + 1) * self._row_size] = bytes(row)
        self._unsent.append(index)

    def send(self) -> int:
        """Call before each use. Uploads what has changed, and returns the address of the rows."""
        capturing = self._runtime.is_capturing()
        self._runtime.hold([self._table.buffer, *(table.buffer for table in self._layouts.values())])
        self._in_graph |= capturing
        if self._unsent:
            start, end = min(self._unsent) * self._row_size, (max(self._unsent) + 1) * self._row_size
            self._runtime.upload(self._table.address + start, bytes(self._rows[start:end]))
            for layout, table in self._layouts.items():
                table.keep_at(array("q", layout).tobytes())
            self._unsent = self._unsent if capturing else []
        return self._table.address


class SelectionTable:
    """Some slots, and where their chunks start. Each kind of kernel has its own list in `chunk_counts`."""

    def __init__(self, runtime: Runtime, indices: Sequence[int], *chunk_counts: Iterable[int]) -> None:
        self._runtime, self.indices = runtime, indices
        self.first_chunks = [list(itertools.accumulate(counts, initial=0)) for counts in chunk_counts]
        self._payload = b"".join(array("q", part).tobytes() for part in (indices, *self.first_chunks))
        self._table = Table(runtime, len(self._payload))
        self._addresses = Table(runtime, 16 * len(indices))

    def point_at(self, sources: Sequence[Tensor], destinations: Sequence[Tensor] = ()) -> None:
        """Call before each use, with one tensor of each kind for each slot."""
        self.send()
        self.write_addresses([*sources, *destinations])

    def send(self) -> None:
        self._runtime.hold([self._table.buffer, self._addresses.buffer])
        self._table.keep_at(self._payload)

    def write_addresses(self, tensors: Sequence[Tensor]) -> None:
        """Of the sources, and then of any destinations."""
        addresses = addresses_of(tensors)
        # Without storage an address is 0 plus the view's offset. No allocation lies that low.
        if min(addresses) < 1 << 32:
            refuse_released(tensors)
        self._addresses.write(array("Q", addresses).tobytes())

    def struct(self, kind: int, start: int = 0, stop: int | None = None) -> abi.Selection:
        """The entries from `start` to `stop`, with the chunks of one kind of kernel."""
        count = len(self.indices)
        slots, sources = self._table.address + 8 * start, self._addresses.address + 8 * start
        first_chunks = slots + 8 * (count + kind * (count + 1))
        return abi.Selection(
            (count if stop is None else stop) - start, slots, first_chunks, sources, sources + 8 * count
        )
