"""Lays out the rows of a kernel's table."""

from __future__ import annotations

import ctypes
import itertools
from array import array
from collections.abc import Iterable, Sequence
from ctypes import Structure

from torch import Tensor

from halfstep.ops.runtimes.base import Runtime, Table
from halfstep.ops.tensors.layout import layout_of


class RowTable:
    """Rows of one struct, followed by the layouts of the strided `tensors` that they point to."""

    def __init__(self, runtime: Runtime, row_type: type[Structure], count: int, tensors: Iterable[Tensor]) -> None:
        layouts = [layout for layout in dict.fromkeys(map(layout_of, tensors)) if layout]
        self._layout_words = array("q", itertools.chain.from_iterable(layouts)).tobytes()
        rows_size = ctypes.sizeof(row_type) * count
        self._table = Table(runtime, rows_size + len(self._layout_words))
        self.address, self.buffer = self._table.address, self._table.buffer
        starts = itertools.accumulate((8 * len(layout) for layout in layouts), initial=self.address + rows_size)
        self._layout_addresses = dict(zip(layouts, starts, strict=False))
        self._payload = b""

    def layout_address(self, tensor: Tensor) -> int:
        return self._layout_addresses.get(layout_of(tensor), 0)

    def fill(self, rows: Sequence[Structure]) -> None:
        self._payload = b"".join(map(bytes, rows)) + self._layout_words

    def send(self) -> None:
        """Call before each use. Only the first call that is not recorded in a graph costs anything."""
        self._table.keep_at(self._payload)
