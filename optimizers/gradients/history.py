"""Each tensor's recent share of the gradients' norm, which clipping under `release` goes by."""

from __future__ import annotations

from itertools import repeat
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
        self._all = torch.empty(0, device="cpu")
        self._trained = torch.empty(0, dtype=torch.bool, device="cpu")
        self._views: list[Tensor | None] = []
        self._outline: object = None

    def read(self, params: list[Tensor], trained: list[bool]) -> Tensor:
        """By position, with -1 for a parameter that is not trained."""
        self._follow(params, trained)
        return torch.where(_in_use(self._trained), _in_use(self._all), -1)

    def write(self, params: list[Tensor], trained: list[bool], shares: Tensor) -> None:
        for param, view, wanted in zip(params, self._follow(params, trained), trained, strict=False):
            if view is None and wanted and self._store.states.get(param):
                self.add_to_state(param)
        self._follow(params, trained)
        self._all.copy_(torch.where(_in_use(self._trained), shares, _in_use(self._all)))

    def add_to_state(self, param: Tensor) -> None:
        self._store.states[param].setdefault(KEY, memory.zeros((), torch.float32, local_part(param).device))

    def _follow(self, params: list[Tensor], trained: list[bool]) -> list[Tensor | None]:
        """Gathers the shares again if someone has loaded, cleared or replaced any."""
        states = [state or {} for state in map(self._store.states.get, params)]
        found, device = list(map(dict.get, states, repeat(KEY))), self._store.device
        if (trained, device) != self._outline or not all(map(is_, found, self._views)):
            self._all = memory.zeros((max(len(params), 1),), torch.float32, device)
            self._trained = torch.tensor(trained or [False], device="cpu").to(device, non_blocking=True)
            for position, (state, share) in enumerate(zip(states, found, strict=True)):
                if share is not None:
                    value = _in_use(local_part(torch.as_tensor(share)))
                    with torch.inference_mode(False), torch.no_grad():
                        state[KEY] = self._all[position].copy_(value)
            self._views, self._outline = list(map(dict.get, states, repeat(KEY))), (trained, device)
        return self._views


def _in_use(tensor: Tensor) -> Tensor:
    """A step may begin and end on other streams than the one that made the tensor."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor
