"""The registry of loss-scaling strategies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from halfstep.registry import ClassT, Config, Registry
from halfstep.scalers.base import LossScaler


@dataclass
class ScalerConfig(Config):
    """Base of every scaler's config. Its fields become the constructor's keywords."""

    init_scale: float = 2.0**16


SCALERS: Registry[ScalerConfig] = Registry("scaler", ScalerConfig)


def register_scaler(name: str, dataclass: type[ScalerConfig] | None = None) -> Callable[[ClassT], ClassT]:
    """A class decorator that offers a `LossScaler` to `build_scaler` and, as `scaler=name`, to Hydra."""
    return SCALERS.register(name, dataclass)


def build_scaler(config: object, **overrides: Any) -> LossScaler:
    """The scaler for a name, a config dataclass or a DictConfig: `build_scaler("fairseq", scale_window=500)`."""
    entry, resolved = SCALERS.resolve(config, **overrides)
    scaler: LossScaler = entry.cls(**resolved.keywords())
    return scaler
