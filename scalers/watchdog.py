"""Notices an overflow that will not stop, without making the host wait, and explains it."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from halfstep.ops.polling import PATIENCE, Poller
from halfstep.optimizers.common.naming import describe_parameter

_REMEMBERED_STEPS = 4 * PATIENCE  # the descent, the stay at the floor, and a late host
_SCALES_SHOWN = 8


@dataclass(frozen=True)
class Attempt:
    """One step, as device tensors that are read only to explain a failure."""

    scale: Tensor
    loss_finite: Tensor | None
    first_bad: list[tuple[weakref.ref[Optimizer], Tensor]]


class Watchdog:
    def __init__(self) -> None:
        self._attempts: deque[Attempt] = deque(maxlen=_REMEMBERED_STEPS)
        self._poller = Poller()

    def __reduce__(self) -> tuple[type[Watchdog], tuple[()]]:
        # Events and weak references cannot be copied, and nothing here affects the weights.
        return Watchdog, ()

    def observe(self, attempt: Attempt, stuck_steps: Tensor) -> bool:
        """Whether the count of overflows at the floor is known by now to have reached `PATIENCE`."""
        self._attempts.append(attempt)
        return self._poller.has_run_out(stuck_steps)

    def explain(self, stuck_steps: int, fixed_scale: bool) -> str:
        """The message for the step at which patience ran out, which the host may have passed since."""
        attempts = list(self._attempts)
        attempts = attempts[: max(1, len(attempts) - (stuck_steps - PATIENCE))]
        last = attempts[-1]
        runs = [(scale, len(list(run))) for scale, run in itertools.groupby(float(a.scale) for a in attempts)]
        scales = ", ".join(f"{scale:g}" + (f" (x{n})" if n > 1 else "") for scale, n in runs[-_SCALES_SHOWN:])
        loss_finite = None if last.loss_finite is None else bool(last.loss_finite)
        return (
            f"{PATIENCE} steps in a row overflowed at {'the fixed' if fixed_scale else 'the lowest'} loss scale, "
            f"{runs[-1][0]:g}. They were skipped, so the weights are intact.\n"
            f"  First non-finite gradient: {_culprit(last)}.\n"
            f"  Loss: {_LOSS_VERDICTS[loss_finite]}.\n"
            f"  Recent scales: {scales}.\n"
            f"  Try: {_advice(loss_finite, fixed_scale)}."
        )


_LOSS_VERDICTS = {
    True: "finite in this process before scaling",
    False: "already non-finite before scaling",
    None: "unknown, as scale() was not called",
}


def _culprit(attempt: Attempt) -> str:
    for reference, first_bad in attempt.first_bad:
        optimizer, index = reference(), int(first_bad)
        if index >= 0:
            return f"parameter {index}" if optimizer is None else describe_parameter(optimizer.param_groups, index)
    return "none in this process"


def _advice(loss_finite: bool | None, fixed_scale: bool) -> str:
    if loss_finite is False:
        return "checking the inputs and the forward pass, which no scale can mend; a lower learning rate; bf16 or fp32"
    lower = "a lower init_scale or the dynamic scaler" if fixed_scale else "a lower min_scale"
    return f"{lower}; a lower learning rate; bf16 or fp32; torch.autograd.detect_anomaly() to find the operation"
