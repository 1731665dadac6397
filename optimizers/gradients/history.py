"""Each tensor's recent share of the gradients' norm, which clipping under `release` goes by."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from itertools import repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.tensors import memory
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.gradients.streams import Streams
from halfstep.optimizers.state.store import StateStore

KEY = "grad_share"


class History:
    """Each parameter's state has its own share. They are views of one tensor, so that a step need not gather them."""

    def __init__(self, store: StateStore, streams: Streams) -> None:
        self._store = store
        self._streams = streams
        self._views: list[Callable[[], Tensor | None]] = []
        self._flat: list[Tensor] = []  # the shares, and which are trained. Emptied when any view is dropped
        self._outline: object = None

    def read(self, params: list[Tensor], trained: list[bool]) -> Tensor:
        """By position, with -1 for a parameter that is not trained."""
        states = [self._store.states.get(param) or {} for param in params]
        found = map(dict.get, states, repeat(KEY))
        outline = trained, self._store.device
        if not (self._flat and outline == self._outline and all(map(is_, found, [view() for view in self._views]))):
            self._gather(states, trained)
            self._outline = outline
        self._streams.record(self._flat)
        shares, is_trained = self._flat
        return torch.where(is_trained, shares, -1)

    def write(self, params: list[Tensor], trained: list[bool], values: Tensor) -> None:
        """Call after `read`."""
        for position in self._lacking:
            if trained[position] and self._store.states.get(params[position]):
                self.add_to_state(params[position])
                self._flat.clear()
        if not self._flat:
            self.read(params, trained)
        self._streams.record(self._flat)
        shares, is_trained = self._flat
        shares.copy_(torch.where(is_trained, values, shares))

    def add_to_state(self, param: Tensor) -> None:
        self._store.states[param].setdefault(KEY, memory.zeros((), torch.float32, local_part(param).device))

    @torch.inference_mode(False)
    @torch.no_grad()
    def _gather(self, states: list[dict[str, Any]], trained: list[bool]) -> None:
        device = self._store.device
        shares = memory.zeros((max(len(states), 1),), torch.float32, device)
        self._lacking = [position for position, state in enumerate(states) if KEY not in state]
        self._views = [lambda: None] * len(states)
        flat = self._flat = [shares, torch.tensor(trained or [False], device="cpu").to(device, non_blocking=True)]
        for position, state in enumerate(states):
            if KEY in state:
                share = local_part(torch.as_tensor(dict.get(state, KEY)))
                self._streams.record([share])
                view = state[KEY] = shares[position].copy_(share)
                self._views[position] = weakref.ref(view, lambda _: flat.clear())
