"""A step over a selection of slots: `point`, then one way of measuring, then `update`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from halfstep.ops.step.launch import Step
from halfstep.ops.step.plan import Plan, Selection
from halfstep.ops.step.ranks import join_norms
from halfstep.ops.step.result import Correction, Total, decide, scalar_dtype
from halfstep.ops.step.shares import Shares
from halfstep.ops.step.slot import Slot


def point(selection: Selection, step: Step) -> None:
    """Tells the kernels where the gradients are this time."""
    for launch in selection.launches:
        launch.point(step)


def measure(selection: Selection, step: Step, total: Total | None) -> None:
    """Reads the gradients once, for the norm, the factor that unscales and clips, and the skip flag."""
    first, *others = selection.launches
    if total or others or selection.shard_sum or not first.decide(step):
        step.sums = _square_sums(selection, step)
        step.result = decide(step.sums, step.divisor, step.max_norm or 0.0, total(step.sums) if total else None)
    assert step.result is not None
    step.correction = Correction(step.result.skipped, step.result.factor)


def measure_by_shares(selection: Selection, step: Step, shares: Shares) -> None:
    """The same for each tensor by itself, when the other gradients do not exist yet."""
    first, *others = selection.launches
    if not others and first.decide_each(shares, step, selection.shard_sum):
        step.correction = shares.correction
    else:
        step.correction = shares.include(_square_sums(selection, step))


def update(selection: Selection, step: Step) -> None:
    """Counts the step, and moves the state and the weights. Two-stage rules wait for their `Stages`."""
    for launch in selection.launches:
        launch.prepare(step)
    if selection.factored:
        _advance_factors(selection, step)
    if selection.any_layerwise:
        _measure_layers(selection, step)
    for launch in selection.launches:
        launch.update(step)


class Stages:
    """The two kernels of a `TwoStageRule`. Call each once for every slot, with a contiguous tensor by its index.

    That tensor has the shape of this rank's part of the parameter, and the dtype `slot.storage.weight.dtype`.
    In a skipped step neither kernel writes anything.
    """

    def __init__(self, plan: Plan, step: Step) -> None:
        self._plan = plan
        self._step = step

    def skipped(self, slot: Slot) -> Tensor | None:
        """The flag that says whether this step skips the slot, or None if the step skips nothing."""
        if self._step.correction is None:
            return None
        flags = self._step.correction.skipped
        return flags[slot.index] if flags.dim() else flags

    def write_directions(self, outputs: Mapping[int, Tensor]) -> None:
        step = replace(self._step, destinations=outputs)
        for launch in self._plan.select(outputs).launches:
            launch.point(step)
            launch.update(step)

    def apply(self, directions: Mapping[int, Tensor]) -> None:
        first = self._step
        correction = first.correction and Correction(first.correction.skipped, None)
        step = Step(first.hypers, counts=0, sources=directions, correction=correction)
        selection = self._plan.second.select(directions)
        point(selection, step)
        update(selection, step)


def _advance_factors(selection: Selection, step: Step) -> None:
    """Advances the rows and columns of factored moments, from sums that measuring has left."""
    norms = {index: norm for launch in selection.launches for index, norm in launch.fold_factors(step).items()}
    join_norms([(selection.factored[index], norms[index]) for index in sorted(norms)])
    for launch in selection.launches:
        launch.advance_factors(step)


def _measure_layers(selection: Selection, step: Step) -> None:
    """Takes the norms of each weight and of its update, for rules such as LAMB."""
    sharded = selection.shard_sum is not None
    parts = [sums for launch in selection.launches if (sums := launch.layer_squares(step, sharded)) is not None]
    if selection.shard_sum:
        total = selection.shard_sum(functools.reduce(torch.add, (sums.to(parts[0].device) for sums in parts)))
        for sums in parts:
            sums.copy_(total)


def _square_sums(selection: Selection, step: Step) -> Tensor:
    """One for each of the plan's slots, over all shards, and zero for those that are not selected."""
    device = selection.device
    parts = (launch.square_sums(step).to(device, scalar_dtype(device)) for launch in selection.launches)
    total = functools.reduce(torch.add, parts)
    return selection.shard_sum(total) if selection.shard_sum else total
