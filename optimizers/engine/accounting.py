"""The memory that an optimizer will take, worked out from its formats."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from halfstep.ops.kernels.tiling import Tiling
from halfstep.ops.runtimes.cpu import CpuRuntime
from halfstep.ops.runtimes.cuda import CudaRuntime
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.state.placement import offloaded_bytes, offloads
from halfstep.optimizers.state.store import StateStore


class MemoryUse(NamedTuple):
    """Bytes on this rank, once every trainable parameter has been stepped. All but `host` are on the device.

    Attributes:
        elements: The number of trained elements.
        weights: The trained weights themselves.
        gradients: Gradients that last until the step.
        state: Moments, low bits and the average.
        host: State and 8-bit gradients that are offloaded.
        bucket: Gradients that backward collects before it passes them on, besides the last to arrive.
        staging: The area that offloaded state passes through.
        scratch: The most that an update allocates for a moment.
    """

    elements: int
    weights: int
    gradients: int
    state: int
    host: int
    bucket: int = 0
    staging: int = 0
    scratch: int = 0

    @property
    def device(self) -> int:
        """What lasts on the device."""
        return self.weights + self.gradients + self.state


def lasting_memory(store: StateStore, gradient_bytes: Callable[[Tensor, bool], int], on_gpu: bool) -> MemoryUse:
    """`gradient_bytes(param, offloaded)` counts what stays on the device."""
    elements = weights = gradients = state = host = scratch = 0
    for _, param, _, recipe in store.trained():
        local, storage, offloaded = local_part(param), recipe.storage_for(param), offloads(param, recipe, on_gpu)
        moved, gradient = offloaded_bytes(param, storage) if offloaded else 0, gradient_bytes(param, offloaded)
        elements, weights, gradients = elements + local.numel(), weights + local.nbytes, gradients + gradient
        state += (
            sum(math.prod(shape) * dtype.itemsize for shape, dtype in storage.tensors(local.shape).values()) - moved
        )
        host += moved + gradient_bytes(param, False) - gradient
        if form := storage.factored:  # the partial sums of its rows and columns
            width = (CpuRuntime if local.is_cpu and not on_gpu else CudaRuntime).tile_columns
            floored = bool(recipe.rule.factoring and recipe.rule.factoring.min_line_share)
            tiling = Tiling.of(form.matrices(local.shape), width, bool(storage.relative), 0, floored)
            scratch += 4 * tiling.scratch_floats
    return MemoryUse(elements, weights, gradients, state, host, scratch=scratch)
