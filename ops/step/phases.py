"""A step is a list of phases, run in order over a selection of slots."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from halfstep.ops.rule import Hyper, Rule, TwoStageRule
from halfstep.ops.step.plan import Selection
from halfstep.ops.step.ranks import join_norms
from halfstep.ops.step.result import Correction, StepResult, decide, scalar_dtype
from halfstep.ops.step.shares import Shares
from halfstep.ops.step.slot import Slot


@dataclass
class Step:
    """What the phases are given, and what they pass on. Tensors are this rank's parts, by the slot's index."""

    selection: Selection
    sources: Mapping[int, Tensor]
    hypers: Sequence[Hyper]  # one for each group
    scale: float | Tensor | None = None
    max_norm: float | None = None
    shares: Shares | None = None
    transform: Transform | None = None
    destinations: Mapping[int, Tensor] | None = None
    counts: int = 1  # what to add to the step counts
    noise_salt: int = 0
    correction: Correction | None = None
    result: StepResult | None = None
    sums: Tensor | None = None  # of each selected gradient's squares, before unscaling
    # How far it has come, in case it is interrupted: slots whose count is raised, and those that may be written.
    counted: list[Sequence[int]] = field(default_factory=list)
    moved: list[Sequence[int]] = field(default_factory=list)

    def run(self, phases: Sequence[Callable[[Step], None]]) -> Step:
        for phase in phases:
            phase(self)
        return self

    @property
    def divisor(self) -> float | Tensor:
        return 1.0 if self.scale is None else self.scale

    @property
    def measured(self) -> bool:
        """Whether a phase has read the gradients for their norm."""
        return self.result is not None or self.shares is not None

    def updates(self, rule: Rule) -> bool:
        """A rule in two stages waits until it is given somewhere to write."""
        return self.destinations is not None or not isinstance(rule, TwoStageRule)


def point(step: Step) -> None:
    """Tells the kernels where the gradients are this time."""
    for backend in step.selection.updates:
        backend.point(step)


def measure(step: Step) -> None:
    """Reads the gradients once, for the norm, the factor that unscales and clips, and the skip flag."""
    if step.scale is None and not step.max_norm:
        return
    plan, sole = step.selection.plan, step.selection.sole_update
    if plan.norm_ranks or not (sole and sole.decide(step)):
        step.sums = sums = _square_sums(step)
        step.result = decide(sums, step.divisor, step.max_norm or 0.0, plan.norm_ranks.total(sums, plan.group_sizes))
    assert step.result is not None
    step.correction = Correction(step.result.skipped, step.result.factor)


def measure_by_shares(step: Step) -> None:
    """The same for each tensor by itself, when the other gradients do not exist yet."""
    if (shares := step.shares) is None:
        return
    first, *others = step.selection.updates
    if not others and first.decide_each(step, shares):
        step.correction = shares.correction
    else:
        step.correction = shares.include(_square_sums(step))


def prepare(step: Step) -> None:
    """Counts the step, and works out each tensor's coefficients."""
    for backend in step.selection.updates:
        backend.prepare(step)


def advance_factors(step: Step) -> None:
    """Advances the rows and columns of factored moments, from sums that measuring has left."""
    if not step.selection.any_factored:
        return
    norms = {index: norm for backend in step.selection.updates for index, norm in backend.fold_factors(step).items()}
    slots = step.selection.plan.slots
    join_norms([(slots[index].param, norms[index]) for index in sorted(norms)])
    for backend in step.selection.updates:
        backend.advance_factors(step)


def measure_layers(step: Step) -> None:
    """Takes the norms of each weight and of its update, for rules such as LAMB."""
    parts = [sums for backend in step.selection.updates if (sums := backend.layer_squares(step)) is not None]
    if parts and step.selection.shard_sum is not None:
        total = step.selection.shard_sum(functools.reduce(torch.add, (sums.to(parts[0].device) for sums in parts)))
        for sums in parts:
            sums.copy_(total)


def update(step: Step) -> None:
    """Loads, widens, applies the rule, narrows and stores."""
    for backend in step.selection.updates:
        backend.update(step)


def transform(step: Step) -> None:
    """Lets the optimizer take the slots of its two-stage rules through their stages, a few at a time."""
    slots = [slot for kind in step.selection.kinds if kind.first.then for slot in kind.slots]
    if slots:
        assert step.transform is not None
        step.transform(sorted(slots, key=lambda slot: slot.index), Stages(step))


def mark_changed(step: Step) -> None:
    """The kernels write behind autograd's back."""
    torch.autograd.graph.increment_version(step.selection.params)


ORDINARY = (point, measure, prepare, advance_factors, measure_layers, update, transform, mark_changed)
RELEASED = (point, measure_by_shares, prepare, advance_factors, measure_layers, update, transform, mark_changed)
ONE_PASS = (point, prepare, update)


def accumulate(selection: Selection, sources: Mapping[int, Tensor], noise_salt: int) -> Step:
    """Adding to gradient buffers, ready to run `ONE_PASS`. It takes no hyperparameter, and counts no step."""
    unused = [Hyper(lr=0.0, ema_decay=0.0, ema_warmup=0.0)] * len(selection.plan.group_sizes)
    return Step(selection, sources, unused, counts=0, noise_salt=noise_salt)


class Stages:
    """The two kernels of a `TwoStageRule`. Call each once for every slot, with a contiguous tensor by its index.

    That tensor has the shape of this rank's part of the parameter, and the dtype `slot.storage.weight.dtype`.
    In a skipped step neither kernel writes anything.
    """

    def __init__(self, step: Step) -> None:
        self._step, self._plan = step, step.selection.plan

    def write_directions(self, outputs: Mapping[int, Tensor]) -> None:
        replace(self._step, selection=self._plan.select(outputs), destinations=outputs).run((point, update))

    def apply(self, directions: Mapping[int, Tensor]) -> None:
        first = self._step
        correction = first.correction and Correction(first.correction.skipped, None)
        second = Step(self._plan.second.select(directions), directions, first.hypers, counts=0, correction=correction)
        second.run(ONE_PASS)


Transform = Callable[[list[Slot], Stages], None]


def _square_sums(step: Step) -> Tensor:
    """One for each of the plan's slots, over all shards, and zero for those that are not selected."""
    selection = step.selection
    parts = [backend.square_sums(step) for backend in selection.updates]
    total = functools.reduce(torch.add, (part.to(selection.device, scalar_dtype(selection.device)) for part in parts))
    return total if selection.shard_sum is None else selection.shard_sum(total)
