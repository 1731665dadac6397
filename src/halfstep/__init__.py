"""Fused optimizers, loss scalers and gradient reduction for 16-bit training."""

from halfstep.registry import ConfigError

__all__ = ["ConfigError"]
