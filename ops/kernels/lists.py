"""The kernels over a plain list of tensors: the norm, and copy-cast-scale."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from halfstep.ops.kernels import abi
from halfstep.ops.kernels.tables import RowTable
from halfstep.ops.runtimes.base import Runtime, Table
from halfstep.ops.runtimes.sources import LISTS
from halfstep.ops.step.result import StepResult
from halfstep.ops.tensors import memory
from halfstep.ops.tensors.layout import addresses_of, refuse_released


class TensorList:
    """The table of some `sources`, by their positions among `count` tensors, and perhaps of their destinations.

    It serves any later tensors of the same dtypes, sizes and strides: `point_at` them before each use.
    """

    def __init__(
        self, runtime: Runtime, sources: Mapping[int, Tensor], count: int, destinations: Sequence[Tensor] = ()
    ) -> None:
        self.runtime, self.indices = runtime, list(sources)
        self._rows = RowTable(runtime, abi.ListRow, len(sources), [*sources.values(), *destinations])
        rows, self._chunks = [], 0
        for (index, source), destination in zip(sources.items(), destinations or sources.values(), strict=True):
            chunks = -(-source.numel() // runtime.list_chunk_elements)
            span = abi.Span(self._chunks, chunks, index, source.numel())
            ends = [(abi.DTYPE_CODES[end.dtype], self._rows.layout_address(end)) for end in (source, destination)]
            rows.append(abi.ListRow(span, *ends[0], *ends[1]))
            self._chunks += chunks
        self._rows.fill(rows)
        self.addresses = Table(runtime, 8 * (len(sources) + len(destinations)))
        self._args = abi.ListArgs(self._rows.address, len(rows), runtime.list_chunk_elements, self.addresses.address)
        self._partials = memory.empty((self._chunks,), torch.float64, runtime.device)
        self._sums = memory.zeros((count,), torch.float64, runtime.device)

    def point_at(self, tensors: Sequence[Tensor]) -> None:
        """The sources, then the destinations."""
        addresses = addresses_of(tensors)
        # Without storage an address is 0 plus the view's offset. No allocation lies that low.
        if min(addresses) < 1 << 32:
            refuse_released(tensors)
        self.runtime.hold([self._rows.buffer, self.addresses.buffer, self._partials, self._sums])
        self.addresses.write(array("Q", addresses).tobytes())

    def square_sums(self) -> Tensor:
        """One for each of the `count` tensors: zero for those that are not in this list."""
        self._measure(abi.MeasureArgs())
        return self._sums

    def decide(self, scale: float | Tensor, max_norm: float) -> StepResult:
        """The verdict on a step whose gradients are all in this list."""
        device = self.runtime.device
        dtypes = (torch.float64, torch.float32, torch.bool, torch.int64)
        factor, norm, skipped, first_bad = outputs = [memory.empty((), dtype, device) for dtype in dtypes]
        scale = abi.readable_on(device, scale)
        self._measure(abi.MeasureArgs(self._args, 0, 0, abi.scalar(scale), max_norm, *addresses_of(outputs)))
        return StepResult(norm, skipped, first_bad, factor)

    def copy(self, factor: float | Tensor, found_inf: Tensor | None) -> None:
        self._rows.send()
        factor = abi.readable_on(self.runtime.device, factor)
        args = abi.CopyArgs(self._args, abi.scalar(factor), abi.address_of(found_inf))
        self.runtime.launch(self.runtime.kernel(LISTS, "copy"), args, self._chunks)

    def _measure(self, args: abi.MeasureArgs) -> None:
        self._rows.send()
        args.list, args.partials, args.sums = self._args, self._partials.data_ptr(), self._sums.data_ptr()
        self.runtime.launch(self.runtime.kernel(LISTS, "measure"), args, self._chunks)
        self.runtime.launch(self.runtime.kernel(LISTS, "conclude"), args, 1)
