"""The one owner of an optimizer's groups and state. The layers below get this, and never the optimizer."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from halfstep.ops import backends
from halfstep.ops.formats.storage import Storage
from halfstep.ops.offload.host_memory import require_host_memory
from halfstep.ops.offload.staging import Staging, staging_on
from halfstep.ops.step.ranks import NormRanks
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.common.naming import describe_parameter
from halfstep.optimizers.common.options import Group
from halfstep.optimizers.common.parameters import find_parameter, is_trainable, parameters_of
from halfstep.optimizers.state import convert, low_bits, migrate, seeds
from halfstep.optimizers.state.allocate import Layout
from halfstep.optimizers.state.entry import Entry, OffloadedEntry, StateError
from halfstep.optimizers.state.recipe import Recipe
from halfstep.optimizers.state.replicas import broadcast_low_bits


class Member(NamedTuple):
    position: int  # among all parameters
    param: Tensor
    group: Group
    recipe: Recipe

    @property
    def storage(self) -> Storage:
        return self.recipe.storage_for(self.param)

    @property
    def is_offloaded(self) -> bool:
        return self.recipe.offloads(self.param)


class StateStore:
    def __init__(self, optimizer: Optimizer, staging_mb: float) -> None:
        #: The optimizer, for its public hooks. A strong reference would keep its state from being freed at once.
        self.rules: Any = weakref.proxy(optimizer)
        self.staging_mb = staging_mb
        self.groups: list[Group] = []
        self.states: dict[Any, Any] = {}
        self.norm_ranks = NormRanks()
        #: The weights by the ids of their parameters, while the model holds their averages.
        self.set_aside: dict[int, Tensor] | None = None
        self.template: list[Any] = []  # see arrival.py
        self.stagings: dict[torch.device, Staging] = {}
        self._places: dict[int, Any] = {}
        self._has_stepped = False

    @property
    def params(self) -> list[Tensor]:
        return parameters_of(self.groups)

    @property
    def group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self.groups]

    @property
    def device(self) -> torch.device:
        shaped = (param for group in self.groups for param in group["params"] if not is_lazy(param))
        return next((local_part(param).device for param in shaped), torch.device("cpu"))

    def describe(self, position: int) -> str:
        return describe_parameter(self.groups, position)

    def member(self, param: Tensor) -> Member:
        position, group = find_parameter(self.groups, param, self._places)
        return Member(position, param, group, self.rules.recipe_for(group))

    def members(self) -> Iterator[Member]:
        position = 0
        for group in self.groups:
            recipe = self.rules.recipe_for(group)
            for param in group["params"]:
                yield Member(position, param, group, recipe)
                position += 1

    def trained(self) -> Iterator[Member]:
        return (member for member in self.members() if is_trainable(member.param) or self.has_state(member.param))

    def with_state(self) -> Iterator[Member]:
        return (member for member in self.members() if self.has_state(member.param))

    def has_state(self, param: Tensor) -> bool:
        return bool(self.states.get(param)) and not is_lazy(param)

    def refuse_while_averaged(self, problem: str = "") -> None:
        if self.set_aside is not None:
            raise RuntimeError(f"The model holds its averaged weights{problem}. Leave averaged_weights() first.")

    def begin_step(self) -> None:
        """Call once for each step, before asking for the groups' recipes."""
        self.refuse_while_averaged()
        if not self._has_stepped:
            self.require_host_memory()
            broadcast_low_bits(self.params)
            self._has_stepped = True
        for group in filter(migrate.is_old, self.groups):
            self._upgrade(group)

    def make_state(self) -> None:
        self.require_host_memory()
        for member in self.trained():
            self.state_for(member)

    def state_for(self, member: Member) -> Entry:
        """The state in the group's formats, whatever users and libraries have done to it. It is made if need be."""
        state = self.entry_for(member)
        layout = Layout(member.param, member.storage, member.is_offloaded)
        own_keys = state.keys() - convert.other_items(state, layout.storage).keys()
        if not own_keys == layout.usable(state).keys() == {"step", *layout.storage.tensors(())}:
            self._convert(member, layout, state)
        state.formats = layout.storage.moments
        return state

    def with_low_bits(self, member: Member) -> Entry:
        """The same, and it then holds the weight's low bits."""
        low_bits.put_into(self.entry_for(member), member.param, member.storage.weight)
        state = self.state_for(member)
        low_bits.record_of(member.param).assign(member.param, state)
        return state

    def ready_for_update(self, member: Member) -> Entry:
        """The same for a weight that is about to move."""
        state = self.with_low_bits(member)
        if member.storage.stochastic:
            seeds.remember(member.group, member.param)
        return state

    def entry_for(self, member: Member) -> Entry:
        """The parameter's dict, with whatever is in it."""
        entry = self.states.get(member.param, {})
        if not isinstance(entry, Entry):
            entry = self.states[member.param] = Entry(entry)
        for form in entry.formats:
            dtype = getattr(dict.get(entry, form.key), "dtype", form.dtype)
            if dtype != form.dtype and form.scale_key in entry:
                error = convert.wrong_dtype(form.key, dtype)
                raise ValueError(f"The state of {self.describe(member.position)} {error}.")
        if member.is_offloaded:
            entry.__class__ = OffloadedEntry
            entry.wait = self.staging_for(member.param).wait
        return entry

    def staging_for(self, param: Tensor) -> Staging:
        device = local_part(param).device
        return self.stagings.setdefault(device, staging_on(device, int(self.staging_mb * 10**6)))

    def wait_for_copies(self) -> None:
        for staging in self.stagings.values():
            staging.wait()

    def require_host_memory(self) -> None:
        """Raises MemoryError, before anything is pinned, unless the host has room for all the state to come."""
        needed = 0
        for member in self.trained():
            if not self.has_state(member.param) and member.is_offloaded:
                kept = low_bits.record_of(member.param).kept.values()  # which the state replaces
                needed += member.recipe.offloaded_bytes(member.param) - sum(local_part(t).nbytes for t in kept)
        with self.explaining_host_memory():
            require_host_memory(needed)

    @staticmethod
    @contextlib.contextmanager
    def explaining_host_memory() -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            raise MemoryError(
                f"offload=True does not fit in the host's memory: {error}. With moments='int4', weights='split4' and "
                "second_moment='factored', AdamW's state needs 1.04 bytes a parameter. Or offload only some groups."
            ) from None

    @torch.no_grad()
    def _convert(self, member: Member, layout: Layout, state: Entry) -> None:
        backends.refuse_capture(member.param.device)  # each replay would clear the state
        try:
            found, source = convert.recognised(state, member.param, member.recipe.rule, layout.storage)
        except StateError as error:
            raise ValueError(f"The state of {self.describe(member.position)} {error}.") from None
        fresh = convert.converted(found, source, layout, state) | convert.other_items(found, layout.storage)
        dict.clear(state)
        state.update(fresh)
        if not found["step"]:
            seeds.refresh(member.group, member.param)

    def _upgrade(self, group: Group) -> None:
        backends.refuse_capture(self.device)
        # Each is put in order first, so that nothing changes unless all of them fit.
        states = {param: self.state_for(self.member(param)) for param in group["params"] if self.has_state(param)}
        group["format_version"] = migrate.VERSION
        for param, state in states.items():
            migrate.make_codes_relative(state, param, self.rules.recipe_for(group), group)
