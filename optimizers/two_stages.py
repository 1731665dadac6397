"""Takes parameters through a `TwoStageRule` one at a time, with the rule's own `transform` in the middle."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.ops.rule import Hyper, TwoStageRule
from halfstep.ops.step.phases import Stages
from halfstep.ops.step.result import scalar_on
from halfstep.ops.step.slot import Slot
from halfstep.ops.tensors import memory
from halfstep.ops.tensors.sharding import as_part_of, local_part, placed_like, whole
from halfstep.optimizers.common.options import Group, hyper_of


def transform_each(slots: Sequence[Slot], stages: Stages, groups: Sequence[Group]) -> None:
    """A sharded tensor is gathered, and every rank transforms all of it."""
    for slot in slots:
        rule = slot.rule
        if not isinstance(rule, TwoStageRule) or rule.transform is None:
            raise ConfigError("A TwoStageRule needs a `transform`, or an optimizer that defines transform_directions.")
        assert slot.storage.weight.dtype is not None
        scratch = memory.empty(slot.weight.shape, slot.storage.weight.dtype, slot.weight.device)
        stages.write_directions({slot.index: scratch})
        skipped = stages.skipped(slot)
        if skipped is not None:
            scratch.masked_fill_(skipped.to(scratch.device), 0)  # nothing was written, and a solver may refuse NaNs

        hyper = Hyper(**vars(hyper_of(groups[slot.group], rule)))
        hyper.lr = scalar_on(scratch.device, hyper.lr).clone()  # which `transform` may change
        direction = whole(as_part_of(scratch, slot.param, slot.param.shape)).to(scratch.device)
        rows = [whole(slot.state()[key]).to(scratch.device, copy=True) for key in slot.storage.row_keys]
        result = rule.transform(hyper, direction, rows)

        for key, values in zip(slot.storage.row_keys, rows, strict=True):
            store_rows(slot, stages, key, _own_part(values, slot.state()[key], f"the row state {key!r}"))
        if result is not scratch:
            scratch.copy_(_own_part(result, slot.param, "the direction").clone())  # it may be a view of the scratch
        stages.apply({slot.index: scratch})


def store_rows(slot: Slot, stages: Stages, key: str, values: Tensor) -> None:
    """Replaces this rank's part of a `RowState`, unless the slot's step is skipped."""
    stored = local_part(slot.state()[key])
    values = values.to(stored.device)
    skipped = stages.skipped(slot)
    stored.copy_(values if skipped is None else torch.where(skipped.to(stored.device), stored, values))


def _own_part(values: Tensor, model: Tensor, what: str) -> Tensor:
    if not isinstance(values, Tensor) or values.shape != model.shape:
        found = tuple(values.shape) if isinstance(values, Tensor) else values
        raise ConfigError(f"A rule's `transform` must keep the shape {tuple(model.shape)} of {what}, but gave {found}.")
    return local_part(placed_like(values, model))
