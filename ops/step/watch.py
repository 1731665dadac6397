"""Notices when a slot's tensors are no longer those that its rows were made for.

Users and frameworks replace weights, gradients and state behind an optimizer's back, and a kernel would write
through the stale address. So every step compares them all. Its loops stay in C, a column of tensors at a time.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from halfstep.ops.step.slot import Slot
from halfstep.ops.tensors.fingerprint import Fingerprint
from halfstep.ops.tensors.layout import is_addressable
from halfstep.ops.tensors.sharding import local_part

_call = getattr(operator, "call", lambda function, *arguments: function(*arguments))  # new in Python 3.11
_index, _param, _state = attrgetter("index"), attrgetter("param"), attrgetter("state")


class Watch:
    def __init__(self) -> None:
        self._checks: dict[int, Callable[..., bool]] = {}
        self._addresses: dict[int, tuple[int, ...]] = {}

    def record(self, slot: Slot, source: Tensor) -> None:
        tensors = [column[0] for column in _columns([slot], sharded=True)]
        self._checks[slot.index] = Fingerprint([source, *tensors]).check
        self._addresses[slot.index] = tuple(map(Tensor.data_ptr, tensors)) if all(map(is_addressable, tensors)) else ()

    def unchanged(self, slots: Sequence[Slot], sources: Mapping[int, Tensor], sharded: bool) -> bool:
        """For slots of one kind."""
        indices = list(map(_index, slots))
        try:
            columns = _columns(slots, sharded)
        except TypeError:  # the state is gone, or is no dict
            return False
        if not all(map(_call, map(self._checks.__getitem__, indices), map(sources.__getitem__, indices), *columns)):
            return False
        known = list(map(self._addresses.__getitem__, indices))
        if not all(known):
            columns = [list(itertools.compress(column, known)) for column in columns]
        return list(zip(*(map(Tensor.data_ptr, column) for column in columns), strict=True)) == list(
            filter(None, known)
        )


def _columns(slots: Sequence[Slot], sharded: bool) -> list[list[Any]]:
    """The parameters, and then each of their state tensors."""
    first, states = slots[0], list(map(_call, map(_state, slots)))
    keys = ["step", *first.storage.tensors(()), *(first.then.storage.tensors(()) if first.then else ())]
    columns = [list(map(_param, slots)), *(list(map(dict.get, states, itertools.repeat(key))) for key in keys)]
    return [list(map(local_part, column)) for column in columns] if sharded else columns
