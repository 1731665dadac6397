"""A run's settings as dotted keys, and which of them bear on its result."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from halfstep.optimizers import OPTIMIZERS
from halfstep.registry import Registry
from halfstep.scalers import SCALERS
from halfstep.training.ranks.strategies import STRATEGIES
from halfstep.training.schedules import SCHEDULES
from halfstep.training.settings.config import RunConfig
from halfstep.training.tasks import TASKS

REGISTRIES: tuple[Registry[Any], ...] = (TASKS, OPTIMIZERS, SCALERS, SCHEDULES, STRATEGIES)
GROUPS_PREFIX = "optimization.groups."

#: These change nothing that a run computes.
BOOKKEEPING = {
    "checkpoint.no_save",
    "checkpoint.save_dir",
    "checkpoint.save_interval_updates",
    "checkpoint.sharded",
    "common.log_interval",
    "common.no_progress_bar",
    "common.tensorboard",
    "common.user_dir",
    "dataset.validate_interval_updates",
}
#: These change a run's speed, and its result by no more than rounding.
EXECUTION = {
    "comm._name",
    "comm.bucket_cap_mb",
    "comm.find_unused_parameters",
    "common.checkpoint_activations",
    "common.compile",
    "common.device",
    "common.tpu",
    "optimizer.offload",
    "optimizer.offload_buffer_mb",
}


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def as_text(config: RunConfig) -> dict[str, str]:
    """Every setting as a string, so that no object of a plugin's config reaches a checkpoint."""
    return {name: str(value) for name, value in flatten(dataclasses.asdict(config))}


def plain_sections() -> dict[str, type]:
    return {name: type(value) for name, value in vars(RunConfig()).items() if dataclasses.is_dataclass(value)}


def defaults_for(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The default of each key, for those that halfstep has gained since `settings` were recorded."""
    schemas = plain_sections()
    for registry in REGISTRIES:
        if (name := settings.get(f"{registry.group}._name")) in registry.names():
            schemas[registry.group] = registry[name].dataclass
    return {
        f"{section}.{field.name}": float(field.default) if field.type in (float, "float") else field.default
        for section, schema in schemas.items()
        for field in dataclasses.fields(schema)
        if field.default is not dataclasses.MISSING and field.name != "_name" and _is_builtin(schema)
    }


def _is_builtin(schema: type) -> bool:
    """Only halfstep's own defaults count, so that a report is the same with and without the plugins installed."""
    return schema.__module__.startswith("halfstep.")


def changes_between(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """Describes each setting that differs. Keys that come and go with the choice of an option are left out."""
    before = {**{name: str(value) for name, value in defaults_for(old).items()}, **old}
    if "optimizer.offload" not in old:
        before.update(_earlier_spellings(before, new))
    names = [name for name in {**new, **old} if (name in before and name in new) or name.startswith(GROUPS_PREFIX)]
    return {
        name: f"{name}, from {before.get(name)} to {new.get(name)}"
        for name in names
        if before.get(name) != new.get(name)
    }


def _earlier_spellings(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """Releases without offloading recorded an unset `gradients` as "native", and a typed one as inexact summing."""
    if old.get("optimizer.gradients") != "native":
        return {}
    if new.get("optimizer.gradients") == "None":
        return {"optimizer.gradients": "None"}
    exact = "optimization.exact_accumulation"
    return {exact: "None"} if (old[exact], new[exact]) == ("False", "None") else {}
