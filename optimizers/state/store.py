"""The one owner of an optimizer's groups and state. The layers below get this, and never the optimizer."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakTensorKeyDictionary

from halfstep.ops import backends
from halfstep.ops.errors import warn_once
from halfstep.ops.formats.storage import Storage
from halfstep.ops.offload.staging import Staging
from halfstep.ops.rule import Hyper, Rule
from halfstep.ops.step.phases import Stages
from halfstep.ops.step.ranks import NormRanks
from halfstep.ops.step.slot import Slot
from halfstep.ops.tensors.sharding import as_part_of, is_sharded, local_part
from halfstep.optimizers.common import callers
from halfstep.optimizers.common.naming import describe_parameter
from halfstep.optimizers.common.options import Group, clip_norm_of, hyper_of
from halfstep.optimizers.common.parameters import ParameterFinder, is_trainable, parameters_of
from halfstep.optimizers.state import low_bits, placement, released_codes, seeds
from halfstep.optimizers.state.allocate import State, StateError, fits
from halfstep.optimizers.state.convert import converted, format_keys, starts_again
from halfstep.optimizers.state.edits import CodeVersions
from halfstep.optimizers.state.entry import Entry, OffloadedEntry
from halfstep.optimizers.state.recipe import Recipe
from halfstep.optimizers.state.upgrade import upgrade
from halfstep.torch_compat import version_of


class Rules(Protocol):
    """The public hooks of `FusedOptimizer`."""

    defaults: dict[str, Any]

    @property
    def built_options(self) -> tuple[str, ...]: ...

    def rule(self, group: Group) -> Rule: ...

    def recipe_for(self, group: Group) -> Recipe: ...

    def check_group(self, group: Group) -> None: ...

    def transform_directions(self, slots: list[Slot], stages: Stages) -> None: ...


class Member(NamedTuple):
    position: int  # among all parameters
    param: Tensor
    group: Group
    recipe: Recipe


class Settings(NamedTuple):
    """The groups' options as a step finds them, one of each for each group, and what all groups share."""

    recipes: Sequence[Recipe]
    hypers: Sequence[Hyper]
    scale: float | Tensor | None
    max_norm: float | None

    @property
    def measures(self) -> bool:
        return self.scale is not None or bool(self.max_norm)


class StateStore:
    def __init__(self, rules: Rules, staging_mb: float) -> None:
        self.rules: Rules = weakref.proxy(rules)  # or dropping the optimizer would not free its state at once
        self.name, self.staging_mb = type(rules).__name__, staging_mb
        self.groups: list[Group] = []
        self.states: dict[Any, Any] = defaultdict(Entry)
        self.norm_ranks = NormRanks()
        #: The weights by the ids of their parameters, while the model holds their averages.
        self.set_aside: dict[int, Tensor] | None = None
        self.code_versions = CodeVersions()
        self.offloading = False  # whether any group does, as of the last step
        self.stagings: dict[torch.device, Staging] = {}
        self._finder = ParameterFinder()
        self._blanks = WeakTensorKeyDictionary()  # zeros that only hold the place of low bits, with their versions

    @property
    def params(self) -> list[Tensor]:
        return parameters_of(self.groups)

    @property
    def group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self.groups]

    @property
    def device(self) -> torch.device:
        for group in self.groups:
            for param in group["params"]:
                if not is_lazy(param):
                    return local_part(param).device
        return torch.device("cpu")

    def describe(self, position: int) -> str:
        return describe_parameter(self.groups, position)

    def weak_namer(self) -> Callable[[Tensor], str]:
        """Describes a parameter, without keeping the state alive."""
        store = weakref.proxy(self)
        return lambda param: store.describe(store.member(param).position)

    def member(self, param: Tensor) -> Member:
        position, group = self._finder.find(self.groups, param)
        return Member(position, param, group, self.rules.recipe_for(group))

    def members(self) -> Iterator[Member]:
        first = 0
        for group in self.groups:
            recipe = self.rules.recipe_for(group)
            yield from (Member(position, param, group, recipe) for position, param in enumerate(group["params"], first))
            first += len(group["params"])

    def trained(self) -> Iterator[Member]:
        return (member for member in self.members() if is_trainable(member.param) or self.has_state(member.param))

    def has_state(self, param: Tensor) -> bool:
        return bool(self.states.get(param)) and not is_lazy(param)

    def settings(self, scale: float | Tensor | None) -> Settings:
        """Checks all that a step can refuse before it has seen a gradient."""
        self.refuse_while_averaged()
        for group in self.groups:
            self.rules.check_group(group)
            if released_codes.is_old(group):
                self._upgrade(group)
        max_norm, recipes = clip_norm_of(self.groups), list(map(self.rules.recipe_for, self.groups))
        if max_norm or scale is not None or any(recipe.rule.layerwise for recipe in recipes):
            callers.refuse_flat_shards(self.groups)
        hypers = [hyper_of(group, recipe.rule) for group, recipe in zip(self.groups, recipes, strict=True)]
        return Settings(recipes, hypers, scale, max_norm)

    def total(self, values: Tensor) -> Tensor:
        """Sums one value for each parameter, over the ranks that hold other parameters too."""
        return self.norm_ranks.total(values, self.group_sizes)

    def refuse_while_averaged(self, problem: str = "") -> None:
        if self.set_aside is not None:
            raise RuntimeError(f"The model holds its averaged weights{problem}. Leave averaged_weights() first.")

    def begin_step(self) -> None:
        self.refuse_while_averaged()
        for group in filter(released_codes.is_old, self.groups):
            self._upgrade(group)

    def make_state(self) -> None:
        for member in self.trained():
            self.settle(member)

    def state_for(self, member: Member) -> State:
        return self.settle(member)[0]

    def ready_for_update(self, member: Member, order: tuple[int, ...] | None = None) -> State:
        state, storage = self.claim(member)
        if storage.stochastic:
            seeds.remember(member.group, member.param)
        if placement.offloads(member.param, member.recipe):
            with self.explaining_host_memory():
                state.update(placement.in_walk_order(state, member.param, storage, order))
        return state

    def settle(self, member: Member) -> tuple[State, Storage]:
        """The state in the group's formats, in the same dict, whatever users and libraries have done to it."""
        _, param, group, recipe = member
        state, storage = self.states.get(param), recipe.storage_for(param)
        if state:
            self.code_versions.warn_of_edits(state, storage)
        stale_keys = set(format_keys(storage)) - storage.tensors(()).keys()
        offloaded = placement.offloads(param, recipe)
        if (
            state
            and not stale_keys & state.keys()
            and (placement.fits_on_host if offloaded else fits)(state, param, storage)
        ):
            return self.adopt(member, state), storage
        backends.refuse_capture(param.device)  # each replay would clear the state
        state = Entry() if state is None else state
        had_low_bits = self.has_own_low_bits(state)
        starts_anew = "step" not in state and not any(key in state for form in storage.moments for key in form.keys)
        starts_anew |= starts_again(state, recipe.rule)
        try:
            settled = self.converted(state, param, recipe.rule, recipe, in_place=True, without_moments=starts_anew)
        except StateError as error:
            raise ValueError(f"The state of {self.describe(member.position)} {error}.") from None
        if starts_anew:
            seeds.refresh(group, param)
        state.update(settled)
        for key in state.keys() - settled.keys():
            del state[key]
        state = self.adopt(member, state)
        self.code_versions.note(state, storage)
        if not had_low_bits:
            self.mark_blank(state, storage)
        elif low_bits.may_have_bits(param) and (record := low_bits.record_of(param)).is_lent_to(state):
            record.lend(param, storage.weight, state)
        return state, storage

    def converted(self, saved: Mapping[str, Any], param: Tensor, rule: Rule, recipe: Recipe, **how: bool) -> State:
        """Offloaded state is converted on the host, so that it never needs room on the device."""
        storage = recipe.storage_for(param)
        if not placement.offloads(param, recipe):
            return converted(saved, param, rule, storage, **how)
        with self.explaining_host_memory():
            state = converted(saved, placement.stand_in(param, saved), rule, storage, **how)
            return placement.placed(state, param, storage)

    def adopt(self, member: Member, state: State) -> State:
        """Puts an entry in place, as one that waits for its copies if it is offloaded."""
        if placement.offloads(member.param, member.recipe):
            state = state if isinstance(state, Entry) else Entry(state)
            state.__class__, state.wait = OffloadedEntry, self.staging_for(member.param).wait  # type: ignore[attr-defined]
        self.states[member.param] = state
        return state

    def staging_for(self, param: Tensor) -> Staging:
        device = local_part(param).device
        if device not in self.stagings:
            self.stagings[device] = Staging(device, int(self.staging_mb * 10**6))
        return self.stagings[device]

    def wait_for_copies(self) -> None:
        for staging in self.stagings.values():
            staging.wait()

    @contextlib.contextmanager
    def explaining_host_memory(self) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            members = [member for member in self.trained() if placement.offloads(member.param, member.recipe)]
            needed = sum(placement.offloaded_bytes(m.param, m.recipe.storage_for(m.param)) for m in members)
            elements = sum(local_part(member.param).numel() for member in members)
            raise MemoryError(
                f"offload=True needs {needed / 1e9:.3g} GB of the host's memory for this optimizer's state, and "
                f"gradients='int8' {elements / 1e9:.3g} GB more, but {error}. No weight or state was lost. With "
                f"moments='int4', second_moment='factored' and weights='split4', AdamW's state needs "
                f"{1.04 * elements / 1e9:.3g} GB. Or offload only some groups."
            ) from None

    def claim(self, member: Member) -> tuple[State, Storage]:
        """Settles the state of a weight that is about to move, and borrows the weight's low bits for it."""
        param = member.param
        if not (low_bits.may_have_bits(param) or member.recipe.storage_for(param).weight.key):
            return self.settle(member)
        record, form = low_bits.record_of(param), member.recipe.storage_for(param).weight
        if form.key and not self.has_own_low_bits(self.states.get(param) or {}) and (bits := record.bits_for(param)):
            _warn_of_replicas(record, param)
            extra, state = low_bits.in_format(local_part(param).detach(), bits, form), self.states[param]
            for key in low_bits.KEYS:
                state.pop(key, None)
            # The tensor itself where it fits, so that two optimizers can take turns at no cost.
            lent = record.tensor if local_part(record.tensor) is extra and is_sharded(record.tensor) else None
            state[form.key] = as_part_of(extra, param, form.stored_shape(param.shape)) if lent is None else lent
        state, storage = self.settle(member)
        self._blanks.pop(state.get(storage.weight.key, param), None)
        record.lend(param, storage.weight, state)
        return state, storage

    def _upgrade(self, group: Group) -> None:
        members = [self.member(param) for param in group["params"] if self.has_state(param)]
        models = [placement.stand_in(m.param) if placement.offloads(m.param, m.recipe) else m.param for m in members]
        states = {model: self.settle(member)[0] for model, member in zip(models, members, strict=True)}
        upgrade(states, {**group, "params": models}, self.rules.recipe_for)
        group["format_version"] = released_codes.VERSION

    def lend_low_bits(self, without_state: Mapping[int, Mapping[str, Any]]) -> None:
        """Tells weights that were copied or unpickled of their low bits: these by position, or those in their state."""
        for position, param, _, recipe in self.members():
            if position in without_state:
                low_bits.restore(param, without_state[position])
            elif self.has_state(param) and (form := recipe.storage_for(param).weight).key in self.states[param]:
                low_bits.record_of(param).lend(param, form, self.states[param])

    def has_own_low_bits(self, state: State) -> bool:
        tensors = [state[key] for key in low_bits.KEYS if isinstance(state.get(key), Tensor)]
        return any(tensor not in self._blanks or self._blanks[tensor] != version_of(tensor) for tensor in tensors)

    def mark_blank(self, state: State, storage: Storage) -> None:
        """The weight's own bits are taken only when they are needed, because it may yet be overwritten."""
        if (tensor := state.get(storage.weight.key)) is not None and not tensor.is_inference():
            self._blanks[tensor] = version_of(tensor)


def _warn_of_replicas(record: low_bits.LowBits, param: Tensor) -> None:
    on_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if on_ranks and not is_sharded(param) and record.has_overwritten_rows(param):
        warn_once(
            "Some weights were overwritten after cast_model, so their low bits are dropped on this rank. If DDP did "
            "that, the replicas now differ in those bits: build the model from the same seed on every rank."
        )
