"""Says which tensors were behind a skipped step or a spike of the gradients' norm."""

from __future__ import annotations

import math
import statistics
from collections import deque

import torch
from torch import Tensor, nn

from halfstep.integrations.wrappers import plain_model, plain_name
from halfstep.optimizers import FusedOptimizer
from halfstep.optimizers.common.parameters import parameters_of

SPIKE_FACTOR = 5  # times the median norm of the recent steps
_RECENT_STEPS, _FEWEST_STEPS = 50, 5
_NAMED_TENSORS, _MOST_REPORTS = 3, 3
_MOST_UNREAD = 1000  # steps that may wait on the device


class SpikeWatcher:
    """Call `observe` after each step, and `reports` whenever the host waits for the device anyway, as for a log line.

    Neither talks to other ranks. The optimizer has already summed each tensor's norm over its shards.
    """

    def __init__(self, model: nn.Module, optimizer: FusedOptimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._unread: list[tuple[int, Tensor, Tensor]] = []
        self._recent: deque[Tensor] = deque(maxlen=_RECENT_STEPS)
        self._totals: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._reports: list[str] = []

    def observe(self, step: int) -> None:
        """Keeps the last step's norms on the device, under this number. A step that measured none is left out."""
        if (norms := self._optimizer.parameter_norms()) is not None:
            self._unread.append((step, self._optimizer.last_step.skipped, norms))
        if len(self._unread) >= _MOST_UNREAD:
            self._read()

    def reports(self) -> list[str]:
        """A sentence for each of the first few skipped steps and spikes since the last call."""
        self._read()
        reports, self._reports = self._reports, []
        if (more := len(reports) - _MOST_REPORTS) > 1:
            return [*reports[:_MOST_REPORTS], f"{more} later steps were skipped or had a spike too."]
        return reports

    def _read(self) -> None:
        for step, skipped, on_device in self._unread:
            norms = on_device.cpu().double()
            total = float(norms.norm())
            if self._recent and len(self._recent[-1]) != len(norms):  # a group was added
                self._recent.clear()
                self._totals.clear()
            if skipped.cpu():
                self._reports.append(f"Step {step} was skipped. {self._culprits(norms)}")
                continue
            usual = statistics.median(self._totals) if len(self._totals) >= _FEWEST_STEPS else math.inf
            if total > SPIKE_FACTOR * usual > 0:
                size = f"a gradient norm of {total:.3g}, {total / usual:.0f} times the recent median"
                self._reports.append(f"Step {step} had {size}. {self._culprits(norms)}")
            self._recent.append(norms)
            self._totals.append(total)
        self._unread.clear()

    def _culprits(self, norms: Tensor) -> str:
        usual = torch.stack(list(self._recent)).median(0).values if self._recent else torch.zeros_like(norms)
        rises = (norms - usual).nan_to_num(nan=math.inf, posinf=math.inf)
        names = {param: plain_name(name) for name, param in plain_model(self._model).named_parameters()}
        params, parts = parameters_of(self._optimizer.param_groups), []
        for index in rises.argsort(descending=True, stable=True)[:_NAMED_TENSORS].tolist():
            before = f"{usual[index]:.3g} to " if self._recent else ""
            parts.append(f"{names.get(params[index], f'parameter {index}')} ({before}{norms[index]:.3g})")
        broken = int(rises.isinf().sum())
        count = f" {broken} of {len(norms)} gradients were not finite." if broken else ""
        return f"The norms that rose most: {', '.join(parts)}.{count}"
