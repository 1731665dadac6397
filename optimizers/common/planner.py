"""Keeps a slot for each parameter that has had a gradient, and makes it anew only when something has changed."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from halfstep.ops import backends
from halfstep.ops.formats.gradients import plain_gradient
from halfstep.ops.formats.storage import Storage, grid_of
from halfstep.ops.kernels.update import Kernels
from halfstep.ops.portable.update import Portable
from halfstep.ops.runtimes.base import Runtime
from halfstep.ops.step.plan import Plan, Selection
from halfstep.ops.step.slot import Kind, Slot, Stage, stages_of
from halfstep.ops.step.watch import Watch
from halfstep.ops.tensors.layout import memory_order
from halfstep.ops.tensors.sharding import first_element, local_part, placed_like
from halfstep.optimizers.common.options import Group
from halfstep.optimizers.common.parameters import check_step, parameters_of
from halfstep.optimizers.state.recipe import Recipe
from halfstep.optimizers.state.settle import remember_noise, settle_state

if TYPE_CHECKING:
    from halfstep.optimizers.base import FusedOptimizer

_SEED_SPACING = 0x632BE5AB  # so that nearby seeds give different tensors different noise


def choose_runtime(group: Group, stages: Sequence[Stage], *tensors: Tensor) -> Runtime | None:
    return backends.select(backends.checked_backend(group["backend"]), list(map(local_part, tensors)), stages, group)


class Planner:
    """For gradients that are plain floats. A subclass may read them from elsewhere, or do other work with them."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self._optimizer: Any = weakref.proxy(optimizer)  # or dropping the optimizer would not free its state at once
        self.forget()

    def forget(self) -> None:
        self._plan, self._watch = Plan([]), Watch()
        self._outline: object = None

    def select(self, recipes: Sequence[Recipe], grads: Mapping[int, Tensor]) -> tuple[Selection, Mapping[int, Tensor]]:
        """The slots for these gradients, which are given by position, and this rank's part of each gradient."""
        params = parameters_of(self._optimizer.param_groups)
        sources = grads
        if set(map(type, grads.values())) != {Tensor} or self._plan.any_sharded:
            sources = self._local_gradients(params, grads)
        while True:  # again after binding, because state that starts anew moves its group's seed on
            self._follow_groups(params, recipes)
            if sources.keys() <= self._plan.slots.keys():
                selection = self._plan.select(sources)
                if all(self._fits(kind, sources) for kind in selection.kinds):
                    return selection, sources
            slots = self._plan.slots
            stale = [i for i in sources if i not in slots or not self._fits(Kind.of([i], slots), sources)]
            self._bind(params, recipes, grads, sources, stale)
            if self._outline_of(params, recipes) == self._outline:
                return self._plan.select(sources), sources

    def _outline_of(self, params: list[Tensor], recipes: Sequence[Recipe]) -> object:
        settings = [(len(group["params"]), group["backend"], group["seed"]) for group in self._optimizer.param_groups]
        return list(map(id, params)), recipes, settings, id(self._optimizer._norm_ranks)

    def _follow_groups(self, params: list[Tensor], recipes: Sequence[Recipe]) -> None:
        if (outline := self._outline_of(params, recipes)) != self._outline:
            sizes = [len(group["params"]) for group in self._optimizer.param_groups]
            self._plan, self._watch = Plan(sizes, self._optimizer._norm_ranks), Watch()
            self._outline = outline

    def _fits(self, kind: Kind, sources: Mapping[int, Tensor]) -> bool:
        return self._watch.unchanged(kind, sources, self._states_of(kind))

    def _bind(
        self,
        params: list[Tensor],
        recipes: Sequence[Recipe],
        grads: Mapping[int, Tensor],
        sources: Mapping[int, Tensor],
        stale: list[int],
    ) -> None:
        groups, plan = self._optimizer.param_groups, self._plan
        for index in stale:
            plan.unbind(index)
        resting = {index: params[index] for index in plan.slots.keys() - sources.keys()}
        for index in check_step(groups, {i: params[i] for i in sources}, self._checked(grads), resting):
            plan.unbind(index)
        numbers = [number for number, group in enumerate(groups) for _ in group["params"]]
        counters = {id(self._optimizer.state.get(params[index], {}).get("step")) for index in plan.slots}
        for index in stale:
            slot = self._make_slot(index, numbers[index], params[index], recipes[numbers[index]], sources[index])
            state = self._optimizer.state[slot.param]
            if id(state["step"]) in counters:  # shared with another parameter, it would count twice
                state["step"] = state["step"].clone()
            counters.add(id(state["step"]))
            self._watch.record(slot, sources[index])
            plan.bind(slot, sources[index])

    def _make_slot(self, index: int, number: int, param: Tensor, recipe: Recipe, source: Tensor) -> Slot:
        optimizer, weight = self._optimizer, local_part(param)
        group, storage = optimizer.param_groups[number], self._storage(recipe, param, source)
        optimizer._norm_ranks.check_mesh(number, param)
        first, *later = stages = self._stages(recipe, storage, weight.device)
        runtime = choose_runtime(group, stages, param, *([] if first.storage.gradient.scaled else [source]))
        settle_state(optimizer.state, optimizer.param_groups, index, param, group, recipe.rule, storage)
        if storage.stochastic:
            remember_noise(group, param)
        grid = grid_of(weight.shape, storage.scaled)
        backend = Portable(weight.device) if runtime is None else Kernels(runtime)
        slot = Slot(index, number, param, *first, backend, lambda: optimizer.state.get(param), grid)
        slot.noise_seed, slot.noise_offset = (group["seed"] * _SEED_SPACING + index) % 2**32, first_element(param)
        if later:
            rule, formats = later[0]
            flat = grid_of(weight.shape, by_rows=False)
            # Other bits than those with which the first stage rounded the moments.
            slot.then = replace(slot, rule=rule, storage=formats, grid=flat, noise_seed=slot.noise_seed ^ 1 << 31)
        elif not first.storage.depends_on_order and source.stride() == weight.stride():
            slot.order = memory_order(weight)
        return slot

    def _states_of(self, kind: Kind) -> list[Any]:
        """What each slot's `state` returns, but sooner."""
        return list(map(self._optimizer.state.get, kind.params))

    def _local_gradients(self, params: list[Tensor], grads: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        return {index: local_part(placed_like(grad, params[index])) for index, grad in grads.items()}

    def _checked(self, grads: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        """Those that come from the user, and so may be unfit."""
        return grads

    def _storage(self, recipe: Recipe, param: Tensor, source: Tensor) -> Storage:
        return recipe.storage_for(param, plain_gradient(source.dtype))

    def _stages(self, recipe: Recipe, storage: Storage, device: torch.device) -> list[Stage]:
        return stages_of(recipe.rule, storage, device)
