"""The kernels over a plain list of tensors: the norm, and copy-cast-scale."""

from __future__ import annotations

import torch
from torch import Tensor

from halfstep.ops.kernels import abi
from halfstep.ops.kernels.tables import RowTable, SelectionTable
from halfstep.ops.runtimes.base import Runtime
from halfstep.ops.runtimes.sources import LISTS
from halfstep.ops.step.result import Correction, StepResult
from halfstep.ops.tensors import memory
from halfstep.ops.tensors.layout import addresses_of, memory_order


class ListKernels:
    """A row for each of `count` tensors. It serves any later tensor of the same dtype, shape and strides.

    Each call takes a selection whose first kind of chunk is counted by `chunks`.
    """

    def __init__(self, runtime: Runtime, count: int, chunk_elements: int | None = None) -> None:
        self.runtime, self.chunks = runtime, [0] * count
        self._chunk_elements = chunk_elements or runtime.list_chunk_elements
        self._rows = RowTable(runtime, abi.ListRow, count)
        self._partials = memory.empty((0,), torch.float64, runtime.device)
        self.sums = memory.zeros((count,), torch.float64, runtime.device)

    def bind(self, index: int, source: Tensor, destination: Tensor | None = None, scales: Tensor | None = None) -> None:
        """With `scales`, the source holds gradient codes."""
        ends = [source] if destination is None else [source, destination]
        order = memory_order(source)
        if order and all((end.shape, end.stride()) == (source.shape, source.stride()) for end in ends):
            ends = [end.permute(order) for end in ends]
        dtypes = [abi.DTYPE_CODES[end.dtype] if scales is None else abi.GRADIENT_CODES for end in ends]
        layouts = list(map(self._rows.layout_address, ends))
        row = abi.ListRow(source.numel(), dtypes[0], layouts[0], abi.address_of(scales), dtypes[-1], layouts[-1])
        self._rows.set(index, row)
        self.chunks[index] = -(-source.numel() // self._chunk_elements)

    def square_sums(self, selection: SelectionTable) -> Tensor:
        """One for each of the `count` tensors: zero for those that are not selected."""
        self._measure(selection, abi.MeasureArgs(), self.sums.zero_())
        return self.sums

    def decide(self, selection: SelectionTable, scale: float | Tensor, max_norm: float) -> StepResult:
        """The result of a step whose gradients are all in this selection."""
        device = self.runtime.device
        dtypes = (torch.float64, torch.bool, torch.float32, torch.int64)
        factor, skipped, norm, first_bad = outputs = [memory.empty((), dtype, device) for dtype in dtypes]
        scale = abi.readable_on(device, scale)
        args = abi.MeasureArgs(scale=abi.scalar(scale), max_norm=max_norm)
        args.factor, args.skipped, args.grad_norm, args.first_bad = addresses_of(outputs)
        self._measure(selection, args, self.sums)
        return StepResult(norm, skipped, first_bad, factor)

    def decide_each(
        self, selection: SelectionTable, scale: Tensor, limits: Tensor, sums: Tensor, correction: Correction
    ) -> None:
        """Judges each tensor against its own limit, and fills in its element of `sums` and of `correction`."""
        assert correction.factor is not None
        self.runtime.hold([scale, limits, sums, correction.skipped, correction.factor])
        args = abi.MeasureArgs(scale=abi.scalar(scale), limits=limits.data_ptr())
        args.skipped, args.factor = addresses_of([correction.skipped, correction.factor])
        self._measure(selection, args, sums)

    def copy(self, selection: SelectionTable, factor: float | Tensor, found_inf: Tensor | None) -> None:
        factor = abi.readable_on(self.runtime.device, factor)
        args = abi.CopyArgs(self._list_args(selection), abi.scalar(factor), abi.address_of(found_inf))
        self.runtime.launch(self.runtime.kernel(LISTS, "copy"), args, selection.first_chunks[0][-1])

    def _list_args(self, selection: SelectionTable) -> abi.ListArgs:
        return abi.ListArgs(self._rows.send(), selection.struct(0), self._chunk_elements)

    def _measure(self, selection: SelectionTable, args: abi.MeasureArgs, sums: Tensor) -> None:
        chunks = selection.first_chunks[0][-1]
        if len(self._partials) < chunks:
            self._partials = memory.empty((chunks,), torch.float64, self.runtime.device)
        self.runtime.hold([self._partials, self.sums])
        args.list, args.partials, args.sums = self._list_args(selection), self._partials.data_ptr(), sums.data_ptr()
        self.runtime.launch(self.runtime.kernel(LISTS, "measure"), args, chunks)
        self.runtime.launch(self.runtime.kernel(LISTS, "conclude"), args, 1)
