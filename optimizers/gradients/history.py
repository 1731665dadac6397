"""Each tensor's recent share of the gradients' norm, which clipping under `release` goes by."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from itertools import compress, repeat
from operator import is_

import torch
from torch import Tensor

from halfstep.ops.tensors import memory
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.state.store import StateStore

KEY = "grad_share"


class History:
    """Each parameter's state has its own share. They are views of one tensor, so that a step need not gather them."""

    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._flat: list[Tensor] = []  # the shares, and which are trained. Emptied when any view is dropped
        self._views: list[Callable[[], Tensor | None]] = []
        self._outline: object = None

    def read(self, params: list[Tensor], trained: list[bool]) -> Tensor:
        """By position, with -1 for a parameter that is not trained."""
        shares, is_trained = self._gathered(params, trained)
        return torch.where(is_trained, shares, -1)

    def write(self, params: list[Tensor], trained: list[bool], values: Tensor) -> None:
        for param, state in compress(zip(params, map(self._store.states.get, params), strict=True), trained):
            if state and KEY not in state:
                self.add_to_state(param)
        shares, is_trained = self._gathered(params, trained)
        shares.copy_(torch.where(is_trained, values, shares))

    def add_to_state(self, param: Tensor) -> None:
        self._store.states[param].setdefault(KEY, memory.zeros((), torch.float32, local_part(param).device))

    def _gathered(self, params: list[Tensor], trained: list[bool]) -> list[Tensor]:
        """Gathers them again if someone has loaded, cleared or replaced any."""
        states = [state or {} for state in map(self._store.states.get, params)]
        found, device = list(map(dict.get, states, repeat(KEY))), self._store.device
        known = [view() for view in self._views]
        if not (self._flat and (trained, device) == self._outline and all(map(is_, found, known))):
            shares = memory.zeros((max(len(params), 1),), torch.float32, device)
            for position, (state, share) in enumerate(zip(states, found, strict=True)):
                if share is not None:
                    value = _in_use(local_part(torch.as_tensor(share)))
                    with torch.inference_mode(False), torch.no_grad():
                        state[KEY] = shares[position].copy_(value)
            flat = self._flat = [shares, torch.tensor(trained or [False], device="cpu").to(device, non_blocking=True)]
            views = map(dict.get, states, repeat(KEY))
            self._views = [_nothing if view is None else weakref.ref(view, lambda _: flat.clear()) for view in views]
            self._outline = trained, device
        return list(map(_in_use, self._flat))


def _nothing() -> None:
    return None


def _in_use(tensor: Tensor) -> Tensor:
    """A step may begin and end on other streams than the one that made the tensor."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor
