"""What measuring the gradients decides about a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.ops.tensors.sharding import whole

#: Sums one value for each parameter, or one row of values, across ranks.
Total = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class StepResult:
    """What `last_step` holds: 0-d tensors on the gradients' device. No later step changes them.

    Attributes:
        grad_norm: After unscaling and before clipping. None if the step neither scaled nor clipped.
        skipped: Whether an overflow kept the step from updating the weights, or under `release` some of them.
        first_bad: The position of the first parameter whose gradient is not finite, or -1.
        factor: What the gradients were multiplied by. Under `release` it leaves out each tensor's clipping.
        names: Those of the parameters, by position, if the optimizer knows them.
    """

    grad_norm: Tensor | None
    skipped: Tensor
    first_bad: Tensor
    factor: Tensor
    names: Sequence[str] = field(default=(), repr=False, compare=False)

    @property
    def first_bad_name(self) -> str | None:
        """The name of that parameter, or None if all gradients were finite. Asking waits for the device."""
        position = int(self.first_bad)
        return None if position < 0 else self.names[position] if self.names else f"parameter {position}"

    @classmethod
    def unmeasured(cls, device: torch.device) -> StepResult:
        skipped = torch.zeros((), dtype=torch.bool, device=device)
        return cls(None, skipped, torch.full((), -1, device=device), torch.ones((), device=device))


class Correction(NamedTuple):
    """What the update does about the gradients. Each tensor is 0-d, or has an element for each slot."""

    skipped: Tensor
    factor: Tensor | None


def scalar_dtype(device: torch.device) -> torch.dtype:
    """The dtype of sums and coefficients: float64 wherever it is native."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def scalar_on(device: torch.device, value: float | Tensor) -> Tensor:
    dtype, value = scalar_dtype(device), whole(value) if isinstance(value, Tensor) else value
    if isinstance(value, Tensor) and (device.type == "cpu" or not value.is_cpu):
        return value.detach().to(device, dtype).reshape(())
    if device.type == "xla":
        # XLA compiles a lone 0 or 1 into the graph, but passes a vector as data.
        return torch.tensor([float(value), 0.0], dtype=dtype, device="cpu").to(device)[0]
    return torch.full((), float(value), dtype=dtype, device=device)


def judge(square_sum: Tensor, scale: Tensor, max_norm: float | Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """`judge` of csrc/decide.h: the norm, the skip flag and the factor."""
    norm = square_sum.sqrt() / scale
    usable = (norm <= torch.finfo(torch.float32).max) & (scale > 0) & (scale < torch.inf)
    clipping = torch.ones_like(norm) if max_norm is None else (max_norm / norm).clamp(max=1)
    return norm, ~usable, clipping / scale


def decide(square_sums: Tensor, scale: float | Tensor, max_norm: float, total: Tensor | None = None) -> StepResult:
    """The result of a step, from one sum of squares for each tensor. A `total` may include other ranks' tensors."""
    total = square_sums.sum() if total is None else total
    norm, skipped, factor = judge(total, scalar_on(square_sums.device, scale), max_norm or None)
    count = len(square_sums)
    positions = torch.arange(count, device=square_sums.device)
    first_bad = torch.where(square_sums < torch.inf, count, positions).min()
    return StepResult(norm.float(), skipped, torch.where(first_bad == count, -1, first_bad), factor)
