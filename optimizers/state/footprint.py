"""The memory that an optimizer's state takes."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor
from torch.optim import Optimizer

from halfstep.ops.tensors.sharding import local_part


def state_bytes(optimizer: Optimizer) -> int:
    """On this rank, for any optimizer."""
    values = (value for state in optimizer.state.values() if isinstance(state, Mapping) for value in state.values())
    return sum(local_part(value).nbytes for value in values if isinstance(value, Tensor))
