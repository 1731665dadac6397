"""The settings of a run that belong to no registry, and their checks."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from halfstep.errors import ConfigError, describe_unknown
from halfstep.integrations.accumulation import MANY_BATCHES
from halfstep.training.keys import LARGEST_COUNT, check_ranges, key, require_at_most


@dataclass
class CommonConfig:
    seed: int = key(1, "Seeds the first weights, the order of the data, dropout and stochastic rounding")
    device: str = key("auto", "`cpu`, `cuda`, `cuda:N`, `mps` or `xla`. `auto` takes an NVIDIA GPU if there is one")
    tpu: bool = key(False, "Short for `common.device=xla`")
    user_dir: str | None = key(None, "Your own code, which registers tasks, optimizers, scalers or schedules")
    log_interval: int = key(10, "Updates between two lines of the log", 1, LARGEST_COUNT)
    no_progress_bar: bool = key(False, "Prints lines in place of the bar, as it does when stderr is not a terminal")
    tensorboard: bool = key(False, "Also logs to `tensorboard/` in the run directory. Needs the `tensorboard` extra")
    compile: bool = key(False, "Runs the model through `torch.compile`")
    checkpoint_activations: bool = key(False, "Saves memory by computing each layer again during the backward pass")
    stream_weights: bool = key(False, "Keeps the weights in host memory, and brings one layer at a time to the GPU")

    def __post_init__(self) -> None:
        check_ranges("common", self)
        if not 0 <= self.seed < 2**63:
            raise ConfigError(f"common.seed must be from 0 to 2**63 - 1, not {self.seed}.")


@dataclass
class DatasetConfig:
    batch_size: int = key(16, "Samples in one batch, on each rank", 1, 2**20)
    validate_interval_updates: int = key(100, "Updates between validations. 0 validates only at the end", 0)
    max_valid_samples: int = key(512, "How many held-out samples to validate on, spread evenly over them", 1)

    def __post_init__(self) -> None:
        check_ranges("dataset", self)


@dataclass
class OptimizationConfig:
    lr: Any = key(1e-3, "The peak learning rate. A list has one for each epoch, and its last one lasts")  # noqa: RUF009
    max_update: int = key(500, "How many updates to apply. A skipped step does not count", 1, 2**63 - 1)
    update_freq: int = key(1, "Batches whose gradients are averaged into one update, on each rank", 1, 2**20)
    clip_norm: float | None = key(
        None, "Clips the norm of all gradients. 0 does not clip; null keeps the optimizer's default, 1 for LAMB", 0
    )
    master_weights: bool = key(
        True, "Gives fp32 copies of the weights to an optimizer that is not a `FusedOptimizer`, such as torch's own"
    )
    exact_accumulation: bool | None = key(
        None,
        f"Sums 16-bit gradients in fp32. Null does so from {MANY_BATCHES} batches, if `optimizer.gradients` is null",
    )
    decay_biases_and_norms: bool = key(True, "If false, biases and the gains of norms get no weight decay")
    groups: dict[str, Any] = key({}, "Named sets of parameters with settings of their own")  # noqa: RUF009

    def __post_init__(self) -> None:
        check_ranges("optimization", self)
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
    save_dir: str | None = key(None, "Where to save, and to resume from. Null means the run directory")
    save_interval_updates: int = key(100, "Updates between saves. 0 saves only at the end, and when stopped", 0)
    no_save: bool = key(False, "Writes no checkpoint, but still resumes from one")
    finetune_from_model: str | None = key(None, "A checkpoint, or its folder, to take only the weights from")
    sharded: bool | None = key(None, "Whether each rank saves its own part. Null does so under `comm=fsdp`")

    def __post_init__(self) -> None:
        check_ranges("checkpoint", self)
        if self.sharded and not torch.distributed.is_available():
            raise ConfigError("checkpoint.sharded=true needs torch.distributed, which this build of torch lacks.")


@dataclass
class PrecisionConfig:
    weights: str = key("float32", "The dtype of the parameters: `float32`, `bfloat16` or `float16`")
    autocast: str | None = key(None, "`bfloat16` or `float16` runs the forward pass under `torch.autocast`")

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


GROUPS = ("task", "optimizer", "scaler", "lr_scheduler", "comm")
#: fairseq's way to choose a group's option.
NAME_KEYS = {f"{group}._name": group for group in GROUPS}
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
    for group in GROUPS:
        if OmegaConf.select(composed, f"{group}._name") is None:
            raise ConfigError(f"The config chooses no {group}. {_HOW_TO_CHOOSE}")
    try:
        values = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(RunConfig), values))
    except OmegaConfBaseException as error:
        raise ConfigError(describe_omegaconf_error(error)) from None
    assert isinstance(config, RunConfig)
    for group in ("scaler", "comm"):
        counts = {name: value for name, value in getattr(config, group).items() if isinstance(value, int)}
        require_at_most(LARGEST_COUNT, group, **counts)
    return config


def describe_omegaconf_error(error: OmegaConfBaseException) -> str:
    known = getattr(error.object_type, "__dataclass_fields__", None)
    if known is not None and error.key is not None and error.key not in known:
        return describe_unknown_key(str(error.full_key), known.keys() - {"_name"})
    cause = str(error).splitlines()[0]
    # A YAML file without a defaults list, or one that says `optimizer: adamw`.
    lacks_section = known is None and error.full_key in RunConfig.__dataclass_fields__ and "not in struct" in cause
    advice = f". {_HOW_TO_CHOOSE}" if lacks_section or "str is not a subclass" in cause else ""
    return f"Bad value for {error.full_key or 'the config'}: {cause}{advice}"


def describe_unknown_key(full_key: str, siblings: Collection[str]) -> str:
    """A message that suggests the nearest key. Sections are left out of the comparison, or all would look alike."""
    if full_key in _ELSEWHERE:
        return f"Unknown key {full_key!r}. A run sets this as {_ELSEWHERE[full_key]}."
    name = full_key.rpartition(".")[2]
    prefix = full_key.removesuffix(name)
    close = difflib.get_close_matches(name, siblings, n=1, cutoff=0.75)
    close += [sibling for sibling in sorted(siblings) if sibling.endswith(f"_{name}")]
    sections = {section: value for section, value in vars(RunConfig()).items() if is_dataclass(value)}
    guesses = [
        f"{section}.{name}" for section, value in sections.items() for each in fields(value) if each.name == name
    ]
    guesses += [prefix + sibling for sibling in close]
    hint = f" Did you mean {guesses[0]!r}?" if guesses else ""
    return f"Unknown key {full_key!r}.{hint} Choose from: {', '.join(sorted(siblings))}."
