"""Learning-rate schedules, and their look-up on the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from halfstep.registry import Config, Registry
from halfstep.training.config import require_at_least


@dataclass
class ScheduleConfig(Config):
    warmup_updates: int = 20


@dataclass
class CosineConfig(ScheduleConfig):
    min_lr: float = 0.0


@dataclass
class ConstantConfig(ScheduleConfig):
    warmup_updates: int = 0


SCHEDULES: Registry[ScheduleConfig] = Registry("lr_scheduler", ScheduleConfig)


@SCHEDULES.register("constant", ConstantConfig)
class Schedule:
    """Rises in a line to `peak` at update `warmup_updates`, then stays there. Updates count from 1."""

    def __init__(self, max_update: int, warmup_updates: int) -> None:
        require_at_least(0, "lr_scheduler", warmup_updates=warmup_updates)
        self.max_update = max_update
        self.warmup_updates = warmup_updates

    def __call__(self, update: int, peak: float) -> float:
        if update <= self.warmup_updates:
            return peak * update / self.warmup_updates
        return self.after_warmup(update, peak)

    def after_warmup(self, update: int, peak: float) -> float:
        return peak


@SCHEDULES.register("inverse_sqrt", ScheduleConfig)
class InverseSqrtSchedule(Schedule):
    def after_warmup(self, update: int, peak: float) -> float:
        return peak * math.sqrt(max(self.warmup_updates, 1) / update)


@SCHEDULES.register("cosine", CosineConfig)
class CosineSchedule(Schedule):
    """Half a cosine that reaches `min_lr` just after the last update, so that the last one still moves."""

    def __init__(self, max_update: int, warmup_updates: int, min_lr: float) -> None:
        super().__init__(max_update, warmup_updates)
        require_at_least(0, "lr_scheduler", min_lr=min_lr)
        self.min_lr = min_lr

    def after_warmup(self, update: int, peak: float) -> float:
        progress = (update - 1 - self.warmup_updates) / max(self.max_update - self.warmup_updates, 1)
        return self.min_lr + (peak - self.min_lr) * (1 + math.cos(math.pi * min(progress, 1))) / 2


class UpcomingRates:
    """The rates of the next few updates, queued on the device.

    Only the device knows in time whether a step was skipped, and a skipped step must not advance the schedule.
    """

    def __init__(self, rate_of: Callable[[int], float], first_update: int, count: int, device: torch.device) -> None:
        rates = [rate_of(update) for update in range(first_update, first_update + count)]
        self._queue = torch.tensor(rates, dtype=torch.float32).to(device)

    @property
    def current(self) -> torch.Tensor:
        return self._queue[0]

    def advance(self, unless: torch.Tensor | None) -> None:
        advanced = self._queue.roll(-1)
        self._queue = advanced if unless is None else torch.where(unless, self._queue, advanced)
