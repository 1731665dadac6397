"""Gradients that wait in `.grad`, as in torch."""

from __future__ import annotations

import weakref

from torch import Tensor

from halfstep.optimizers.engine.outcome import Outcome
from halfstep.optimizers.gradients.mode import GradientMode
from halfstep.optimizers.state.store import StateStore
from halfstep.torch_compat import version_of


class NativeGradients(GradientMode):
    name = "native"

    def __init__(self, store: StateStore) -> None:
        super().__init__(store)
        # The gradients that an interrupted step has applied, by position, as they were then.
        self._applied: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def abandon(self) -> None:
        super().abandon()
        self._applied = {}

    def step(self, scale: float | Tensor | None) -> Outcome:
        settings, grads = self.store.settings(scale), self.waiting()
        if not all(_is_as_it_was(grads.get(index), *then) for index, then in self._applied.items()):
            self.abandon()  # these are another batch's
        remaining = {i: grad for i, grad in grads.items() if i not in self._applied} if self._applied else dict(grads)
        try:
            outcome = self.whole_step(settings, remaining)
        except BaseException:
            self._applied = {i: (weakref.ref(grads[i]), version_of(grads[i])) for i in grads.keys() - remaining.keys()}
            raise
        self._applied = {}
        return outcome


def _is_as_it_was(grad: Tensor | None, then: weakref.ref[Tensor], version: int) -> bool:
    return grad is not None and grad is then() and version_of(grad) == version
