"""Takes parameters of one shape through Muon's stages together, within a bounded scratch space."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parameter import is_lazy

from halfstep.ops.step.phases import Stages
from halfstep.ops.step.slot import Slot
from halfstep.ops.tensors import memory
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.common.options import Group
from halfstep.optimizers.muon import ranks
from halfstep.optimizers.muon.matrices import Treatment, treatment_of
from halfstep.optimizers.muon.rows import ROW_KEY
from halfstep.optimizers.muon.rule import muon_rule
from halfstep.optimizers.two_stages import store_rows

# The elements that one rank orthogonalises at once. A GPU needs many to be kept busy; a CPU gains nothing from that.
CPU_BATCH, ACCELERATOR_BATCH = 1 << 22, 1 << 25


def orthogonalise_all(
    slots: Sequence[Slot], stages: Stages, groups: Sequence[Group], replicas: dist.ProcessGroup | None
) -> None:
    treatments = {number: treatment_of(groups[number]) for number in {slot.group for slot in slots}}
    alike: dict[tuple[Any, ...], list[Slot]] = defaultdict(list)
    for slot in slots:
        param: Any = slot.param
        placed = getattr(param, "device_mesh", None), getattr(param, "placements", None)
        alike[treatments[slot.group], param.shape, slot.storage.weight.dtype, param.device, placed].append(slot)
    for (treatment, *_), members in alike.items():
        _run(members, treatment, stages, replicas)


def scratch_bytes(group: Group) -> int:
    """For the group's largest batch: its directions, and the buffers of the iteration."""
    treatment, rule, peak = treatment_of(group), muon_rule(group["matmul_dtype"]), 0
    trained = (p for p in group["params"] if p.requires_grad and not is_lazy(p) and p.numel())
    for (shape, dtype, device), count in Counter((p.shape, p.dtype, p.device) for p in trained).items():
        limit = _limit_on(device)
        batch = torch.empty((min(count, max(limit // shape.numel(), 1)), *shape), device="meta")
        itemsize = (dtype if dtype == torch.float64 else rule.scratch_dtype(device)).itemsize
        peak = max(peak, (batch.numel() + treatment.scratch_elements(batch, limit)) * itemsize)
    return peak


def _limit_on(device: torch.device) -> int:
    return CPU_BATCH if device.type == "cpu" else ACCELERATOR_BATCH


def _run(slots: list[Slot], treatment: Treatment, stages: Stages, replicas: dist.ProcessGroup | None) -> None:
    """Takes slots of one kind through the stages, in batches that are the same on every rank."""
    param, local, dtype = slots[0].param, slots[0].weight, slots[0].storage.weight.dtype
    assert dtype is not None
    limit = _limit_on(local.device)
    teams = ranks.teams_for(param, treatment.is_stack(param.shape), replicas)
    size = max(limit // max(ranks.gathered_size(param, teams), 1), 1) * math.prod(team.size for team in teams)
    for first in range(0, len(slots), size):
        batch = slots[first : first + size]
        scratch = memory.empty((len(batch), *local.shape), dtype, local.device)
        directions = {slot.index: direction for slot, direction in zip(batch, scratch.unbind(), strict=True)}
        stages.write_directions(directions)
        orthogonalise = functools.partial(treatment.apply, most_elements=limit)
        if treatment.row_beta is None:
            ranks.share([scratch], teams, orthogonalise)
        else:
            means = torch.stack([local_part(slot.state()[ROW_KEY]) for slot in batch])
            ranks.share([scratch, means], teams, orthogonalise)
            for slot, values in zip(batch, means, strict=True):
                store_rows(slot, stages, ROW_KEY, values)
        stages.apply(directions)
        del scratch, directions  # before the next is made
