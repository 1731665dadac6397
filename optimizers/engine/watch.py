"""Notices when a slot's tensors are no longer those that its rows were made for.

Users and frameworks replace weights, gradients and state behind an optimizer's back, and a kernel would write
through the stale address. So every step compares them all. The loops stay in C, a column of tensors at a time.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Mapping
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

from torch import Tensor

from halfstep.ops.step.plan import Selection
from halfstep.ops.step.slot import Kind, Slot
from halfstep.ops.tensors.fingerprint import Fingerprint
from halfstep.ops.tensors.layout import is_addressable
from halfstep.ops.tensors.sharding import local_part, local_parts
from halfstep.optimizers.state.edits import code_keys
from halfstep.torch_compat import version_of

_call = getattr(operator, "call", lambda function, *arguments: function(*arguments))  # new in Python 3.11

StateLookup = Callable[[Tensor], Any]


class _Columns(NamedTuple):
    """The tensors of some slots of one kind, as they are now."""

    sources: list[Tensor]
    written: list[list[Tensor]]  # this rank's parts of the weights, and of each key of the state
    codes: list[list[Tensor]]  # whose versions a user's edit would raise


class Watch:
    def __init__(self) -> None:
        self._checks: dict[int, Callable[..., bool]] = {}
        self._marks: dict[int, tuple[int, ...]] = {}  # the addresses, and then the versions of the codes
        self._keys: dict[int, tuple[list[str], list[str]]] = {}
        # A selection that comes again gets one check for all its tensors, which is quicker than one for each slot.
        self._joint: weakref.WeakKeyDictionary[Selection, Any] = weakref.WeakKeyDictionary()

    def record(self, slot: Slot, source: Tensor) -> None:
        state = slot.state()
        keys = ["step", *slot.storage.tensors(()), *(slot.then.storage.tensors(()) if slot.then else ())]
        tensors, codes = list(map(local_part, [slot.param, *map(state.get, keys)])), code_keys(state, slot.storage)
        codes = [] if slot.storage.weight.dtype is None else codes  # an 8-bit gradient is out of the user's reach
        addressable = all(map(is_addressable, tensors))
        marks = (*map(Tensor.data_ptr, tensors), *(version_of(state[key]) for key in codes)) if addressable else ()
        self._checks[slot.index] = Fingerprint([source, *tensors]).check
        self._marks[slot.index], self._keys[slot.index] = marks, (keys, codes)

    def all_unchanged(self, selection: Selection, sources: Mapping[int, Tensor], state_of: StateLookup) -> bool:
        found = [self._columns(kind, sources, state_of) for kind in selection.kinds]
        if None in found:
            return False
        joint = self._joint.get(selection)
        if joint:
            return _is_as_known(found, *joint)  # type: ignore[arg-type]
        if not all(map(self._compare, selection.kinds, found)):  # type: ignore[arg-type]
            return False
        addressable = joint is not None and all(self._marks[i] for kind in selection.kinds for i in kind.indices)
        self._joint[selection] = _as_known(found) if addressable else ()  # type: ignore[arg-type]
        return True

    def unchanged(self, kind: Kind, sources: Mapping[int, Tensor], state_of: StateLookup) -> bool:
        columns = self._columns(kind, sources, state_of)
        return columns is not None and self._compare(kind, columns)

    def _columns(self, kind: Kind, sources: Mapping[int, Tensor], state_of: StateLookup) -> _Columns | None:
        (keys, codes), states = self._keys[kind.indices[0]], list(map(state_of, kind.params))
        try:
            by_key: dict[str, Any] = {key: list(map(dict.get, states, repeat(key))) for key in keys}
        except TypeError:  # state that is gone
            return None
        weights = local_parts(kind.params)
        written = by_key.values() if weights is kind.params else map(local_parts, by_key.values())
        return _Columns(list(map(sources.__getitem__, kind.indices)), [weights, *written], [by_key[k] for k in codes])

    def _compare(self, kind: Kind, columns: _Columns) -> bool:
        if not all(map(_call, map(self._checks.__getitem__, kind.indices), columns.sources, *columns.written)):
            return False
        known = list(map(self._marks.__getitem__, kind.indices))
        marks = [map(Tensor.data_ptr, compress(column, known)) for column in columns.written]
        marks += [map(version_of, compress(column, known)) for column in columns.codes]
        return list(zip(*marks, strict=True)) == list(filter(None, known))


def _flat(found: list[_Columns]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    sources, written, codes = zip(*found, strict=True)
    return list(chain(*sources)), list(chain(*chain(*written))), list(chain(*chain(*codes)))


def _as_known(found: list[_Columns]) -> tuple[Callable[..., bool], list[int], list[int]]:
    sources, written, codes = _flat(found)
    return Fingerprint(sources + written).check, list(map(Tensor.data_ptr, written)), list(map(version_of, codes))


def _is_as_known(found: list[_Columns], check: Callable[..., bool], addresses: list[int], versions: list[int]) -> bool:
    sources, written, codes = _flat(found)
    return (
        check(*sources, *written)
        and list(map(Tensor.data_ptr, written)) == addresses
        and list(map(version_of, codes)) == versions
    )
