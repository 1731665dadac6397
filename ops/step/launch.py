"""What a step's phases are given, and what they ask of a backend."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from halfstep.ops.rule import Hyper
from halfstep.ops.step.result import Correction, StepResult, Total, scalar_on
from halfstep.ops.step.shares import Shares


@dataclass(eq=False)
class Step:
    """One optimizer step: its numbers, and what measuring has found. All buckets of a released step share it."""

    hypers: Sequence[Hyper]  # one for each group
    scale: float | Tensor | None = None
    max_norm: float | None = None
    shares: Shares | None = None
    counts: int = 1  # what to add to the step counts
    noise_salt: int = 0
    # This rank's parts of the tensors that the running phases read and write, by the slot's index.
    sources: Mapping[int, Tensor] = field(default_factory=dict)
    destinations: Mapping[int, Tensor] | None = None
    correction: Correction | None = None
    result: StepResult | None = None
    sums: Tensor | None = None  # of each gradient's squares, before unscaling
    positions: Collection[int] = ()  # of the parameters that had a gradient
    recorded: dict[Any, Any] = field(default_factory=dict)  # arguments that a backend has packed for every bucket

    @property
    def divisor(self) -> float | Tensor:
        return 1.0 if self.scale is None else self.scale

    @property
    def measures(self) -> bool:
        """Whether the gradients are read for their norm."""
        return self.scale is not None or bool(self.max_norm)

    def norms(self) -> Tensor | None:
        """The norm of each parameter's gradient, on the device, and 0 where there was none."""
        if self.sums is None:
            return None
        norms = (self.sums.sqrt() / scalar_on(self.sums.device, self.divisor)).float()
        if len(self.positions) < len(norms):
            present = torch.zeros(len(norms), dtype=torch.bool, device="cpu")
            present[list(self.positions)] = True
            norms = torch.where(present.to(norms.device, non_blocking=True), norms, 0)
        return norms


class Launch(Protocol):
    """One backend's calls for some slots. Their arguments are recorded once, and serve every step."""

    def point(self, step: Step) -> None:
        """Takes note of where the gradients are this time."""

    def square_sums(self, step: Step) -> Tensor:
        """Of the gradients: one for each of the plan's slots, and zero for those of other launches."""

    def decide(self, step: Step) -> bool:
        """A shortcut for when it sees every gradient whole: sets the step's `result` and `sums`, or returns False."""

    def decide_each(self, shares: Shares, step: Step, shard_sum: Total | None) -> bool:
        """The same for clipping by shares. `prepare` then completes their `sums` and `correction`."""

    def prepare(self, step: Step) -> None:
        """Counts the step, and works out each tensor's coefficients."""

    def fold_factors(self, step: Step) -> dict[int, Tensor]:
        """Advances the rows of factored moments. Returns the columns' norms for the slots that `shares_columns`."""

    def advance_factors(self, step: Step) -> None:
        """Advances their columns. The caller may have overwritten those norms."""

    def layer_squares(self, step: Step, sharded: bool) -> Tensor | None:
        """The squared norms of each slot's weight and update. If `sharded`, the caller replaces them by their sums."""

    def update(self, step: Step) -> None:
        """Loads, widens, applies the rule, narrows and stores. A two-stage rule waits for `destinations`."""
