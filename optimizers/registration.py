"""The optimizer registry: config base classes, `register_optimizer` and `build_optimizer`."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from omegaconf import DictConfig, OmegaConf
from torch.optim import Optimizer

from halfstep.errors import ConfigError
from halfstep.optimizers.base import FusedOptimizer
from halfstep.optimizers.common.options import parse_option
from halfstep.registry import Config, Registry

# A run sets these, so an optimizer's config need not have them.
_RUN_SETTINGS = ("lr", "max_grad_norm", "seed")


@dataclass
class OptimizerConfig(Config):
    """Extend this. Its fields become the constructor's keywords, and it adds none of its own."""

    def takes_lr(self) -> bool:
        """Whether the constructor is given the run's learning rate."""
        return True


@dataclass
class FusedConfig(OptimizerConfig):
    """The options of every `FusedOptimizer`."""

    moments: str = "fp32"
    weights: str = "auto"
    rounding: str = "stochastic"
    backend: str = "auto"
    second_moment: str = field(default="full", kw_only=True)
    gradients: str | None = field(default=None, kw_only=True)  # "native", unless a trainer knows better
    ema_decay: float | None = field(default=None, kw_only=True)
    ema_warmup: bool = field(default=True, kw_only=True)
    ema_storage: str = field(default="fp32", kw_only=True)
    offload: bool = field(default=False, kw_only=True)
    offload_buffer_mb: float = field(default=256, kw_only=True)

    def keywords(self) -> dict[str, Any]:
        return {**super().keywords(), "gradients": self.gradients or "native"}


OPTIMIZERS = Registry("optimizer", OptimizerConfig)
register_optimizer = OPTIMIZERS.register


def build_optimizer(config: Any, params: Any, **overrides: Any) -> Optimizer:
    """The optimizer for a name, a config dataclass or a DictConfig.

    `overrides` replace the config's fields. `lr`, `max_grad_norm` and `seed` go to the constructor.
    """
    entry = OPTIMIZERS.entry_for(config)
    if isinstance(config, DictConfig):
        config = OmegaConf.to_container(config, resolve=True)
    if isinstance(config, Mapping):
        config, overrides = entry.name, {**config, **overrides}
    fields = {each.name for each in dataclasses.fields(entry.dataclass)} - {"lr"}
    run = {name: overrides.pop(name) for name in _RUN_SETTINGS if name in overrides and name not in fields}
    if "lr" in run:
        run["lr"] = parse_option("lr", run["lr"])
    foreign = not issubclass(entry.cls, FusedOptimizer)
    if foreign and (names := run.keys() - inspect.signature(entry.cls).parameters.keys() - {"lr"}):
        raise ConfigError(
            f"The optimizer {entry.name!r} takes no {min(names)}. halfstep.MasterWeights can clip for it."
        )
    _, settings = OPTIMIZERS.resolve(config, **overrides)
    if not settings.takes_lr():
        run.pop("lr", None)
    return entry.cls(params, **{**settings.keywords(), **run})
