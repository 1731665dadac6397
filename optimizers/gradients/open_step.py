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


@dataclass(slots=True)
class Bucket:
    """Gradients that wait for their kernels, so that launches stay few."""

    offloaded: bool  # by FSDP2, so that each gradient is still on its way to the host
    overlaps: bool  # whether the worker takes it
    capacity: int = 0  # in elements of whole tensors, so that all ranks agree
    nbytes: int = 0  # on this rank, when it is full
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
    bucket: Bucket
    elements: int = 0
    placeholder: Tensor | None = None
    edits: list[Tensor | None] = field(default_factory=list)

    def cover(self) -> bool:
        """Leaves the placeholder in `.grad`. Returns False if there is none that fits the parameter."""
        self.edits.clear()
        try:
            self.param.grad = self.placeholder
        except RuntimeError:
            return False
        return self.placeholder is not None

    def make_placeholder(self, description: str) -> None:
        local = Placeholder(local_part(self.param), description, self.edits)
        self.param.grad = self.placeholder = as_part_of(local, self.param, self.param.shape)

    def remove_placeholder(self) -> None:
        if self.param.grad is self.placeholder:
            self.param.grad = None

    def uncover(self) -> bool:
        """Replaces the placeholder by what was added to it, or by None. Returns whether the gradient was cleared."""
        param = self.param
        if param.grad is not self.placeholder:
            return True
        added = [edit for edit in self.edits if edit is not None]
        param.grad = as_part_of(functools.reduce(torch.add, added), param, param.shape) if added else None
        return len(added) < len(self.edits)


class OpenStep:
    """It lasts from the first gradient until it is finished or abandoned."""

    def __init__(self, captured: bool) -> None:
        self.captured = captured  # in a CUDA graph
        self.batch = 1  # the next begins when a parameter's gradient comes again
        self.taken: dict[Place, int] = {}  # the last batch that had a gradient for each
        self.covered: set[Place] = set()  # those whose `.grad` was left as the placeholder
        self.backward: int | None = -1  # the pass that is bringing gradients
        self.ended: int | None = None  # the last call of `backward()` that is known to have returned
        self.failed = False  # whether a pass has stopped half way
        self._passes: dict[int | None, object] = {}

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
