"""Puts halfstep's optimizers in timm's registry."""

from __future__ import annotations

import inspect

from timm.optim import OptimInfo
from timm.optim._optim_factory import default_registry

from halfstep.optimizers import OPTIMIZERS, FusedOptimizer

__all__ = ["register_optimizers"]


def register_optimizers() -> list[str]:
    """Adds "halfstep-adamw" and the others, and returns their names. timm reads an underscore as a separator."""
    names = []
    for name in OPTIMIZERS.names():
        cls = OPTIMIZERS.entry_for(name).cls
        if issubclass(cls, FusedOptimizer):
            accepted = inspect.signature(cls).parameters
            takes = {f"has_{key}": key in accepted for key in ("eps", "betas", "momentum")}
            # timm's schedule gives Adafactor its rate.
            defaults = {"relative_step": False, "scale_parameter": False} if "relative_step" in accepted else None
            names.append(f"halfstep-{name}".replace("_", "-"))
            if names[-1] not in default_registry.list_optimizers():
                description = f"halfstep's fused {cls.__name__}"
                default_registry.register(OptimInfo(names[-1], cls, description, defaults=defaults, **takes))
    return names
