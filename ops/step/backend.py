"""All that a step knows of the kernels and of the portable backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from halfstep.ops.step.phases import Step
    from halfstep.ops.step.shares import Shares
    from halfstep.ops.step.slot import Kind, Slot


class Backend(Protocol):
    """One way of updating tensors on one device. Slots whose backends are equal share their tables."""

    @property
    def name(self) -> str: ...

    def tables(self, count: int) -> Tables:
        """For a plan of `count` slots."""


class Tables(Protocol):
    """What a backend keeps for the slots of one plan."""

    def bind(self, slot: Slot, source: Tensor) -> None:
        """`source` shows what kind of tensor the slot's gradient will be."""

    def select(self, kinds: Sequence[Kind]) -> Update:
        """The `kinds` of one rule are adjacent."""


class Update(Protocol):
    """The selected slots of one backend. It has a method for each phase."""

    def point(self, step: Step) -> None: ...

    def square_sums(self, step: Step) -> Tensor:
        """Of the gradients: one for each of the plan's slots, and zero for those that are not this update's."""

    def decide(self, step: Step) -> bool:
        """A shortcut for when it sees every gradient whole: sets the step's `result` and `sums`, or returns False."""

    def decide_each(self, step: Step, shares: Shares) -> bool:
        """The same for clipping by shares, and over shards too. `prepare` completes their `sums` and `correction`."""

    def prepare(self, step: Step) -> None:
        """If this counts the step, it lists the slots in `step.counted`."""

    def fold_factors(self, step: Step) -> dict[int, Tensor]:
        """Advances the rows of factored moments. Returns the columns' norms for the slots that `shares_columns`."""

    def advance_factors(self, step: Step) -> None:
        """Advances their columns. The caller may have overwritten those norms."""

    def layer_squares(self, step: Step) -> Tensor | None:
        """The squared norms of each slot's weight and update. The caller may replace them before `update`."""

    def update(self, step: Step) -> None:
        """Lists slots in `step.moved` just before it first writes to them."""
