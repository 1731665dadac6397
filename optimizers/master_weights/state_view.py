"""`MasterWeights.state`: the inner optimizer's state, seen and edited under the model's own parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep.errors import ConfigError
from halfstep.ops.tensors.sharding import placed_like
from halfstep.optimizers.base import FusedOptimizer
from halfstep.optimizers.master_weights.copies import NARROW, Master

MASTER_KEY = "master_weight"
_NO_DEFAULT = object()


class _View(MutableMapping[Any, Any]):
    """It holds no tensor itself, so what is deleted through it is freed. A copy of it is a plain dict."""

    def copy(self) -> dict[Any, Any]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))


class EntryView(_View):
    """One parameter's state, and its master under `master_weight`."""

    def __init__(self, entry: dict[str, Any], master: Master, widens: bool) -> None:
        self._entry, self._master, self._widens = entry, master, widens

    def __iter__(self) -> Iterator[str]:
        return iter([*self._entry, MASTER_KEY] if self._master.listed else self._entry)

    def __getitem__(self, key: str) -> Any:
        return self._master.weight.detach() if key == MASTER_KEY and self._master.listed else self._entry[key]

    @torch.no_grad()
    def __setitem__(self, key: str, value: Any) -> None:
        weight = self._master.weight
        if key == MASTER_KEY:
            # One of another shape was the master of another parameter, whose entry has been handed on.
            if value.shape == weight.shape:
                weight.copy_(placed_like(value, weight))
                self._master.listed = True
            return
        # A moment made like the 16-bit parameter must be made like the master, unless the optimizer keeps it narrow.
        narrow = isinstance(value, Tensor) and value.dtype in NARROW and value.dtype == self._master.params[0].dtype
        if narrow and self._widens and getattr(self._entry.get(key), "dtype", None) != value.dtype:
            value = value.float()
        self._entry[key] = value

    def __delitem__(self, key: str) -> None:
        if key == MASTER_KEY and self._master.listed:
            self._master.listed = False
        else:
            del self._entry[key]


class StateView(_View):
    """Like torch's `defaultdict`. A flat master's state is under its first parameter. Other keys pass through."""

    def __init__(self, inner: Optimizer, master_of: Mapping[Tensor, Master]) -> None:
        self._state: dict[Any, Any] = inner.state
        self._master_of = master_of
        self._widens = not isinstance(inner, FusedOptimizer)  # which converts its own state

    def __iter__(self) -> Iterator[Any]:
        copies = {master.weight: master for master in self._master_of.values() if master.is_copy}
        keys = [copies[key].params[0] if key in copies else key for key in self._state]
        return iter(dict.fromkeys([*keys, *(master.params[0] for master in copies.values() if master.listed)]))

    def __contains__(self, key: Any) -> bool:
        master = self._copy_for(key)
        return key in self._state if master is None else master.listed or master.weight in self._state

    def __getitem__(self, key: Any) -> Any:
        if master := self._copy_for(key):
            return EntryView(self._state[master.weight], master, self._widens)
        return MappingProxyType({}) if self._is_inside_flat(key) else self._state[key]

    def __setitem__(self, key: Any, entry: Any) -> None:
        if master := self._copy_for(key):
            values = dict(entry)
            self._state[master.weight], master.listed = {}, False
            self[key].update(values)
        elif self._is_inside_flat(key):
            raise ConfigError("With flat=True a group has one state, under its first parameter. Use flat=False.")
        elif isinstance(entry, EntryView):
            self._state[key] = {name: value for name, value in entry.items() if name != MASTER_KEY}
        else:
            self._state[key] = entry

    def __delitem__(self, key: Any) -> None:
        """The master itself stays, so the weight keeps its low bits."""
        if key in self and (master := self._copy_for(key)):
            self._state.pop(master.weight, None)
            master.listed = False
        else:
            del self._state[key]

    # The inherited ones would take a missing key for an empty entry.
    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, default: Any = _NO_DEFAULT) -> Any:
        if key not in self and default is not _NO_DEFAULT:
            return default
        entry = self.get(key)
        del self[key]
        return entry

    def clear(self) -> None:
        self._state.clear()
        for master in self._master_of.values():
            master.listed = False

    def hand_to_masters(self, masters: Sequence[Master]) -> None:
        """Moves state that was put under a parameter before it had this master."""
        for master in masters:
            param = master.params[0]
            if master.is_copy and (entry := self._state.pop(param, None)):
                self[param] = entry

    def hand_to_parameters(self, masters: Sequence[Master]) -> None:
        """Keeps the state of masters that are going away, as torch keeps that of a parameter that left its group."""
        if any(master.flat and self._state.get(master.weight) for master in masters):
            raise ConfigError("With flat=True a group's parameters cannot change once it has state. Use flat=False.")
        for master in masters:
            if master.is_copy and (entry := self._state.pop(master.weight, None)):
                self._state[master.params[0]] = entry

    def _copy_for(self, key: Any) -> Master | None:
        master = self._master_of.get(key)
        return master if master is not None and master.is_copy and master.params[0] is key else None

    def _is_inside_flat(self, key: Any) -> bool:
        return key in self._master_of and self._master_of[key].params[0] is not key
