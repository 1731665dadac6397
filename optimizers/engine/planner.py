"""Keeps a slot for each parameter that has had a gradient, and makes it anew only when something has changed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.step import phases
from halfstep.ops.step.plan import Plan, Selection
from halfstep.ops.step.slot import Kind, Slot
from halfstep.ops.tensors.sharding import local_gradients, local_part
from halfstep.optimizers.common.parameters import check_step
from halfstep.optimizers.engine.binding import Binding
from halfstep.optimizers.engine.interrupts import uninterrupted
from halfstep.optimizers.engine.watch import Watch
from halfstep.optimizers.state import low_bits
from halfstep.optimizers.state.placement import in_walk_order, offloads
from halfstep.optimizers.state.recipe import Recipe
from halfstep.optimizers.state.store import Member, StateStore
from halfstep.torch_compat import version_of

Phases = Sequence[Callable[[phases.Step], None]]


class Planner:
    """`bind` says where a new slot's tensors are, given this rank's part of its gradient.

    The slots' state is the store's, unless `state_of` looks it up. With `coded`, the gradients are not the user's
    but the codes of 8-bit buffers.
    """

    def __init__(
        self,
        store: StateStore,
        bind: Callable[[Member, Tensor], Binding],
        state_of: Callable[[Tensor], Any] | None = None,
        coded: bool = False,
    ) -> None:
        self._store, self._bind_one, self._state_of, self._coded = store, bind, state_of, coded
        self._streams: dict[int, Any] = {}
        self.forget()

    def forget(self) -> None:
        self._outline: object = None
        self.params: list[Tensor] = []
        self._recipes: Sequence[Recipe] = []
        self._plan, self._watch = Plan([]), Watch()
        self._records: dict[int, low_bits.LowBits] = {}

    def follow_groups(self, recipes: Sequence[Recipe]) -> bool:
        """Call once for each step, before `select`. Returns whether the slots so far are still good."""
        store, params = self._store, self._store.params
        settings = [(len(group["params"]), group["backend"], group["seed"]) for group in store.groups]
        outline = list(map(id, params)), recipes, settings, id(store.norm_ranks)
        if outline == self._outline:
            return True
        self.forget()
        self._outline, self.params, self._recipes = outline, params, recipes
        self._plan, store.offloading = Plan(store.group_sizes, store.norm_ranks), any(each.offload for each in recipes)
        return False

    def select(self, grads: Mapping[int, Tensor]) -> tuple[Selection, Mapping[int, Tensor]]:
        """The slots for these gradients, which are given by position, and this rank's part of each gradient."""
        sources = grads
        if not self._coded and (self._plan.any_sharded or set(map(type, grads.values())) != {Tensor}):
            params = list(map(self.params.__getitem__, grads))
            sources = dict(zip(grads, local_gradients(list(grads.values()), params), strict=True))
        state_of = self._state_of or self._store.states.get
        while True:
            slots = self._plan.slots
            if sources.keys() <= slots.keys():
                selection = self._plan.select(sources)
                if self._watch.all_unchanged(selection, sources, state_of):
                    return selection, sources
            fitting = {
                i for i in sources if i in slots and self._watch.unchanged(Kind.of([i], slots), sources, state_of)
            }
            self._bind(grads, sources, [index for index in sources if index not in fitting])
            if self.follow_groups(self._recipes):  # state that starts anew moves its group's seed on
                return self._plan.select(sources), sources

    def run(self, step: phases.Step, sequence: Phases, grads: dict[int, Tensor]) -> None:
        """Removes from `grads` all that must not be applied again, also if the step fails half way."""

        def work() -> None:
            try:
                step.run(sequence)
                self._note_versions(step.selection)
                grads.clear()
            except BaseException:
                self._after_failure(step, grads)
                raise

        uninterrupted(work)

    def use_on(self, stream: Any, sources: Mapping[int, Tensor]) -> None:
        """Keeps the allocator from reusing these gradients, and any state, while this CUDA stream may be at them."""
        for source in sources.values():
            if source.device == stream.device:
                source.record_stream(stream)
        for other in (
            (stream, torch.cuda.default_stream(stream.device)) if stream.cuda_stream not in self._streams else ()
        ):
            self._streams[other.cuda_stream] = other
            for slot in self._plan.slots.values():
                _record_state(slot, other)

    def _bind(self, grads: Mapping[int, Tensor], sources: Mapping[int, Tensor], stale: list[int]) -> None:
        store, plan, params = self._store, self._plan, self.params
        for index in stale:
            plan.unbind(index)
        resting = {index: params[index] for index in plan.slots.keys() - sources.keys()}
        for index in check_step(store.groups, {i: params[i] for i in sources}, {} if self._coded else grads, resting):
            plan.unbind(index)
        numbers = [number for number, size in enumerate(plan.group_sizes) for _ in range(size)]
        counters = {id(store.states.get(params[index], {}).get("step")) for index in plan.slots}
        for index in stale:
            param, number = params[index], numbers[index]
            member = Member(index, param, store.groups[number], self._recipes[number])
            store.norm_ranks.check_mesh(number, param)
            slot = self._bind_one(member, sources[index]).slot(member, number, sources[index])
            state = store.states[param]
            if self._state_of is None and offloads(param, member.recipe):
                with store.explaining_host_memory():
                    state.update(in_walk_order(state, param, member.recipe.storage_for(param), slot.order))
            if id(state["step"]) in counters:  # shared with another parameter, it would count twice
                state["step"] = state["step"].clone()
            counters.add(id(state["step"]))
            if (slot.then or slot).storage.weight.key and not param.is_inference():
                self._records[index] = low_bits.record_of(param)
            for stream in self._streams.values():
                _record_state(slot, stream)
            self._watch.record(slot, sources[index])
            plan.bind(slot, sources[index])

    def _note_versions(self, selection: Selection) -> None:
        """So that the next optimizer can tell whether someone has overwritten a weight since."""
        for kind in selection.kinds if self._records else ():
            for record, param in zip(map(self._records.get, kind.indices), kind.params, strict=True):
                if record is not None:
                    record.version = version_of(param)

    @torch.no_grad()
    def _after_failure(self, step: phases.Step, grads: dict[int, Tensor]) -> None:
        moved = set(chain.from_iterable(step.moved))
        for index in moved:
            grads.pop(index, None)
        if moved and step.counts:
            phases.mark_changed(step)
            self._note_versions(step.selection)
        for index in set(chain.from_iterable(step.counted)) - moved if step.counts else ():
            count = self._plan.slots[index].state()["step"]  # it will be counted again
            skipped = torch.tensor(False) if step.correction is None else step.correction.skipped
            count -= (~(skipped[index] if skipped.dim() else skipped)).to(count)


def _record_state(slot: Slot, stream: Any) -> None:
    for tensor in map(local_part, dict.values(slot.state() or {})):
        if isinstance(tensor, Tensor) and tensor.device == stream.device:
            tensor.record_stream(stream)
