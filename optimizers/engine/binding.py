"""Where one slot's tensors are, and what is done with them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from halfstep.ops import backends
from halfstep.ops.formats.gradients import plain_gradient
from halfstep.ops.formats.moments import MomentFormat
from halfstep.ops.kernels.update import Kernels
from halfstep.ops.offload.backend import OffloadingKernels
from halfstep.ops.portable.update import Portable
from halfstep.ops.step.backend import Backend
from halfstep.ops.step.slot import Slot, Stage, stages_of
from halfstep.ops.tensors.layout import memory_order
from halfstep.ops.tensors.sharding import first_element, local_part
from halfstep.optimizers.state import seeds
from halfstep.optimizers.state.store import Member, StateStore


@dataclass(frozen=True)
class Binding:
    stages: Sequence[Stage]
    backend: Backend
    state: Callable[[], Any]
    grid: tuple[int, int] | None = None  # the lines to walk, where an 8-bit buffer decides them
    gradient_scales: Tensor | None = None

    def slot(self, member: Member, group_number: int, source: Tensor) -> Slot:
        (first, *later), (position, param, group, _), weight = self.stages, member, local_part(member.param)
        grid = self.grid or first.storage.grid(weight.shape)
        slot = Slot(position, group_number, param, *first, self.backend, self.state, grid)
        slot.noise_seed, slot.noise_offset = seeds.seed_for(group, position), first_element(param)
        if later:
            rule, storage = later[0]
            # Other bits than those with which the first stage rounded the moments.
            seed = slot.noise_seed ^ 1 << 31
            slot.then = replace(slot, rule=rule, storage=storage, grid=storage.grid(weight.shape), noise_seed=seed)
        elif not first.storage.depends_on_order and source.stride() == weight.stride():
            slot.order = memory_order(weight)
        slot.gradient_scales = self.gradient_scales
        return slot


def update_stages(member: Member, gradient: MomentFormat) -> list[Stage]:
    storage = member.recipe.storage_for(member.param, gradient)
    return stages_of(member.recipe.rule, storage, local_part(member.param).device)


def backend_for(store: StateStore, member: Member, stages: Sequence[Stage], *sources: Tensor) -> Backend:
    """Asking compiles and checks the kernels."""
    tensors = [local_part(member.param), *sources]
    runtime = backends.select(backends.checked_backend(member.group["backend"]), tensors, stages, member.group)
    if runtime is None:
        return Portable(tensors[0].device)
    # For the groups that stay on the device too, so that one kernel takes the norm, in the order that it always does.
    offloading = store.offloading and not tensors[0].is_cpu
    return OffloadingKernels(runtime, store.staging_for(member.param)) if offloading else Kernels(runtime)


def update_from(store: StateStore, member: Member, source: Tensor, coded: MomentFormat | None = None) -> Binding:
    """The update of a weight from a gradient of plain floats, or from the codes of one."""
    stages = update_stages(member, coded or plain_gradient(source.dtype))
    backend = backend_for(store, member, stages, *([] if coded else [source]))
    if store.claim(member)[1].stochastic:
        seeds.remember(member.group, member.param)
    owner = weakref.proxy(store)  # or dropping the optimizer would not free its state at once
    return Binding(stages, backend, lambda: owner.states.get(member.param))
