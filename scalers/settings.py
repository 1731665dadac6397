"""Checks of the options that the strategies share."""

from __future__ import annotations

import math

import torch

from halfstep.errors import ConfigError

_FP32 = torch.finfo(torch.float32)


def checked_scale(name: str, value: float) -> float:
    """`value` rounded to fp32, so that the host and the device compare the same number."""
    if not _FP32.tiny <= value <= _FP32.max:
        raise ConfigError(f"{name} must be a positive number from {_FP32.tiny:.3g} to {_FP32.max:.3g}, not {value!r}.")
    return torch.tensor(value, dtype=torch.float32).item()


def checked_factor(name: str, value: float) -> float:
    if not 1 < value < math.inf:
        raise ConfigError(f"{name} must be a finite number above 1, not {value!r}.")
    return value


def checked_count(name: str, value: int) -> int:
    if not isinstance(value, int) or value < 1:
        raise ConfigError(f"{name} must be an integer of at least 1, not {value!r}.")
    return value
