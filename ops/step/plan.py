"""The slots of one optimizer, and the selections of them that take part in a step or a bucket."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.step.ranks import shard_sum_for
from halfstep.ops.step.result import StepResult, Total
from halfstep.ops.step.slot import Slot
from halfstep.ops.step.watch import Watch
from halfstep.ops.tensors.fingerprint import Fingerprint
from halfstep.ops.tensors.sharding import is_sharded, local_part

# Enough for the buckets of a backward pass. Where the set changes at every step, the cache starts again.
_KEPT_ENTRIES_PER_SLOT = 4

_kind = attrgetter("kind")


class Plan:
    """Holds up to `count` slots. `apart` has the indices of those whose parameters differ from rank to rank."""

    def __init__(self, count: int, apart: frozenset[int] = frozenset()) -> None:
        self.count = count
        self.slots: dict[int, Slot] = {}
        self.any_sharded = False
        self._apart = apart
        self._watches: dict[int, Watch] = {}
        self._source_checks: dict[int, Callable[[Tensor], bool]] = {}
        self._whole: Watch | None = None  # of all slots, for a step whose set of gradients is new
        self._numbers: dict[Any, int] = {}
        self._selections: dict[tuple[int, ...], Selection] = {}

    @cached_property
    def second(self) -> Plan:
        """The plan of the second stages."""
        return Plan(self.count)

    def bind(self, slot: Slot, source: Tensor) -> None:
        """`source` shows what kind of tensor the slot's gradient will be."""
        self.unbind(slot.index)
        slot.backend.bind(slot, source)
        if slot.then is not None:
            scratch = torch.empty(slot.weight.shape, dtype=slot.then.storage.gradient.dtype, device="meta")
            self.second.bind(slot.then, scratch)
        traits = slot.backend, slot.rule, (slot.storage, slot.then and slot.then.storage)
        slot.kind = tuple(self._numbers.setdefault(trait, len(self._numbers)) for trait in traits)
        self.slots[slot.index] = slot
        self._watches[slot.index] = Watch([slot])
        self._source_checks[slot.index] = Fingerprint([source]).check
        self.any_sharded |= is_sharded(slot.param)

    def unbind(self, index: int) -> None:
        self._whole = None
        if self.slots.pop(index, None) is not None:
            self._selections.clear()

    def stale_among(self, sources: Mapping[int, Tensor]) -> list[int]:
        """The indices whose slot is missing, or was made for other tensors."""
        known = self._selections.get(tuple(sources))
        if known and known.watch and known.watch.is_current(sources.values()):
            return []
        all_current = 4 * len(sources) > len(self.slots) and self._is_all_current()
        stale = [
            index
            for index, source in sources.items()
            if not (
                index in self.slots
                and self._source_checks[index](source)
                and (all_current or self._watches[index].is_current())
            )
        ]
        if known and not stale:  # one check of them all is quicker, but worth making only if they come again
            known.watch = Watch([self.slots[index] for index in sources], sources.values())
        return stale

    def _is_all_current(self) -> bool:
        if self._whole is None and self.slots and all(self._watches[index].is_current() for index in self.slots):
            self._whole = Watch(list(self.slots.values()))
        return self._whole is not None and self._whole.is_current()

    def select(self, indices: Iterable[int]) -> Selection:
        key = tuple(indices)
        if key not in self._selections:
            if sum(map(len, self._selections)) > _KEPT_ENTRIES_PER_SLOT * self.count:
                self._selections.clear()
            slots = [self.slots[index] for index in key]
            shard_sum = None
            if self.any_sharded:
                shard_sum = shard_sum_for({slot.index: slot.param for slot in slots}, self.count, self._apart)
            self._selections[key] = Selection(slots, shard_sum)
        return self._selections[key]


class Selection:
    """Some of a plan's slots, with one launch for each of their backends."""

    def __init__(self, slots: Sequence[Slot], shard_sum: Total | None) -> None:
        self.shard_sum = shard_sum
        self.watch: Watch | None = None
        self.params = [slot.param for slot in slots]
        self.device = local_part(self.params[0]).device
        kinds = [list(kind) for _, kind in groupby(sorted(slots, key=_kind), _kind)]
        by_backend = groupby(kinds, lambda kind: kind[0].backend)
        self.launches = [backend.launch_for(list(own)) for backend, own in by_backend]
        self.factored = {slot.index: slot.param for kind in kinds if kind[0].storage.factored for slot in kind}
        self.with_low_bits = [s.param for kind in kinds if (kind[0].then or kind[0]).storage.weight.key for s in kind]
        self.two_stage = sorted((slot for kind in kinds if kind[0].then for slot in kind), key=attrgetter("index"))
        self.any_portable = any(kind[0].backend.name == "portable" for kind in kinds)
        self.any_layerwise = any(kind[0].rule.layerwise for kind in kinds)

    @cached_property
    def unmeasured(self) -> StepResult:
        return StepResult.unmeasured(self.device)
