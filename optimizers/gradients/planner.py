"""Keeps a slot for each parameter that has had a gradient, and makes it anew only when something has changed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from halfstep.ops import backends
from halfstep.ops.formats.gradients import plain_gradient
from halfstep.ops.formats.moments import MomentFormat
from halfstep.ops.kernels.update import Kernels
from halfstep.ops.offload.backend import OffloadingKernels
from halfstep.ops.portable.update import Portable
from halfstep.ops.runtimes.base import Runtime
from halfstep.ops.step import phases
from halfstep.ops.step.launch import Step
from halfstep.ops.step.plan import Plan, Selection
from halfstep.ops.step.slot import Backend, Slot, Stage, stages_of
from halfstep.ops.tensors.layout import memory_order
from halfstep.ops.tensors.sharding import first_element, local_gradients, local_part
from halfstep.optimizers.common.parameters import check_step, group_numbers
from halfstep.optimizers.gradients.streams import Streams
from halfstep.optimizers.state import seeds
from halfstep.optimizers.state.recipe import Recipe
from halfstep.optimizers.state.store import Member, StateStore

_SECOND_STAGE_SEED = 1 << 31  # for other bits than those with which the first stage rounded the moments


def update_stages(member: Member, gradient: MomentFormat) -> list[Stage]:
    storage = member.recipe.storage_for(member.param, gradient)
    return stages_of(member.recipe.rule, storage, local_part(member.param).device)


def runtime_for(member: Member, stages: Sequence[Stage], *sources: Tensor) -> Runtime | None:
    """Compiles and checks the kernels. Returns None for the portable backend."""
    option = backends.checked_backend(member.group["backend"])
    return backends.select(option, [local_part(member.param), *sources], stages, member.group)


def plain_slot(planner: Planner, member: Member, source: Tensor) -> Slot:
    """One that updates the weight from a gradient of plain floats."""
    slot = planner.new_slot(member, update_stages(member, plain_gradient(source.dtype)), source)
    in_any_order = not (slot.then or slot.storage.depends_on_order or member.is_offloaded)
    if in_any_order and source.stride() == slot.weight.stride():
        slot.order = memory_order(slot.weight)
    planner.store.ready_for_update(member)
    return slot


class Planner:
    """`make_slot` takes the planner, a parameter and this rank's part of its gradient, and makes the state too."""

    def __init__(self, store: StateStore, streams: Streams, make_slot: Callable[..., Slot] = plain_slot) -> None:
        self.store = store
        self._streams = streams
        self._make_slot = make_slot
        self._known_streams = 0
        self.forget()

    def forget(self) -> None:
        self.plan = Plan(0)
        self._outline: object = None
        self._backends: dict[Any, Backend] = {}

    def follow_groups(self, recipes: Sequence[Recipe]) -> bool:
        """Call once for each step, before `select`. Returns whether the slots so far are still good."""
        store = self.store
        params = store.params
        settings = [(len(group["params"]), group["backend"], group["seed"]) for group in store.groups]
        outline = list(map(id, params)), recipes, settings, store.norm_ranks
        if outline == self._outline:
            return True
        self.forget()
        self._outline = outline
        self._params = params
        self._recipes = recipes
        self._numbers = group_numbers(store.groups)
        self.plan = Plan(len(params), store.norm_ranks.apart(store.groups))
        return False

    def point(self, step: Step, grads: Mapping[int, Tensor], coded: bool = False) -> Selection:
        """Returns the slots for these gradients, ready to read them. With `coded`, they are our own 8-bit buffers."""
        sources = grads
        if not coded and (self.plan.any_sharded or set(map(type, grads.values())) != {Tensor}):
            params = [self._params[position] for position in grads]
            sources = dict(zip(grads, local_gradients(list(grads.values()), params), strict=True))
        while stale := self.plan.stale_among(sources):
            self._bind(sources, {} if coded else grads, stale)
            if self.follow_groups(self._recipes):  # state that starts anew moves its group's seed on
                break
        if self._known_streams != len(self._streams.used):
            self._known_streams = len(self._streams.used)
            for slot in self.plan.slots.values():
                self._streams.record(dict.values(slot.state() or {}))
        self._streams.record(sources.values())
        step.sources = sources
        selection = self.plan.select(sources)
        if selection.any_portable:  # torch ops copy by themselves, what kernels may have written
            self.store.wait_for_copies()
        phases.point(selection, step)
        return selection

    def new_slot(self, member: Member, stages: Sequence[Stage], *sources: Tensor) -> Slot:
        position, param, group, _ = member
        runtime = runtime_for(member, stages, *sources)
        seed = seeds.seed_for(group, position)
        slot = None
        for number, (rule, storage) in reversed(list(enumerate(stages))):
            slot = Slot(
                position,
                self._numbers[position],
                param,
                rule,
                storage,
                self._backend(runtime, param, number),
                partial(_state_of, self.store, param),
                storage.grid(local_part(param).shape),
                noise_seed=seed ^ number * _SECOND_STAGE_SEED,
                noise_offset=first_element(param),
                then=slot,
            )
        assert slot is not None
        return slot

    def _backend(self, runtime: Runtime | None, param: Tensor, stage: int) -> Backend:
        local = local_part(param)
        key = runtime, local.device, stage
        if key in self._backends:
            return self._backends[key]
        backend: Backend
        if runtime is None:
            backend = Portable(local.device, self.plan.count)
        elif not local.is_cpu and any(recipe.offload for recipe in self._recipes):
            # For the groups that stay on the device too, so that one kernel takes the norm, in its usual order.
            backend = OffloadingKernels(runtime, self.plan.count, self.store.staging_for(param))
        else:
            backend = Kernels(runtime, self.plan.count)
        return self._backends.setdefault(key, backend)

    def _bind(self, sources: Mapping[int, Tensor], grads: Mapping[int, Tensor], stale: list[int]) -> None:
        store = self.store
        plan = self.plan
        params = self._params
        resting = {index: params[index] for index in plan.slots.keys() - sources.keys()}
        overlapping = check_step(store.groups, {index: params[index] for index in sources}, grads, resting)
        for index in *stale, *overlapping:
            plan.unbind(index)
        counters = {id(dict.get(slot.state() or {}, "step")) for slot in plan.slots.values()}
        for index in stale:
            number = self._numbers[index]
            store.norm_ranks.check_mesh(number, params[index])
            member = Member(index, params[index], store.groups[number], self._recipes[number])
            slot = self._make_slot(self, member, sources[index])
            state = slot.state()
            if id(state["step"]) in counters:  # shared with another parameter, it would count twice
                state["step"] = state["step"].clone()
            counters.add(id(state["step"]))
            self._streams.record(dict.values(state))
            plan.bind(slot, sources[index])


def _state_of(store: StateStore, param: Tensor) -> Any:
    return store.states.get(param)
