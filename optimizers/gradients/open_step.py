"""A step that backward has begun. It lasts from the first gradient until it is finished or abandoned."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from halfstep.torch_compat import after_backward


@dataclass
class Bucket:
    grads: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # with their parameters, by the id of those
    elements: int = 0


class OpenStep:
    def __init__(self, captured: bool) -> None:
        self.captured = captured  # in a CUDA graph
        # One for each family: the ranks that sum a bucket's norms must have filled it with the same tensors.
        self.buckets: dict[object, Bucket] = {}
        self.backward: int | None = -1  # the pass that brought the last gradient
        self.interrupted = False
        self._endings: dict[int, weakref.ref[Callable[[], None]]] = {}

    @property
    def has_failed(self) -> bool:
        """Whether `step()` or a backward pass has stopped half way. Autograd drops the callbacks of a failed pass."""
        return self.interrupted or any(ending() is None for ending in self._endings.values())

    def holds(self, param: Tensor) -> bool:
        """Whether its gradient waits in a bucket."""
        key = id(param)
        for bucket in self.buckets.values():  # noqa: SIM110  (any() takes three times as long, in every hook)
            if key in bucket.grads:
                return True
        return False

    def enter(self, backward: int | None) -> None:
        if backward is not None and backward not in self._endings:
            self._endings[backward] = _at_the_end(lambda: self._leave(backward))
        self.backward = backward

    def close(self) -> None:
        """Called when the step is finished or abandoned, and again if that was interrupted."""

    def _leave(self, backward: int) -> None:
        del self._endings[backward]
        self.backward = -1


def _at_the_end(callback: Callable[[], None]) -> weakref.ref[Callable[[], None]]:
    after_backward(callback)
    return weakref.ref(callback)
