"""Random bits depend on the seed and the step count, so the seed must move on when a count starts again."""

from __future__ import annotations

from torch import Tensor

from halfstep.optimizers.common.options import Group

_LAST_SEED = "_halfstep_seed"
_SPACING = 0x632BE5AB  # so that nearby seeds give different tensors different noise


def seed_for(group: Group, position: int) -> int:
    return (group["seed"] * _SPACING + position) % 2**32


def remember(group: Group, param: Tensor) -> None:
    """On the parameter, because the next optimizer must learn of it. torch cannot swap a weakly referenced tensor."""
    setattr(param, _LAST_SEED, group["seed"])


def refresh(group: Group, param: Tensor) -> None:
    last = getattr(param, _LAST_SEED, None)
    if last is not None and group["seed"] <= last:
        group["seed"] = last + 1
