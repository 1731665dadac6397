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
            takes = {f"has_{key}": key in inspect.signature(cls).parameters for key in ("eps", "betas", "momentum")}
            names.append(f"halfstep-{name}".replace("_", "-"))
            if names[-1] not in default_registry.list_optimizers():
                default_registry.register(OptimInfo(names[-1], cls, f"halfstep's fused {cls.__name__}", **takes))
    return names
