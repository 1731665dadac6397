"""Cautious weight decay (Chen et al., 2025), which spares each weight that the update is moving away from zero."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from halfstep.optimizers.common.options import Group, parse_flag


def cautious_defaults(cautious_decay: Any) -> Group:
    """Groups have the key only if it is set, for the reason that common/keywords.py gives."""
    return {"cautious_decay": True} if parse_flag("cautious_decay", cautious_decay) else {}


def is_cautious(group: Group) -> bool:
    return "cautious_decay" in group and parse_flag("cautious_decay", group["cautious_decay"])


def decaying(weight: Tensor, update: Tensor, cautious: bool) -> Tensor:
    """The weights that decay, and zero for the others. The step without decay is a multiple of -`update`."""
    return torch.where(update * weight >= 0, weight, 0) if cautious else weight
