"""Makes `optimizer._name: adamw` choose that option, as `optimizer=adamw` does.

Hydra would only overwrite the name, and keep the keys and defaults of the option that was chosen before.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from halfstep.training.settings.config import NAME_KEYS
from halfstep.training.settings.dotted import REGISTRIES


def as_choices(arguments: list[str], named: Mapping[str, str]) -> list[str]:
    """The command line, with a choice for each `_name` on it, and for those that the primary file has `named`.

    Choosing before Hydra composes lets the file set keys that only the named option has.
    """
    pairs = (argument.partition("=") for argument in arguments)
    arguments = [NAME_KEYS.get(key.lstrip("+"), key) + equals + value for key, equals, value in pairs]
    typed = {argument.partition("=")[0] for argument in arguments}
    choices = [
        f"{registry.group}={named[registry.group]}"
        for registry in REGISTRIES
        if registry.group not in typed and named.get(registry.group) in registry.names()
    ]
    # Hydra wants all its overrides side by side.
    place = next((at for at, each in enumerate(arguments) if "=" in each and each[0] != "-"), len(arguments))
    return [*arguments[:place], *choices, *arguments[place:]]


def with_named_options(composed: DictConfig) -> DictConfig:
    """One job's config, composed again if some file has named another option than the chosen one."""
    settings = HydraConfig.get()
    overrides: Any = OmegaConf.to_container(settings.overrides.task, resolve=False)
    typed = dict(override.partition("=")[::2] for override in overrides)
    corrections = []
    for registry in REGISTRIES:
        group = registry.group
        name = OmegaConf.select(composed, f"{group}._name")
        if typed.get(group) in registry.names():
            if name != typed[group]:  # the command line has the last word
                corrections.append(f"{group}._name={typed[group]}")
        elif name in registry.names() and OmegaConf.get_type(composed, group) not in (dict, registry[name].dataclass):
            corrections.append(f"{group}={name}")
    return hydra.compose(settings.job.config_name, overrides + corrections) if corrections else composed
