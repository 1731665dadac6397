"""Which state lives in the host's memory under `offload=True`."""

from __future__ import annotations

from torch import Tensor

from halfstep.ops.formats.storage import Storage
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.state.recipe import Recipe

_SMALLEST_OFFLOADED = 1 << 15  # elements. A copy costs the host as much time for a bias as for a matrix


def offloads(param: Tensor, recipe: Recipe, on_gpu: bool = False) -> bool:
    """`on_gpu` answers as if the parameter were on one."""
    if not recipe.offload:
        return False
    local = local_part(param)
    return (on_gpu or not local.is_cpu) and local.numel() >= _SMALLEST_OFFLOADED


def offloaded_keys(storage: Storage) -> list[str]:
    return [key for key in storage.tensors(()) if key not in storage.resident_keys]
