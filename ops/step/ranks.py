"""Sums that span ranks: over the shards of one tensor, and over ranks that hold different tensors."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.ops.step.result import Total, scalar_dtype
from halfstep.ops.tensors.sharding import is_sharded, local_part, sum_over

_LOST_IN_PICKLING = "lost in pickling"


def family_of(tensor: Tensor, apart: bool) -> object:
    """Tensors of one family are held by the same ranks, so one collective can sum their shards."""
    return getattr(tensor, "device_mesh", "plain") if apart else "together"


def shard_sum_for(tensors: Mapping[int, Any], count: int, apart: Collection[int] = ()) -> Total | None:
    """Returns a function that turns this rank's sums into sums over whole tensors, or None if none is sharded.

    That function takes a row for each of `count` tensors, zero for those not among `tensors`, and may overwrite it.
    A value that several ranks hold counts once, and a plain tensor among DTensors is taken to be replicated.
    The tensors in `apart` may be different ones on other ranks, so each is summed over its own mesh alone.
    """
    if not any(map(is_sharded, tensors.values())):
        return None
    families: dict[Any, dict[int, Any]] = defaultdict(dict)
    for index, tensor in tensors.items():
        families[family_of(tensor, index in apart)][index] = tensor
    # In the order of the parameters, which is the same on ranks that have bound different ones first.
    mesh_sums = [_mesh_sum(family, count, len(families) == 1) for family in sorted(families.values(), key=min)]
    return lambda sums: functools.reduce(torch.add, [mesh_sum(sums) for mesh_sum in mesh_sums])


def _mesh_sum(tensors: Mapping[int, Any], count: int, is_only_family: bool) -> Total:
    meshes = {tensor.device_mesh for tensor in tensors.values() if is_sharded(tensor)}
    widest = max(meshes, key=lambda mesh: (mesh.size(), str(mesh)), default=None)
    groups: Sequence[Any] = []
    ranks = 1
    device = local_part(next(iter(tensors.values()))).device
    if widest is not None and widest.size() > 1:
        if any(not _mesh_members(mesh) <= _mesh_members(widest) for mesh in meshes):
            raise ConfigError("Cannot take one norm over these DTensors: none of their meshes contains all the others.")
        ranks = widest.size()
        device = widest.device_type
        groups = [None] if widest.ndim > 1 and ranks == dist.get_world_size() else widest.get_all_groups()
    shares = [_shard_count(tensors[index]) / ranks if index in tensors else 0.0 for index in range(count)]
    counts_all = is_only_family and sum(shares) == len(tensors)
    # Not blocking, or the host would wait for the device whenever the set of gradients changes.
    weights = torch.tensor(shares, dtype=torch.float64, device="cpu").to(device, non_blocking=True).unsqueeze(1)

    def mesh_sum(sums: Tensor) -> Tensor:
        total = sums.to(weights)
        if not counts_all:
            # Another family's infinity times zero would be NaN, and spoil the tensor at its position on other ranks.
            total = torch.where(weights > 0, total.reshape(count, -1) * weights, 0).view(sums.shape)
        for group in groups:
            dist.all_reduce(total, group=group)
        return total.to(sums.device)

    return mesh_sum


def _mesh_members(mesh: Any) -> set[int]:
    return set(mesh.mesh.flatten().tolist())


def sum_over_shards(values: Tensor, param: Any) -> Tensor:
    """Over the ranks that hold different parts of this parameter. It may overwrite `values`."""
    for dim, placement in enumerate(param.placements if is_sharded(param) else ()):
        if not placement.is_replicate() and param.device_mesh.size(dim) > 1:
            values = sum_over(values, param.device_mesh.get_group(dim))
    return values


def join_norms(norms: Sequence[tuple[Any, Tensor]]) -> None:
    """Replaces each vector of norms by those over all the shards of the parameter beside it."""
    families: dict[Any, list[tuple[Any, Tensor]]] = defaultdict(list)
    for param, vector in norms:
        families[param.device_mesh, param.placements, vector.device].append((param, vector))
    for members in families.values():
        vectors = [vector for _, vector in members]
        squares = torch.cat(vectors).to(scalar_dtype(vectors[0].device)).square_()
        joined = sum_over_shards(squares, members[0][0]).sqrt_().to(vectors[0].dtype)
        torch.split_with_sizes_copy(joined, list(map(len, vectors)), out=vectors)


def _shard_count(tensor: Any) -> int:
    if not is_sharded(tensor):
        return 1
    dims = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return math.prod(ranks for placement, ranks in dims if not placement.is_replicate())


class NormRanks:
    """The process groups whose ranks hold different parameters, each with the parameter groups that this concerns."""

    def __init__(self, named: Sequence[tuple[Any, frozenset[int] | None]] = ()) -> None:
        self._named = list(named)

    def __bool__(self) -> bool:
        return bool(self._named)

    def __deepcopy__(self, memo: dict[int, Any]) -> NormRanks:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return NormRanks, ([(ranks and _LOST_IN_PICKLING, groups) for ranks, groups in self._named],)

    def including(self, ranks: Any, positions: Iterable[int] | None, group_count: int) -> NormRanks:
        """`ranks` is a process group, or None for this rank alone. `positions` is None for all groups."""
        groups = None if positions is None else frozenset(positions)
        if not (ranks is None or isinstance(ranks, dist.ProcessGroup)):
            raise ConfigError(
                f"Expected a process group with this rank in it, such as mesh.get_group(), not {ranks!r}."
            )
        if groups is not None and not (groups and groups <= set(range(group_count))):
            raise ConfigError(
                f"Expected positions of parameter groups, from 0 to {group_count - 1}, not {positions!r}."
            )
        named = [(old, other) for old, other in self._named if other != groups or not _replaces(ranks, old)]
        for old, other in named:
            if not (groups and other and groups.isdisjoint(other)) and len(_members(old) & _members(ranks)) > 1:
                raise ConfigError(
                    f"The norm of these parameter groups is already summed over ranks {sorted(_members(old))}, so "
                    f"summing it over ranks {sorted(_members(ranks))} would count some gradients twice."
                )
            if groups and other and groups & other and not (groups <= other or other <= groups):
                raise ConfigError(
                    f"The parameter groups {sorted(groups)} and {sorted(other)} overlap in part, so their norms "
                    "cannot be summed one after the other. Name sets that are separate, or one inside the other."
                )
        return NormRanks(sorted([*named, (ranks, groups)], key=lambda entry: len(entry[1]) if entry[1] else math.inf))

    def apart(self, groups: Sequence[dict[str, Any]]) -> frozenset[int]:
        """The positions of the parameters that differ from rank to rank."""
        named = (bool(self._named_for(number)) for number, group in enumerate(groups) for _ in group["params"])
        return frozenset(position for position, is_named in enumerate(named) if is_named)

    def is_alone(self, group: int) -> bool:
        """Whether the user has said that no other rank takes part in training this group."""
        return None in self._named_for(group)

    def count(self, group: int) -> int:
        """The ranks that hold their own parameters in this group, this one included."""
        return math.prod(dist.get_world_size(_usable(ranks)) for ranks in self._named_for(group) if ranks is not None)

    def check_mesh(self, group: int, param: Any) -> None:
        mesh = _mesh_members(param.device_mesh) if self._named and is_sharded(param) else set()
        for ranks in self._named_for(group):
            if len(shared := mesh & _members(ranks)) > 1:
                raise ConfigError(
                    f"Ranks {sorted(shared)} share a DTensor, whose norm already covers its mesh, so sum_norm_over() "
                    "would count it twice. Name only ranks that hold different parameters."
                )

    def _named_for(self, group: int) -> list[Any]:
        return [ranks for ranks, groups in self._named if groups is None or group in groups]

    def total(self, values: Tensor, group_sizes: Sequence[int]) -> Tensor:
        """The sum of one value, or one row of values, for each parameter, other ranks' parameters included."""
        if not self._named:
            return values.sum(0)
        by_group = {number: part.sum(0) for number, part in enumerate(values.split(list(group_sizes)))}
        for ranks, groups in self._named:
            members = sorted(by_group.keys() & (groups or by_group.keys()))
            subtotal = torch.stack([by_group.pop(number) for number in members]).sum(0)
            by_group[members[0]] = subtotal if ranks is None else sum_over(subtotal, _usable(ranks))
        return torch.stack(list(by_group.values())).sum(0)


def _usable(ranks: Any) -> Any:
    if isinstance(ranks, str):
        raise ConfigError("A process group cannot be pickled. Call sum_norm_over() again on the copy.")
    return ranks


def _members(ranks: Any) -> set[int]:
    return set(dist.get_process_group_ranks(ranks)) if ranks is not None and ranks != _LOST_IN_PICKLING else set()


def _replaces(new: Any, old: Any) -> bool:
    """Otherwise the two add up, as two dimensions of a mesh do."""
    return not (_members(new) and _members(old)) or _members(new) == _members(old)
