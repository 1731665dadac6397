"""Notices when a slot's tensors are no longer those that its rows were made for.

Users and frameworks replace weights, gradients and state behind an optimizer's back, and a kernel would write
through the stale address. So every step compares them all. The loops stay in C, a column of tensors at a time.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from itertools import compress, repeat
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from halfstep.ops.step.slot import Kind, Slot
from halfstep.ops.tensors.fingerprint import Fingerprint
from halfstep.ops.tensors.layout import is_addressable
from halfstep.ops.tensors.sharding import local_part, local_parts
from halfstep.optimizers.state.edits import code_keys
from halfstep.torch_compat import version_of

_PLAIN = frozenset({Tensor, Parameter})
_call = getattr(operator, "call", lambda function, *arguments: function(*arguments))  # new in Python 3.11


class Watch:
    def __init__(self) -> None:
        self._checks: dict[int, Callable[..., bool]] = {}
        # Each tensor's address, and then the version of each tensor of codes, which a user's edit would raise.
        self._marks: dict[int, tuple[int, ...]] = {}
        self._keys: dict[int, tuple[list[str], list[str]]] = {}

    def record(self, slot: Slot, source: Tensor) -> None:
        state = slot.state()
        keys = ["step", *slot.storage.tensors(()), *(slot.then.storage.tensors(()) if slot.then else ())]
        tensors = list(map(local_part, [slot.param, *map(state.get, keys)]))
        codes = [] if slot.storage.weight.dtype is None else code_keys(state, slot.storage)
        marks = (
            (*map(Tensor.data_ptr, tensors), *(version_of(state[key]) for key in codes))
            if all(map(is_addressable, tensors))
            else ()
        )
        self._checks[slot.index] = Fingerprint([source, *tensors]).check
        self._marks[slot.index], self._keys[slot.index] = marks, (keys, codes)

    def unchanged(self, kind: Kind, sources: Mapping[int, Tensor], states: list[Any]) -> bool:
        """`states` has each slot's dict of state."""
        (_, indices, params), (keys, codes) = kind, self._keys[kind.indices[0]]
        try:
            by_key = {key: list(map(dict.get, states, repeat(key))) for key in keys}
        except TypeError:  # state that is gone
            return False
        columns = [params, *by_key.values()]
        if not _PLAIN.issuperset(map(type, params)):
            columns = list(map(local_parts, columns))
        if not all(map(_call, map(self._checks.__getitem__, indices), map(sources.__getitem__, indices), *columns)):
            return False
        known = list(map(self._marks.__getitem__, indices))
        marks = [map(Tensor.data_ptr, compress(column, known)) for column in columns]
        marks += [map(version_of, compress(by_key[key], known)) for key in codes]
        return list(zip(*marks, strict=True)) == list(filter(None, known))
