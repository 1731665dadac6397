"""What every value of the `gradients` option has in common."""

from __future__ import annotations

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import ClassVar

import torch
from torch import Tensor

from halfstep.ops.formats.gradients import plain_gradient
from halfstep.ops.formats.moments import MomentFormat
from halfstep.ops.step import phases
from halfstep.ops.step.plan import Selection
from halfstep.ops.step.result import StepResult, decide, scalar_dtype
from halfstep.ops.step.slot import Stage
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.common.parameters import gradient_dtype
from halfstep.optimizers.engine.binding import update_from
from halfstep.optimizers.engine.outcome import Outcome
from halfstep.optimizers.engine.planner import Planner
from halfstep.optimizers.state.store import Settings, StateStore

_grad = attrgetter("grad")
_FROM_THE_UPDATE = (phases.point, *phases.ORDINARY[phases.ORDINARY.index(phases.prepare) :])

#: The modes that have put hooks on parameters. Only one may have any one parameter.
attached: weakref.WeakSet[GradientMode] = weakref.WeakSet()


def take_from_others(params: Iterable[Tensor], taker: GradientMode) -> None:
    """An optimizer that its user has dropped may live on in a scheduler, and must not go on with its hooks."""
    ids = set(map(id, params))
    for mode in list(attached):
        if mode is not taker and mode.has_any(ids):
            mode.give_up()


class GradientMode(ABC):
    name: ClassVar[str]
    #: Whether `.grad` is None after backward, so that nothing outside the optimizer can unscale, clip or reduce it.
    frees_grad: ClassVar[bool] = False
    #: Whether one step may follow several backward passes.
    accumulates: ClassVar[bool] = True

    def __init__(self, store: StateStore) -> None:
        self.store = store
        self.planner = Planner(store, functools.partial(update_from, store))
        self._verdict: Outcome | None = None  # of a step that failed after it had moved some weights

    @abstractmethod
    def step(self, scale: float | Tensor | None) -> Outcome: ...

    def attach(self) -> None:  # noqa: B027
        """Takes up any parameters that are new."""

    def detach(self) -> None:  # noqa: B027
        """Leaves the parameters as it found them."""

    def check_idle(self) -> None:  # noqa: B027
        """Refuses to be replaced in the middle of a step."""

    def forget(self) -> None:
        """After the state was loaded."""
        self.planner.forget()

    def give_up(self) -> None:
        """Another optimizer wants the parameters."""
        self.detach()

    def has_any(self, ids: set[int]) -> bool:
        """Whether it has hooks on a parameter with one of these ids."""
        return False

    @property
    def is_open(self) -> bool:
        """Whether backward has begun a step."""
        return False

    def look_again(self) -> None:  # noqa: B027
        """Treats the next gradient as the first of its backward pass."""

    def zero_grad(self, ids: set[int] | None = None) -> None:
        """For the parameters with these ids, or for all."""
        self.abandon()

    def abandon(self) -> None:
        """Drops whatever waits for a step, apart from `.grad`."""
        self._verdict = None

    def add_state(self, param: Tensor) -> None:  # noqa: B027
        """Makes the state that this mode keeps."""

    def stages_in_backward(self, param: Tensor) -> list[Stage]:
        """The kernels that this mode needs beside those of the update."""
        return []

    def format_for(self, param: Tensor) -> MomentFormat:
        return plain_gradient(gradient_dtype(param))

    def bytes_for(self, param: Tensor, offloaded: bool) -> int:
        """Of a gradient that waits for the step, on the device."""
        return local_part(param).numel() * self.format_for(param).dtype.itemsize

    def bucket_bytes(self) -> int:
        return 0

    def waiting(self) -> dict[int, Tensor]:
        """The gradients in `.grad`, by position."""
        grads = list(map(_grad, self.store.params))
        return dict(compress(enumerate(grads), map(is_not, grads, repeat(None))))

    def whole_step(self, settings: Settings, grads: dict[int, Tensor]) -> Outcome:
        """Measures the gradients together, and removes them from `grads` as they are applied.

        If it fails half way, the next call finishes with the rest, clipped as the first ones were.
        """
        earlier, count = self._verdict, len(grads)
        outcome = earlier or (None if grads else self._step_without_gradients(settings))
        if grads:
            self.planner.follow_groups(settings.recipes)
            selection, sources = self.planner.select(grads)
            step = phases.Step(selection, sources, settings.hypers, settings.scale, settings.max_norm)
            step.transform, step.correction = self.store.rules.transform_directions, earlier and earlier.correction
            positions = tuple(grads)
            try:
                self.before_running(selection, sources)
                self.planner.run(step, _FROM_THE_UPDATE if earlier else phases.ORDINARY, grads)
            finally:
                outcome = earlier or Outcome(step.result or selection.unmeasured, step.sums, step.divisor, positions)
                self._verdict = outcome if len(grads) < count else earlier
        self._verdict = None
        assert outcome is not None
        return outcome

    def before_running(self, selection: Selection, sources: Mapping[int, Tensor]) -> None:  # noqa: B027
        """Called with this rank's parts of the gradients that a kernel is about to read."""

    def _step_without_gradients(self, settings: Settings) -> Outcome:
        device, count = self.store.device, sum(self.store.group_sizes)
        if not settings.measures:
            return Outcome(StepResult.unmeasured(device))
        sums = torch.zeros(count + 1, dtype=scalar_dtype(device), device=device)
        scale = 1.0 if settings.scale is None else settings.scale
        total = self.store.total(sums[:count])  # other ranks may have some
        return Outcome(decide(sums, scale, settings.max_norm or 0, total), sums[:count])
