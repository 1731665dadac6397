"""Learning-rate schedules, and their look-up on the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from halfstep.errors import ConfigError
from halfstep.registry import ClassT, Config, Registry
from halfstep.training.keys import LARGEST_COUNT, check_ranges, key

_WARMUP = "Updates over which the learning rate rises in a line to its peak"
_MIN_LR = "The learning rate that the decay reaches, just after the last update"


@dataclass
class ScheduleConfig(Config):
    """Base of a schedule's config. Its fields become the keywords of the schedule's constructor."""

    warmup_updates: int = key(20, _WARMUP, 0, LARGEST_COUNT)

    def __post_init__(self) -> None:
        check_ranges("lr_scheduler", self)


@dataclass
class CosineConfig(ScheduleConfig):
    min_lr: float = key(0.0, _MIN_LR, 0)


@dataclass
class WSDConfig(CosineConfig):
    decay_fraction: float = key(0.2, "The share of `optimization.max_update` that the final decay takes", 0, 1)


@dataclass
class ConstantConfig(ScheduleConfig):
    warmup_updates: int = key(0, _WARMUP, 0, LARGEST_COUNT)


SCHEDULES: Registry[ScheduleConfig] = Registry("lr_scheduler", ScheduleConfig)


def register_lr_scheduler(name: str, dataclass: type[ScheduleConfig] | None = None) -> Callable[[ClassT], ClassT]:
    """A class decorator that offers a `Schedule` to the trainer as `lr_scheduler=name`."""

    def decorate(cls: ClassT) -> ClassT:
        if not issubclass(cls, Schedule):
            raise ConfigError(
                f"{cls.__qualname__}, registered as lr_scheduler {name!r}, must extend halfstep.Schedule."
            )
        SCHEDULES.register(name, dataclass)(cls)
        return cls

    return decorate


@SCHEDULES.register("constant", ConstantConfig)
class Schedule:
    """Rises in a line to `peak` at update `warmup_updates`, then stays there. Updates count from 1.

    A subclass overrides `after_warmup`. It must depend on its arguments alone: rates are asked for ahead of time,
    and a checkpoint holds no state of a schedule.
    """

    def __init__(self, max_update: int, warmup_updates: int) -> None:
        self.max_update = max_update
        self.warmup_updates = warmup_updates

    def __call__(self, update: int, peak: float) -> float:
        if update <= self.warmup_updates:
            return peak * update / self.warmup_updates
        return self.after_warmup(update, peak)

    def after_warmup(self, update: int, peak: float) -> float:
        return peak


@register_lr_scheduler("inverse_sqrt", ScheduleConfig)
class InverseSqrtSchedule(Schedule):
    def after_warmup(self, update: int, peak: float) -> float:
        return peak * math.sqrt(max(self.warmup_updates, 1) / update)


@register_lr_scheduler("cosine", CosineConfig)
class CosineSchedule(Schedule):
    """Half a cosine that reaches `min_lr` just after the last update, so that the last one still moves."""

    def __init__(self, max_update: int, warmup_updates: int, min_lr: float) -> None:
        super().__init__(max_update, warmup_updates)
        self.min_lr = min_lr

    def after_warmup(self, update: int, peak: float) -> float:
        progress = (update - 1 - self.warmup_updates) / max(self.max_update - self.warmup_updates, 1)
        return self.min_lr + (peak - self.min_lr) * (1 + math.cos(math.pi * min(progress, 1))) / 2


@register_lr_scheduler("wsd", WSDConfig)
class WSDSchedule(Schedule):
    """Warm-up, stable, decay: stays at the peak, then falls in a line to `min_lr` just after the last update."""

    def __init__(self, max_update: int, warmup_updates: int, min_lr: float, decay_fraction: float) -> None:
        super().__init__(max_update, warmup_updates)
        self.min_lr = min_lr
        self.decay_updates = min(round(decay_fraction * max_update), max(max_update - warmup_updates, 0))

    def after_warmup(self, update: int, peak: float) -> float:
        remaining = max(self.max_update - update + 1, 0) / (self.decay_updates + 1)
        return peak if remaining >= 1 else self.min_lr + (peak - self.min_lr) * remaining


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
