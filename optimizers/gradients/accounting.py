"""The memory that an optimizer will take, worked out from its formats."""

from __future__ import annotations

import math
from typing import NamedTuple

from halfstep.ops.kernels.tiling import Tiling
from halfstep.ops.runtimes.cpu import CpuRuntime
from halfstep.ops.runtimes.cuda import CudaRuntime
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.gradients.mode import GradientMode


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


def memory_use(mode: GradientMode, transform_bytes: int, on_gpu: bool) -> MemoryUse:
    """`transform_bytes` is the scratch space of a two-stage rule. `on_gpu` counts as if the parameters were on one."""
    elements = weights = gradients = state = host = sums = 0
    for _, param, _, recipe in mode.store.trained():
        local = local_part(param)
        storage = recipe.storage_for(param)
        offloaded = recipe.offloads(param, on_gpu)
        moved = recipe.offloaded_bytes(param) if offloaded else 0
        gradient = mode.bytes_for(param, offloaded)
        elements += local.numel()
        weights += local.nbytes
        gradients += gradient
        state += sum(math.prod(shape) * dtype.itemsize for shape, dtype in storage.tensors(local.shape).values())
        state -= moved
        host += moved + mode.bytes_for(param, False) - gradient
        if form := storage.factored:  # the partial sums of its rows and columns
            width = (CpuRuntime if local.is_cpu and not on_gpu else CudaRuntime).tile_columns
            floored = bool(recipe.rule.factoring and recipe.rule.factoring.floored)
            sums += 4 * Tiling.of(form.matrices(local.shape), width, bool(storage.relative), 0, floored).scratch_floats
    bucket = mode.bucket_bytes()
    if not mode.accumulates:  # a released step measures one bucket at a time
        sums = sums * bucket // max(weights, 1)
    staging = int(mode.store.staging_mb * 10**6) if host else 0
    return MemoryUse(elements, weights, gradients, state, host, bucket, staging, sums + transform_bytes)
