"""One parameter, as the backends see it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.ops.formats.storage import Storage
from halfstep.ops.rule import Rule
from halfstep.ops.tensors.sharding import local_part


class Variant(NamedTuple):
    """All that an update kernel is compiled for."""

    rule: Rule
    storage: Storage
    grad_dtype: torch.dtype


@dataclass
class Target:
    """It holds the state's dict, never its tensors, so that state which a user offloads is really freed."""

    index: int  # among all the optimizer's parameters
    group: int
    param: Tensor
    state: dict[str, Any]
    variant: Variant
    noise_seed: int = 0
    noise_offset: int = 0

    @property
    def weight(self) -> Tensor:
        return local_part(self.param)

    def local(self, key: str) -> Any:
        """This rank's part of a state tensor, or None if these formats have none of that name."""
        return local_part(self.state.get(key))
