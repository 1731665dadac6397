"""The slots of one optimizer, their tables, and the one cache: that of the selections made from them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.rule import Rule
from halfstep.ops.step.backend import Backend, Tables, Update
from halfstep.ops.step.ranks import NormRanks, ShardSum
from halfstep.ops.step.result import StepResult
from halfstep.ops.step.slot import Kind, Slot
from halfstep.ops.tensors.sharding import is_sharded, local_part

# Enough for the buckets of a released backward pass. Where the set changes at every step, the oldest goes.
_KEPT_SELECTIONS = 512


class Plan:
    """`group_sizes` counts the parameters of each group. A slot is bound once, and then takes part in any step."""

    def __init__(self, group_sizes: Sequence[int], norm_ranks: NormRanks | None = None) -> None:
        self.group_sizes, self.count = group_sizes, sum(group_sizes)
        self.norm_ranks = norm_ranks or NormRanks()
        self.slots: dict[int, Slot] = {}
        self.any_sharded = False
        self._tables: dict[Backend, Tables] = {}
        self._rules: dict[Rule, int] = {}
        self._kinds: dict[tuple[Any, ...], tuple[int, int]] = {}
        self._kind_of: dict[int, tuple[int, int]] = {}
        self._selections: dict[tuple[int, ...], Selection] = {}

    @cached_property
    def second(self) -> Plan:
        """The plan of the second stages."""
        return Plan(self.group_sizes)

    def bind(self, slot: Slot, source: Tensor) -> None:
        """`source` shows what kind of tensor the slot's gradient will be."""
        self.unbind(slot.index)
        if slot.backend not in self._tables:
            self._tables[slot.backend] = slot.backend.tables(self.count)
        self._tables[slot.backend].bind(slot, source)
        if slot.then is not None:
            scratch = torch.empty(slot.weight.shape, dtype=slot.then.storage.gradient.dtype, device="meta")
            self.second.bind(slot.then, scratch)
        # Sorting by these numbers puts the slots of one kernel together, and the kernels of one rule.
        kind = (slot.backend, slot.rule, slot.storage, slot.then and slot.then.storage)
        numbers = self._rules.setdefault(slot.rule, len(self._rules)), len(self._kinds)
        self._kind_of[slot.index] = self._kinds.setdefault(kind, numbers)
        self.slots[slot.index] = slot
        self.any_sharded |= is_sharded(slot.param)

    def unbind(self, index: int) -> None:
        if self.slots.pop(index, None) is not None:
            self._selections.clear()

    def select(self, indices: Iterable[int]) -> Selection:
        """Raises KeyError if one of them is not bound."""
        key = tuple(indices)
        if key not in self._selections:
            kind_of = self._kind_of.__getitem__
            runs = [key] if len(self._kinds) == 1 else (run for _, run in groupby(sorted(key, key=kind_of), kind_of))
            kinds = [Kind.of(list(run), self.slots) for run in runs]
            while self._selections and not self._has_room_for(key):
                del self._selections[next(iter(self._selections))]
            self._selections[key] = Selection(self, kinds, self._tables)
        return self._selections[key]

    def _has_room_for(self, key: tuple[int, ...]) -> bool:
        return len(self._selections) < _KEPT_SELECTIONS and sum(map(len, self._selections)) + len(key) <= 4 * self.count


class Selection:
    """Some of a plan's slots, ready to run."""

    def __init__(self, plan: Plan, kinds: list[Kind], tables: Mapping[Backend, Tables]) -> None:
        self.plan, self.kinds = plan, kinds
        self.params = list(chain.from_iterable(kind.params for kind in kinds))
        self.device = local_part(self.params[0]).device
        by_backend: dict[Backend, list[Kind]] = defaultdict(list)
        for kind in kinds:
            by_backend[kind.first.backend].append(kind)
        self.updates = [tables[backend].select(share) for backend, share in by_backend.items()]
        self.any_factored = any(kind.first.storage.factored for kind in kinds)
        self.shard_sum = None
        if plan.any_sharded:
            slots = [slot for kind in kinds for slot in kind.slots]
            apart = {slot.index for slot in slots if plan.norm_ranks.covers(slot.group)}
            self.shard_sum = ShardSum.needed_for({slot.index: slot.param for slot in slots}, plan.count, apart)

    @cached_property
    def unmeasured(self) -> StepResult:
        return StepResult.unmeasured(self.device)

    @property
    def sole_update(self) -> Update | None:
        """The one update, if a single backend sees every gradient whole and so can decide by itself."""
        return self.updates[0] if len(self.updates) == 1 and self.shard_sum is None else None
