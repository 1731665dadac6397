"""Sums that span ranks: over the shards of one tensor, and over ranks that hold different tensors."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.ops.tensors.sharding import is_sharded

_LOST_IN_PICKLING = "lost in pickling"


class ShardSum:
    """Turns each rank's per-tensor sums into sums over whole tensors, usually with one collective.

    A value that several ranks hold counts once, and a plain tensor among DTensors is taken to be replicated.
    The tensors in `apart` may be different ones on other ranks, so each is summed over its own mesh alone.
    """

    def __init__(self, tensors: Mapping[int, Any], count: int, apart: Collection[int] = ()) -> None:
        families: dict[Any, dict[int, Any]] = defaultdict(dict)
        for index, tensor in tensors.items():
            families[getattr(tensor, "device_mesh", "plain") if index in apart else "together"][index] = tensor
        self._sums = [_MeshSum(family, count) for family in families.values()]

    @classmethod
    def needed_for(cls, tensors: Mapping[int, Tensor], count: int, apart: Collection[int] = ()) -> ShardSum | None:
        return cls(tensors, count, apart) if any(map(is_sharded, tensors.values())) else None

    def __call__(self, sums: Tensor) -> Tensor:
        """`sums` has a row for each of the `count` tensors."""
        first, *others = (mesh_sum(sums) for mesh_sum in self._sums)
        return sum(others, first)


class _MeshSum:
    def __init__(self, tensors: Mapping[int, Any], count: int) -> None:
        meshes = {tensor.device_mesh for tensor in tensors.values() if is_sharded(tensor)}
        self._groups: Sequence[Any] = []
        ranks, device = 1, next(iter(tensors.values())).device
        if meshes:
            members = {mesh: set(mesh.mesh.flatten().tolist()) for mesh in meshes}
            widest = max(meshes, key=lambda mesh: (mesh.size(), str(mesh)))
            if any(not held <= members[widest] for held in members.values()):
                raise ConfigError(
                    "Cannot take one norm over these DTensors: none of their meshes contains all the others."
                )
            whole_world = widest.ndim > 1 and widest.size() == dist.get_world_size()
            self._groups = [None] if whole_world else widest.get_all_groups()
            ranks, device = widest.size(), widest.device_type
        shares = [0.0] * count
        for index, tensor in tensors.items():
            shares[index] = _shard_count(tensor) / ranks
        # Not blocking, or the host would wait for the device whenever the set of gradients changes.
        self._shares = torch.tensor(shares, dtype=torch.float64, device="cpu").to(device, non_blocking=True)

    def __call__(self, sums: Tensor) -> Tensor:
        total = sums.to(self._shares.device).reshape(len(sums), -1) * self._shares.unsqueeze(1)
        for group in self._groups:
            dist.all_reduce(total, group=group)
        return total.view(sums.shape).to(sums.device)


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
        named = [entry for entry in self._named if entry not in ((ranks, groups), (_LOST_IN_PICKLING, groups))]
        for _, other in named:
            if groups and other and groups & other and not (groups <= other or other <= groups):
                raise ConfigError(
                    f"The parameter groups {sorted(groups)} and {sorted(other)} overlap in part, so their norms "
                    "cannot be summed one after the other. Name sets that are separate, or one inside the other."
                )
        return NormRanks(sorted([*named, (ranks, groups)], key=lambda entry: len(entry[1]) if entry[1] else math.inf))

    def covers(self, group: int) -> bool:
        return any(groups is None or group in groups for _, groups in self._named)

    def total(self, values: Tensor, group_sizes: Sequence[int]) -> Tensor:
        """The sum of one value, or one row of values, for each parameter, other ranks' parameters included."""
        if not self._named:
            return values.sum(0)
        by_group = {number: part.sum(0) for number, part in enumerate(values.split(list(group_sizes)))}
        for ranks, groups in self._named:
            if isinstance(ranks, str):
                raise ConfigError("A process group cannot be pickled. Call sum_norm_over() again on the copy.")
            members = sorted(by_group.keys() & (groups or by_group.keys()))
            subtotal = torch.stack([by_group.pop(number) for number in members]).sum(0)
            if ranks is not None:
                subtotal = subtotal.cuda() if dist.get_backend(ranks) == "nccl" and subtotal.is_cpu else subtotal
                dist.all_reduce(subtotal, group=ranks)
            by_group[members[0]] = subtotal.to(values.device)
        return torch.stack(list(by_group.values())).sum(0)
