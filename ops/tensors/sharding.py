"""DTensors: this rank's part of one, and sums over all parts."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.errors import ConfigError


def is_sharded(tensor: object) -> bool:
    # Importing DTensor is slow, and none can exist before somebody has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    """What this rank holds. Under `no_grad` it is the memory itself."""
    if not is_sharded(tensor):
        return tensor
    local = tensor.to_local()
    return local.wait() if hasattr(local, "wait") else local


def local_parts(tensors: list[Tensor]) -> list[Tensor]:
    plain = set(map(type, tensors)) <= {Tensor, torch.nn.Parameter}
    return tensors if plain else list(map(local_part, tensors))


def whole(tensor: Any) -> Tensor:
    """A plain tensor of the same value. A DTensor, or the result of a collective under way, has no address."""
    if is_sharded(tensor):
        tensor = tensor.full_tensor()
    return tensor.wait() if hasattr(tensor, "wait") else tensor


def sharded_dims(tensor: Any) -> list[int]:
    return [placement.dim for placement in getattr(tensor, "placements", ()) if hasattr(placement, "dim")]


def placement_problem(tensor: Any) -> str | None:
    """Why an optimizer cannot update this tensor's parts one by one, if it cannot."""
    if not is_sharded(tensor):
        return None
    for placement in tensor.placements:
        if not (placement.is_replicate() or hasattr(placement, "dim")):
            return f"has the placement {placement!r}; only Shard and Replicate are supported"
    return "lives on a mesh without this rank" if tensor.device_mesh.get_coordinate() is None else None


def is_placed_like(tensor: Any, model: Any) -> bool:
    if is_sharded(tensor) and is_sharded(model):
        return tensor.placements == model.placements and tensor.device_mesh == model.device_mesh
    return is_sharded(tensor) == is_sharded(model)


def placed_like(tensor: Any, model: Any) -> Tensor:
    """`tensor` cut as `model` is. Cutting a whole tensor takes no communication."""
    if is_placed_like(tensor, model):
        return tensor
    if is_sharded(tensor):
        if is_sharded(model) and tensor.device_mesh == model.device_mesh:
            return tensor.redistribute(placements=model.placements)
        return placed_like(tensor.full_tensor(), model)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)


def as_part_of(local: Tensor, model: Any, shape: Sequence[int]) -> Tensor:
    """The tensor of the global `shape`, cut as `model` is, whose part on this rank is `local`."""
    if not is_sharded(model):
        return local
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    if local.device.type == model.device_mesh.device_type:
        return DTensor.from_local(local, model.device_mesh, model.placements, shape=torch.Size(shape), stride=stride)
    # Under FSDP2's CPU offload the parts are on the CPU, and `from_local` would move this one to the mesh's GPU.
    meta = model._spec.tensor_meta._replace(shape=torch.Size(shape), stride=stride, dtype=local.dtype)
    return DTensor(local, type(model._spec)(model.device_mesh, model.placements, meta), requires_grad=False)


def first_element(tensor: Any) -> int:
    """Where this rank's part starts if the parts lie end to end. Replicas then share their noise; shards do not."""
    if not is_sharded(tensor):
        return 0
    sizes, first = list(tensor.shape), 0
    mesh = tensor.device_mesh
    for placement, ranks, rank in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if hasattr(placement, "dim"):
            sizes[placement.dim] = -(-sizes[placement.dim] // ranks)
            first += rank * math.prod(sizes)
    return first


def check_replicas(tensors: Sequence[Any], group: dist.ProcessGroup | None) -> None:
    """Refuses to average over ranks that hold different parts of a tensor."""
    members = set(dist.get_process_group_ranks(group or dist.group.WORLD))  # type: ignore[arg-type]
    for mesh, placements in {(t.device_mesh, t.placements) for t in tensors if is_sharded(t)}:
        own_part = zip(placements, mesh.get_coordinate(), strict=True)
        replicas = mesh.mesh[tuple(slice(None) if placement.is_replicate() else at for placement, at in own_part)]
        if members & set(mesh.mesh.flatten().tolist()) - set(replicas.flatten().tolist()):
            raise ConfigError(
                f"Ranks {sorted(members)} hold different shards of the parameters, so their state cannot be averaged. "
                "Pass a group of ranks that hold the same shard."
            )
