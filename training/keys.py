"""Declares a config key together with its meaning and its range, which the checks and the manual both read."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from halfstep.errors import ConfigError

#: No count of steps needs more, and the device's 64-bit counters stay far from overflowing.
LARGEST_COUNT = 10**12


def key(default: Any, meaning: str, least: float | None = None, most: float | None = None) -> Any:
    """A dataclass field. `check_ranges` enforces `least` and `most`."""
    metadata = {"meaning": meaning, "least": least, "most": most}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def check_ranges(section: str, config: Any) -> None:
    for field in dataclasses.fields(config):
        value = {field.name: getattr(config, field.name)}
        if (least := field.metadata.get("least")) is not None:
            require_at_least(least, section, **value)
        if (most := field.metadata.get("most")) is not None:
            require_at_most(most, section, **value)


def require_at_least(minimum: float, group: str, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not minimum <= value < math.inf:
            raise ConfigError(f"{group}.{name} must be a finite number of at least {minimum}, not {value}.")


def require_at_most(maximum: float, group: str, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and value > maximum:
            raise ConfigError(f"{group}.{name} must be at most {maximum:,}, not {value}.")
