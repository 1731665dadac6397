"""Notices when a slot's tensors are no longer those that its rows were made for.

Users and frameworks replace weights, gradients and state behind an optimizer's back, and a kernel would write
through the stale address. So every step compares them all.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from halfstep.ops.step.slot import Kind, Slot
from halfstep.ops.tensors.fingerprint import Fingerprint
from halfstep.ops.tensors.layout import is_addressable
from halfstep.ops.tensors.sharding import local_part

_call = getattr(operator, "call", lambda function, *arguments: function(*arguments))  # new in Python 3.11


class Watch:
    def __init__(self) -> None:
        self._checks: dict[int, Callable[..., bool]] = {}
        self._addresses: dict[int, tuple[int, ...]] = {}

    def record(self, slot: Slot, source: Tensor) -> None:
        state, keys = slot.state(), _keys(slot)
        tensors = list(map(local_part, [slot.param, *map(state.get, keys)]))
        addressable = all(map(is_addressable, tensors))
        self._checks[slot.index] = Fingerprint([source, *tensors]).check
        self._addresses[slot.index] = tuple(map(Tensor.data_ptr, tensors)) if addressable else ()

    def unchanged(self, kind: Kind, sources: Mapping[int, Tensor], states: list[Any]) -> bool:
        """`states` has what each slot's `state` returns."""
        slots, indices, params = kind
        grads, keys = list(map(sources.__getitem__, indices)), _keys(kind.first)
        if not all(map(isinstance, states, itertools.repeat(dict))):
            return False
        return self._compare(
            indices, grads, [params, *(list(map(dict.get, states, [key] * len(slots))) for key in keys)]
        )

    def _compare(self, indices: list[int], grads: list[Tensor], columns: list[list[Any]]) -> bool:
        """With torch's own checks. The loops stay in C, a column of tensors at a time."""
        if set(map(type, columns[0])) - {Tensor, Parameter}:
            columns = [list(map(local_part, column)) for column in columns]
        if not all(map(_call, map(self._checks.__getitem__, indices), grads, *columns)):
            return False
        known = list(map(self._addresses.__getitem__, indices))
        addresses = (map(Tensor.data_ptr, itertools.compress(column, known)) for column in columns)
        return list(zip(*addresses, strict=True)) == list(filter(None, known))


def _keys(slot: Slot) -> list[str]:
    return ["step", *slot.storage.tensors(()), *(slot.then.storage.tensors(()) if slot.then else ())]
