"""The kernels over a plain list of tensors: the norm, and copy-cast-scale."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from halfstep.ops import abi
from halfstep.ops.kernels.tables import RowTable, SelectionTable
from halfstep.ops.kernels.tiling import Tiling
from halfstep.ops.runtimes.base import Runtime
from halfstep.ops.runtimes.sources import LISTS
from halfstep.ops.step.result import StepResult
from halfstep.ops.tensors import memory
from halfstep.ops.tensors.layout import addresses_of, memory_order

# In a selection with factored moments, the list of chunks that counts each slot's scratch space.
SCRATCH_FLOATS = 2


class ListKernels:
    """A row for each of `count` tensors. It serves any later tensor of the same dtype, shape and strides.

    Each call takes a selection whose first kind of chunk is counted by `chunks`.
    """

    def __init__(self, runtime: Runtime, count: int, chunk_elements: int | None = None) -> None:
        self.runtime, self.chunks = runtime, [0] * count
        self._chunk_elements = chunk_elements or runtime.list_chunk_elements
        self.changes = 0  # of the rows and the buffers, after which recorded arguments are stale
        self.tilings: dict[int, Tiling] = {}
        self._numels = [0] * count
        self.scratch = memory.empty((0,), torch.float32, runtime.device)
        self._rows = RowTable(runtime, abi.ListRow, count)
        self._partials = memory.empty((1,), torch.float64, runtime.device)
        self.sums = memory.zeros((count,), torch.float64, runtime.device)

    def bind(
        self,
        index: int,
        source: Tensor,
        destination: Tensor | None = None,
        scales: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> None:
        """With `scales`, the source holds gradient codes. With a `tiling`, its rows and columns are measured too."""
        ends = [source] if destination is None else [source, destination]
        order = None if tiling else memory_order(source)
        if order and all((end.shape, end.stride()) == (source.shape, source.stride()) for end in ends):
            ends = [end.permute(order) for end in ends]
        dtypes = [abi.DTYPE_CODES[end.dtype] if scales is None else abi.GRADIENT_CODES for end in ends]
        layouts = list(map(self._rows.layout_address, ends))
        row = abi.ListRow(source.numel(), dtypes[0], layouts[0], abi.address_of(scales), dtypes[-1], layouts[-1])
        self.tilings.pop(index, None)
        if tiling:
            row.line_length, row.factors, self.tilings[index] = tiling.line_length, tiling.factors, tiling
        self._rows.set(index, row)
        self.changes += 1
        self._numels[index] = source.numel()
        self.chunks[index] = tiling.tiles if tiling else -(-source.numel() // self._chunk_elements)

    def extent(self, index: int, first: int, stop: int) -> tuple[int, int]:
        """The items of a source among which its chunks from `first` to `stop` lie. Both count from its start."""
        if index in self.tilings:
            return self.tilings[index].extent(first, stop)
        return first * self._chunk_elements, min(stop * self._chunk_elements, self._numels[index])

    def scratch_for(self, selection: SelectionTable) -> abi.Scratch:
        """All selections share the memory, so what a step leaves there lasts only until the next is measured."""
        if len(selection.first_chunks) <= SCRATCH_FLOATS:
            return abi.Scratch()
        if len(self.scratch) < (floats := selection.first_chunks[SCRATCH_FLOATS][-1]):
            self.scratch = memory.zeros((floats,), torch.float32, self.runtime.device)
            self.changes += 1
        self.runtime.hold([self.scratch])
        return abi.Scratch(self.scratch.data_ptr(), selection.struct(SCRATCH_FLOATS).first_chunks)

    def measure_factored(self, selection: SelectionTable, spans: Iterable[tuple[int, int]]) -> None:
        """For a step that takes no norm: only the rows and columns of the entries in these spans."""
        args = self.measure_args(selection)
        first_chunks = selection.first_chunks[0]
        for start, stop in spans:
            self.measure_range(selection, args, first_chunks[start], first_chunks[stop])

    def measure_range(self, selection: SelectionTable, args: abi.MeasureArgs, first: int, stop: int) -> None:
        """Every pass of the norm over the sources comes here. Its results do not depend on how the range is cut."""
        args.list.first_chunk = first
        self.runtime.launch(self._measure_kernel, args, stop - first)

    def square_sums(self, selection: SelectionTable, recorded: abi.MeasureArgs | None = None) -> Tensor:
        """One for each of the `count` tensors: zero for those that are not selected."""
        self.sums.zero_()
        self._measure(selection, recorded or self.measure_args(selection))
        return self.sums

    def decide(self, selection: SelectionTable, scale: float | Tensor, max_norm: float) -> StepResult:
        """The result of a step whose gradients are all in this selection."""
        device = self.runtime.device
        dtypes = (torch.float64, torch.bool, torch.float32, torch.int64)
        factor, skipped, norm, first_bad = outputs = [memory.empty((), dtype, device) for dtype in dtypes]
        scale = abi.readable_on(device, scale)
        args = self.measure_args(selection)
        args.scale = abi.scalar(scale)
        args.max_norm = max_norm
        args.factor, args.skipped, args.grad_norm, args.first_bad = addresses_of(outputs)
        self._measure(selection, args)
        return StepResult(norm, skipped, first_bad, factor)

    def measure_args(self, selection: SelectionTable) -> abi.MeasureArgs:
        """For the sums alone. They stay good until `changes` grows, or the stream is another."""
        chunks = selection.first_chunks[0][-1]
        if len(self._partials) < chunks:
            self._partials = memory.empty((chunks,), torch.float64, self.runtime.device)
            self.changes += 1
        self.runtime.hold([self._partials, self.sums])
        return abi.MeasureArgs(self._list_args(selection), self._partials.data_ptr(), self.sums.data_ptr())

    def copy(self, selection: SelectionTable, factor: float | Tensor, found_inf: Tensor | None) -> None:
        factor = abi.readable_on(self.runtime.device, factor)
        args = abi.CopyArgs(self._list_args(selection), abi.scalar(factor), abi.address_of(found_inf))
        self.runtime.launch(self.runtime.kernel(LISTS, "copy"), args, selection.first_chunks[0][-1])

    def _list_args(self, selection: SelectionTable) -> abi.ListArgs:
        return abi.ListArgs(
            self._rows.send(), selection.struct(0), self._chunk_elements, 0, self.scratch_for(selection)
        )

    def _measure(self, selection: SelectionTable, args: abi.MeasureArgs) -> None:
        self.measure_range(selection, args, 0, selection.first_chunks[0][-1])
        self.runtime.launch(self._conclude_kernel, args, 1)

    @cached_property
    def _measure_kernel(self) -> Any:
        return self.runtime.kernel(LISTS, "measure")

    @cached_property
    def _conclude_kernel(self) -> Any:
        return self.runtime.kernel(LISTS, "conclude")
