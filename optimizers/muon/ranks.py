"""Shares the matrix products among ranks, so that each matrix is orthogonalised once, whole, by one of them.

A batch passes through one team of ranks for each dimension of the mesh. Each team divides the parameters among its
members, which then hold fewer parameters but more of each. The results go back the same way.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.ops.tensors.sharding import is_sharded, local_part
from halfstep.torch_compat import copy_all

Work = Callable[[Tensor], None]  # changes a batch of parameters in place


@dataclass(frozen=True)
class Team(ABC):
    """The ranks along one dimension of a mesh."""

    group: dist.ProcessGroup
    device: torch.device  # where the group communicates

    @property
    def size(self) -> int:
        return self.group.size()

    @abstractmethod
    def run(self, batch: Tensor, work: Work) -> None:
        """Gives each parameter to one member, which does the `work`, and returns the results to their holders."""


@dataclass(frozen=True)
class Replicas(Team):
    """Ranks that hold the same values."""

    def run(self, batch: Tensor, work: Work) -> None:
        each = -(-len(batch) // self.size)
        given = batch[self.group.rank() * each :][:each]
        own = batch.new_zeros((each, *batch.shape[1:]))  # every rank must send as much
        work(own[: len(given)].copy_(given))
        gathered = batch.new_empty((self.size, *own.shape))
        dist.all_gather(list(gathered.unbind()), own, group=self.group)
        batch.copy_(gathered.flatten(0, 1)[: len(batch)])


@dataclass(frozen=True)
class Shards(Team):
    """Ranks that hold consecutive pieces, `lengths` long, of the parameters' dimension `dim`."""

    dim: int
    lengths: tuple[int, ...]

    def run(self, batch: Tensor, work: Work) -> None:
        counts = _chunks(len(batch), self.size)
        count, before, after = counts[self.group.rank()], batch.shape[1 : 1 + self.dim], batch.shape[2 + self.dim :]
        shapes = [(count, *before, length, *after) for length in self.lengths]
        sent, received = [n * math.prod(batch.shape[1:]) for n in counts], list(map(math.prod, shapes))
        wire = batch.new_empty(sum(received))
        pieces = [piece.view(shape) for piece, shape in zip(wire.split(received), shapes, strict=True)]
        dist.all_to_all_single(wire, batch.view(-1), received, sent, group=self.group)
        joined = torch.cat(pieces, 1 + self.dim)
        work(joined)
        copy_all(pieces, joined.split(list(self.lengths), 1 + self.dim))
        dist.all_to_all_single(batch.view(-1), wire, sent, received, group=self.group)


def teams_for(param: Any, is_stack: bool, replicas: dist.ProcessGroup | None) -> list[Team]:
    """The teams that share this parameter's work, in the order in which a batch passes through them."""
    teams = _mesh_teams(param, is_stack) if is_sharded(param) else []
    if replicas is not None:
        teams.insert(0, Replicas(replicas, teams[0].device if teams else local_part(param).device))
    return [team for team in teams if team.size > 1]


def gathered_size(param: Any, teams: Sequence[Team]) -> int:
    """About how many elements of a parameter reach the rank that works on it. It is the same on every rank."""
    pieces = math.prod(
        size
        for size, placement in zip(_mesh_shape(param), getattr(param, "placements", ()), strict=True)
        if not placement.is_replicate()
    )
    return param.numel() * math.prod(team.size for team in teams if isinstance(team, Shards)) // pieces


def share(batches: Sequence[Tensor], teams: Sequence[Team], work: Callable[..., None]) -> None:
    """Calls `work` with this rank's share of each batch. They hold the same parameters, and are sharded alike."""
    if not teams:
        work(*batches)
    elif len(batches[0]):  # the members of a team agree on this
        _pass_through(teams[0], batches, lambda *shares: share(shares, teams[1:], work))


def _pass_through(team: Team, batches: Sequence[Tensor], work: Callable[..., None]) -> None:
    batch, *others = batches
    moved = batch.to(team.device)  # under FSDP2's CPU offload, the group is the GPUs'
    team.run(moved, (lambda own: _pass_through(team, others, functools.partial(work, own))) if others else work)
    if moved is not batch:
        batch.copy_(moved)


def _mesh_shape(param: Any) -> Sequence[int]:
    return param.device_mesh.shape if is_sharded(param) else ()


def _mesh_teams(param: Any, is_stack: bool) -> list[Team]:
    mesh, local, shape = param.device_mesh, local_part(param), list(param.shape)
    device = local.device if local.device.type == mesh.device_type else torch.device(mesh.device_type)
    teams: list[Team] = []
    # FSDP2 cuts what tensor parallelism has already cut, and marks that with a `split_factor`.
    for axis, placement in sorted(enumerate(param.placements), key=lambda pair: hasattr(pair[1], "split_factor")):
        if placement.is_replicate():
            teams.append(Replicas(mesh.get_group(axis), device))
            continue
        dim = placement.dim % len(shape)
        later = (mesh.size(at) for at in range(axis + 1, mesh.ndim) if _cuts(param.placements[at], dim, len(shape)))
        if getattr(placement, "split_factor", None) not in (None, math.prod(later)):
            raise ConfigError(f"Muon cannot put together a matrix with the placements {param.placements}.")
        lengths = _chunks(shape[dim], mesh.size(axis))
        shape[dim] = lengths[mesh.get_local_rank(axis)]
        if not (is_stack and dim == 0):  # or each rank has whole matrices already
            teams.append(Shards(mesh.get_group(axis), device, dim, lengths))
    if shape != list(local.shape):
        raise ConfigError(f"Muon expected a shard of shape {tuple(shape)}, but this rank has {tuple(local.shape)}.")
    return teams[::-1]


def _cuts(placement: Any, dim: int, dims: int) -> bool:
    return hasattr(placement, "dim") and placement.dim % dims == dim


def _chunks(total: int, count: int) -> tuple[int, ...]:
    """As `torch.chunk` and DTensor cut: full pieces, then a short one, then empty ones."""
    each = -(-total // count)
    return tuple(min(each, max(total - index * each, 0)) for index in range(count))
