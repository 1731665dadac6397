"""Keeps a step's plan for as long as nothing that it records has changed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from halfstep.ops import backends
from halfstep.ops.rule import Hyper
from halfstep.ops.runtimes.base import Runtime
from halfstep.ops.step.measure import verdict_without_gradients
from halfstep.ops.step.plan import StepPlan
from halfstep.ops.step.result import StepResult
from halfstep.ops.step.target import Target, Variant
from halfstep.ops.tensors.fingerprint import Fingerprint
from halfstep.ops.tensors.layout import addresses_of, is_addressable
from halfstep.ops.tensors.sharding import first_element, is_sharded, local_part, placed_like
from halfstep.optimizers.common.naming import describe_parameter
from halfstep.optimizers.common.options import Group
from halfstep.optimizers.common.parameters import check_step, parameters_of
from halfstep.optimizers.state.convert import State, StateError, converted, fits, new_state
from halfstep.optimizers.state.recipe import Recipe

_grad = attrgetter("grad")
_SEED_SPACING = 0x632BE5AB  # so that nearby seeds give different tensors different noise


def settle_state(
    states: dict[Tensor, State], groups: Sequence[Group], index: int, param: Tensor, recipe: Recipe
) -> State:
    """The parameter's state in the recipe's formats: made if it is missing, converted if someone has replaced it."""
    storage, state = recipe.storage_for(param), states.get(param)
    if state and fits(state, param, storage):
        return state
    backends.refuse_capture(param.device)  # each replay would clear the state
    try:
        states[param] = converted(state, param, recipe.rule, storage) if state else new_state(param, storage)
    except StateError as error:
        raise ValueError(f"The state of {describe_parameter(groups, index)} {error}.") from None
    return states[param]


def choose_runtime(group: Group, variant: Variant, hyper: Hyper, *tensors: Tensor) -> Runtime | None:
    backend = backends.checked_backend(group["backend"])
    return backends.select(backend, list(map(local_part, tensors)), (variant, hyper))


class Planner:
    """Users and frameworks replace weights, gradients and state behind an optimizer's back, and a kernel would
    write through the stale address. So every step compares all that the tables hold with the tensors as they are.
    """

    def __init__(self) -> None:
        self._plan: StepPlan | None = None
        self._outline: list[Any] = []
        self._fingerprint = Fingerprint([])
        self._known_places: list[list[int]] = []
        self._params: list[Tensor] = []
        self._owners: list[State] = []
        self._keys: list[str] = []
        self._addressed: list[bool] = []
        self._sharded = False

    def step(
        self,
        groups: Sequence[Group],
        states: dict[Tensor, State],
        recipes: Sequence[Recipe],
        hypers: Sequence[Hyper],
        scale: float | Tensor | None,
        max_norm: float | None,
    ) -> StepResult:
        params = parameters_of(groups)
        grads = {index: grad for index, grad in enumerate(map(_grad, params)) if grad is not None}
        if not grads:
            device = params[0].device if params else torch.device("cpu")
            measured = scale is not None or max_norm
            return verdict_without_gradients(device, scale) if measured else StepResult.unmeasured(device)
        local_grads = grads
        if set(map(type, grads.values())) != {Tensor}:
            grads = {index: placed_like(grad, params[index]) for index, grad in grads.items()}
            local_grads = {index: local_part(grad) for index, grad in grads.items()}
        parts = list(local_grads.values())
        settings = [(len(group["params"]), group["backend"], group["seed"]) for group in groups]
        outline = [list(map(id, params)), list(grads), recipes, settings]

        if self._plan is None or outline != self._outline or self._changed(states, parts):
            self._plan = None
            check_step(groups, {index: params[index] for index in grads})
            plan = self._build(groups, states, recipes, hypers, grads)
            tensors = self._watched()
            self._fingerprint, self._addressed = Fingerprint(tensors + parts), list(map(is_addressable, tensors))
            self._plan, self._outline, self._known_places = plan, outline, self._places(states, tensors)
        result = self._plan.run(local_grads, hypers, scale, max_norm)
        torch.autograd.graph.increment_version(self._params)
        return result

    def _changed(self, states: dict[Tensor, State], grads: list[Tensor]) -> bool:
        """This runs at every step, so its loops stay in C."""
        tensors = self._watched()
        return not self._fingerprint.matches(tensors + grads) or self._places(states, tensors) != self._known_places

    def _watched(self) -> list[Any]:
        tensors = [*self._params, *map(dict.get, self._owners, self._keys)]
        return list(map(local_part, tensors)) if self._sharded else tensors

    def _places(self, states: dict[Tensor, State], tensors: list[Tensor]) -> list[list[int]]:
        addresses = addresses_of(itertools.compress(tensors, self._addressed))
        return [addresses, list(map(id, map(states.get, self._params)))]

    def _build(
        self,
        groups: Sequence[Group],
        states: dict[Tensor, State],
        recipes: Sequence[Recipe],
        hypers: Sequence[Hyper],
        grads: dict[int, Tensor],
    ) -> StepPlan:
        members = [(number, param) for number, group in enumerate(groups) for param in group["params"]]
        targets, runtimes, counters = [], [], set()
        for index, grad in grads.items():
            number, param = members[index]
            group, recipe = groups[number], recipes[number]
            variant = Variant(recipe.rule, recipe.storage_for(param), grad.dtype)
            runtimes.append(choose_runtime(group, variant, hypers[number], param, grad))
            state = settle_state(states, groups, index, param, recipe)
            if state["step"] in counters:  # shared with another parameter, it would count twice
                state["step"] = state["step"].clone()
            counters.add(state["step"])
            seed = (group["seed"] * _SEED_SPACING + index) % 2**32
            targets.append(Target(index, number, param, state, variant, seed, first_element(param)))

        self._params = [target.param for target in targets]
        self._sharded = any(map(is_sharded, self._params))
        entries = [(t.state, key) for t in targets for key in ("step", *t.variant.storage.tensors(()))]
        # Holding the state's dicts also means that no new dict can take the id of an old one.
        self._owners, self._keys = [owner for owner, _ in entries], [key for _, key in entries]
        return StepPlan(targets, runtimes, grads, len(members))
