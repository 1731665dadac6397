"""The update kernels' backend: one table for all the slots on a device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from halfstep.ops import abi
from halfstep.ops.formats.moments import blocks_in
from halfstep.ops.kernels.launch import KernelLaunch
from halfstep.ops.kernels.lists import ListKernels
from halfstep.ops.kernels.tables import RowTable
from halfstep.ops.kernels.tiling import Tiling
from halfstep.ops.rule import Rule
from halfstep.ops.runtimes.base import Runtime
from halfstep.ops.step.slot import Slot
from halfstep.ops.tensors import memory


class Kernels:
    """What one runtime keeps for each of `count` slots."""

    list_type = ListKernels

    def __init__(self, runtime: Runtime, count: int) -> None:
        self.name = runtime.name
        self.runtime = runtime
        self.count = count
        self.chunks = [0] * count
        self.groups: dict[Rule, set[int]] = defaultdict(set)  # the numbers of those that have each rule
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
            floored = bool(slot.rule.factoring and slot.rule.factoring.floored)
            tiling = Tiling.of(
                form.matrices(weight.shape), self.runtime.tile_columns, bool(storage.relative), coded_length, floored
            )
            row.factors, row.whole_rows = tiling.factors, form.matrices(slot.param.shape).rows
            row.row_means, row.column_means = (buffers[key].data_ptr() for key in form.keys)
        self.rows.set(slot.index, row)
        self.groups[slot.rule].add(slot.group)
        self.lists.bind(slot.index, source, scales=slot.gradient_scales, tiling=tiling)
        self.chunks[slot.index] = -(-lines * blocks_in(length) // self.runtime.update_chunk_blocks)

    def check_devices(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.device != self.runtime.device:
                raise RuntimeError(f"A kernel on {self.runtime.device} cannot be given a tensor on {tensor.device}.")

    def launch_for(self, kinds: Sequence[Sequence[Slot]]) -> KernelLaunch:
        return KernelLaunch(self, kinds)
