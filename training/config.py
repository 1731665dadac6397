"""The settings of a run that belong to no registry, and their checks."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from halfstep.errors import ConfigError, describe_unknown


def require_at_least(minimum: float, group: str, **values: float | None) -> None:
    for key, value in values.items():
        if value is not None and not minimum <= value < math.inf:
            raise ConfigError(f"{group}.{key} must be a finite number of at least {minimum}, not {value}.")


@dataclass
class CommonConfig:
    seed: int = 1
    device: str = "auto"
    tpu: bool = False
    user_dir: str | None = None
    log_interval: int = 10
    no_progress_bar: bool = False
    tensorboard: bool = False

    def __post_init__(self) -> None:
        require_at_least(1, "common", log_interval=self.log_interval)
        if not 0 <= self.seed < 2**63:
            raise ConfigError(f"common.seed must be from 0 to 2**63 - 1, not {self.seed}.")


@dataclass
class DatasetConfig:
    batch_size: int = 16
    validate_interval_updates: int = 100
    max_valid_samples: int = 512

    def __post_init__(self) -> None:
        require_at_least(1, "dataset", batch_size=self.batch_size, max_valid_samples=self.max_valid_samples)
        require_at_least(0, "dataset", validate_interval_updates=self.validate_interval_updates)


@dataclass
class OptimizationConfig:
    lr: Any = 1e-3  # a number, or a list with one number per epoch
    max_update: int = 500
    update_freq: int = 1
    clip_norm: float | None = None
    master_weights: bool = True

    def __post_init__(self) -> None:
        require_at_least(1, "optimization", max_update=self.max_update, update_freq=self.update_freq)
        require_at_least(0, "optimization", clip_norm=self.clip_norm)
        self.lr_by_epoch()

    def lr_by_epoch(self) -> list[float]:
        values = self.lr if isinstance(self.lr, list) else [self.lr]
        try:
            # Through str, so that YAML's `true` and `yes` are not taken for 1.
            rates = [float(str(value)) for value in values]
        except ValueError:
            rates = []
        if not rates or not all(0 <= rate < math.inf for rate in rates):
            raise ConfigError(
                f"optimization.lr must be a finite number of at least 0, or a list of them, not {self.lr!r}."
            )
        return rates


@dataclass
class CheckpointConfig:
    save_dir: str | None = None
    save_interval_updates: int = 100
    no_save: bool = False
    finetune_from_model: str | None = None

    def __post_init__(self) -> None:
        require_at_least(0, "checkpoint", save_interval_updates=self.save_interval_updates)


@dataclass
class PrecisionConfig:
    weights: str = "float32"
    autocast: str | None = None

    def __post_init__(self) -> None:
        narrow = ["bfloat16", "float16"]
        if self.weights not in ["float32", *narrow]:
            raise ConfigError(describe_unknown("precision.weights", self.weights, ["float32", *narrow]))
        if self.autocast not in [None, *narrow]:
            raise ConfigError(describe_unknown("precision.autocast", self.autocast, ["null", *narrow]))


@dataclass
class RunConfig:
    common: CommonConfig = field(default_factory=CommonConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    optimization: OptimizationConfig = field(default_factory=OptimizationConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    # Each of these is checked by the registry of its group.
    task: Any = MISSING
    optimizer: Any = MISSING
    scaler: Any = MISSING
    lr_scheduler: Any = MISSING
    comm: Any = MISSING


ConfigStore.instance().store(name="halfstep_run", node=RunConfig)

_GROUPS = ("task", "optimizer", "scaler", "lr_scheduler", "comm")
_HOW_TO_CHOOSE = (
    "Start your YAML file with `defaults: [config, _self_]`, and choose a group's option in that list "
    "(`override optimizer: adamw`, `override precision: bf16`) or on the command line (optimizer=adamw)."
)
_ELSEWHERE = {
    "lr": "optimization.lr",
    "optimizer.lr": "optimization.lr",
    "lr_scheduler.lr": "optimization.lr",
    "optimizer.max_grad_norm": "optimization.clip_norm",
}


def parse_config(composed: DictConfig) -> RunConfig:
    """The checked config, free of omegaconf objects. The registries' groups become plain dicts."""
    for group in _GROUPS:
        if OmegaConf.select(composed, f"{group}._name") is None:
            raise ConfigError(f"The config chooses no {group}. {_HOW_TO_CHOOSE}")
    try:
        values = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(RunConfig), values))
    except OmegaConfBaseException as error:
        raise ConfigError(describe_omegaconf_error(error)) from None
    assert isinstance(config, RunConfig)
    return config


def describe_omegaconf_error(error: OmegaConfBaseException) -> str:
    fields = getattr(error.object_type, "__dataclass_fields__", None)
    if fields is not None and error.key is not None and error.key not in fields:
        if error.full_key in _ELSEWHERE:
            return f"Unknown key {error.full_key!r}. A run sets this as {_ELSEWHERE[error.full_key]}."
        prefix = str(error.full_key).removesuffix(str(error.key))
        return describe_unknown("key", error.full_key, [prefix + name for name in fields if name != "_name"])
    cause = str(error).splitlines()[0]
    # A YAML file without a defaults list, or one that says `optimizer: adamw`.
    lacks_section = fields is None and error.full_key in RunConfig.__dataclass_fields__ and "not in struct" in cause
    advice = f". {_HOW_TO_CHOOSE}" if lacks_section or "str is not a subclass" in cause else ""
    return f"Bad value for {error.full_key or 'the config'}: {cause}{advice}"
