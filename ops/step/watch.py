"""Notices when the tensors of some slots are no longer those that their rows were made for.

Users and frameworks replace weights, gradients and state unannounced, and a kernel would write to a stale address.
So each is compared just before its launch.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

from torch import Tensor

from halfstep.ops.step.slot import Slot
from halfstep.ops.tensors.fingerprint import Fingerprint
from halfstep.ops.tensors.layout import addresses_of, is_addressable
from halfstep.ops.tensors.sharding import is_sharded, local_parts


class Watch:
    """Knows each tensor's dtype, shape and strides, and the address of each but the gradients. It holds none."""

    def __init__(self, slots: Sequence[Slot], sources: Iterable[Tensor] = ()) -> None:
        self._params = [slot.param for slot in slots]
        self._lookups = [slot.state for slot in slots]
        keys = [slot.state_keys() for slot in slots]
        self._keys = [key for own in keys for key in own]
        self._owners = [number for number, own in enumerate(keys) for _ in own]
        self._any_sharded = any(map(is_sharded, self._params))
        tensors = self._tensors()
        self._check = Fingerprint([*sources, *tensors]).check
        self._addressable = list(map(is_addressable, tensors))
        self._addresses = addresses_of(compress(tensors, self._addressable))

    def is_current(self, sources: Iterable[Tensor] = ()) -> bool:
        tensors = self._tensors()
        return self._check(*sources, *tensors) and self._addresses == addresses_of(compress(tensors, self._addressable))

    def _tensors(self) -> list[Tensor]:
        states = [lookup() or {} for lookup in self._lookups]
        # `dict.get` does not wait for the copies of offloaded state.
        tensors: list[Any] = [*self._params, *map(dict.get, map(states.__getitem__, self._owners), self._keys)]
        return local_parts(tensors) if self._any_sharded else tensors
