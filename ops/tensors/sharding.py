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
from halfstep.torch_compat import shard_of, shard_off_the_mesh, sharding_of, shards_of

_PLAIN = frozenset({Tensor, torch.nn.Parameter})


def is_sharded(tensor: object) -> bool:
    # Importing DTensor is slow, and none can exist before somebody has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    """What this rank holds: the memory itself, outside autograd's graph."""
    if type(tensor) in _PLAIN or not is_sharded(tensor):
        return tensor
    local = shard_of(tensor)
    return local.wait() if type(local) is not Tensor and hasattr(local, "wait") else local


def local_parts(tensors: list[Any]) -> list[Tensor]:
    if set(map(type, tensors)) <= _PLAIN:
        return tensors
    shards = shards_of(tensors)
    return shards if set(map(type, shards)) <= _PLAIN else list(map(local_part, tensors))


def local_gradients(grads: list[Tensor], params: list[Tensor]) -> list[Tensor]:
    """This rank's part of each gradient, cut as its parameter is."""
    all_sharded = len(set(map(type, grads + params))) == 1 and is_sharded(params[0])
    if not (all_sharded and list(map(sharding_of, grads)) == list(map(sharding_of, params))):
        grads = list(map(placed_like, grads, params))
    return local_parts(grads)


def whole(tensor: Any) -> Tensor:
    """A plain tensor of the same value. A DTensor, or the result of a collective under way, has no address."""
    if is_sharded(tensor) and tensor.device_mesh.size() == 1:
        return local_part(tensor)
    if is_sharded(tensor):
        # The whole of an offloaded tensor stays on the host too, or a model's would fill the GPU.
        tensor = _on_its_mesh(tensor).full_tensor().to(local_part(tensor).device)
    return tensor.wait() if hasattr(tensor, "wait") else tensor


def sum_over(tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The sum over these ranks, wherever the tensor is. It may be overwritten."""
    needs_gpu = tensor.is_cpu and "cpu" not in dist.get_backend_config(group)  # NCCL takes no CPU tensor
    total = (tensor.cuda() if needs_gpu else tensor).contiguous()
    dist.all_reduce(total, group=group)
    return total.to(tensor.device)


def _on_its_mesh(tensor: Any) -> Any:
    """Offloaded parts are on the host, where the mesh's collectives cannot reach them."""
    local, device = local_part(tensor), tensor.device_mesh.device_type
    return tensor if local.device.type == device else as_part_of(local.to(device), tensor, tensor.shape)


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
            return _on_its_mesh(tensor).redistribute(placements=model.placements)
        return placed_like(whole(tensor), model)
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, placement = model.device_mesh, model.placements[0]
    if mesh.device_type != "cpu" and local_part(model).is_cpu and mesh.ndim == 1 and type(placement) is Shard:
        # The model is offloaded, and `distribute_tensor` would send the whole tensor through the GPU.
        length = tensor.shape[placement.dim]
        rows = -(-length // mesh.size())
        first = min(rows * mesh.get_local_rank(), length)
        own = tensor.detach().narrow(placement.dim, first, min(rows, length - first))
        return as_part_of(own.to("cpu", copy=True, memory_format=torch.contiguous_format), model, tensor.shape)
    return distribute_tensor(tensor, mesh, model.placements, src_data_rank=None)


def as_part_of(local: Tensor, model: Any, shape: Sequence[int]) -> Tensor:
    """The tensor of the global `shape`, cut as `model` is, whose part on this rank is `local`."""
    if not is_sharded(model):
        return local
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    if local.device.type == model.device_mesh.device_type:
        return DTensor.from_local(local, model.device_mesh, model.placements, shape=torch.Size(shape), stride=stride)
    return shard_off_the_mesh(local, model, shape, stride)  # offloaded, by FSDP2 or by halfstep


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
