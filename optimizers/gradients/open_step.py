"""A step that backward has begun, and the places and buckets that hold its gradients."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.tensors.sharding import as_part_of, local_part
from halfstep.optimizers.gradients.placeholder import Placeholder
from halfstep.torch_compat import after_backward, is_outermost_pass


@dataclass(eq=False, slots=True)
class Bucket:
    """Gradients that wait for their kernels, so that launches stay few. Sizes count whole tensors, on every rank."""

    offloaded: bool  # by FSDP2, so that each gradient is still on its way to the host
    overlaps: bool  # whether the worker takes it
    capacity: int = 0
    elements: int = 0
    grads: dict[int, Tensor] = field(default_factory=dict)  # by position

    def clear(self) -> None:
        self.grads = {}
        self.elements = 0


@dataclass(eq=False, slots=True)
class Place:
    """One parameter's position, its bucket and the placeholder for its `.grad`."""

    param: Any
    position: int
    elements: int
    bucket: Bucket
    placeholder: Tensor | None = None
    edits: list[Tensor | None] = field(default_factory=list)

    def make_placeholder(self, description: str) -> None:
        local = Placeholder(local_part(self.param), description, self.edits)
        self.placeholder = as_part_of(local, self.param, self.param.shape)

    def uncover(self) -> bool:
        """Replaces the placeholder by what was added to it, or by None. Returns whether the gradient was cleared."""
        param = self.param
        if param.grad is not self.placeholder:
            return True
        added = [edit for edit in self.edits if edit is not None]
        param.grad = as_part_of(functools.reduce(torch.add, added), param, param.shape) if added else None
        was_zeroed = len(added) < len(self.edits)
        self.edits.clear()
        return was_zeroed


class OpenStep:
    """It lasts from the first gradient until it is finished or abandoned."""

    def __init__(self, captured: bool) -> None:
        self.captured = captured  # in a CUDA graph
        self.batches: dict[int, int] = {}  # how many gradients were taken, by position
        self.covered: set[int] = set()  # the positions whose `.grad` was left as the placeholder
        self.backward: int | None = -1  # the pass that is bringing gradients
        self.ended: int | None = None  # the last call of `backward()` that is known to have returned
        self.failed = False  # whether a pass has stopped half way
        self._passes: dict[int, weakref.ref[Callable[[], None]]] = {}

    def enter(self, backward: int | None, leave: Callable[[OpenStep], None]) -> None:
        """Calls `leave` when this pass ends or fails."""

        def end(failed: bool) -> None:
            del self._passes[backward]
            self.failed |= failed
            self.backward = -1
            if is_outermost_pass():
                self.ended = backward
            leave(self)

        self.backward = backward
        if backward is not None and backward not in self._passes:
            callback = functools.partial(end, False)
            # Autograd drops the callbacks of a pass that fails.
            self._passes[backward] = weakref.ref(callback, lambda _: end(True))
            after_backward(callback)
