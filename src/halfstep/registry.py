"""Named, typed configs: one registry each for optimizers, scalers, schedules and tasks."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from halfstep.errors import ConfigError, UnknownOptionError, describe_unknown


@dataclass
class Config:
    """Base of every registered config. `_name` says which entry of the registry it belongs to."""

    _name: str | None = field(default=None, kw_only=True)

    def keywords(self) -> dict[str, Any]:
        """The constructor's keywords: by default, the config's own fields."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name != "_name"}


ConfigT = TypeVar("ConfigT", bound=Config)
ClassT = TypeVar("ClassT", bound=type)


@dataclass(frozen=True)
class Entry(Generic[ConfigT]):
    name: str
    cls: type
    dataclass: type[ConfigT]
    built_in: bool = False


class Registry(Generic[ConfigT]):
    """The classes of one Hydra config group, by name."""

    def __init__(self, group: str, config_base: type[ConfigT]) -> None:
        self.group = group
        self._config_base = config_base
        self._entries: dict[str, Entry[ConfigT]] = {}
        self._is_offered = False

    def offer_to_hydra(self) -> None:
        """Stores every entry, and each later one, as the Hydra option `group=name`.

        Importing `halfstep.conf` does this. Hydra's store is shared by the whole process, so nothing else may.
        """
        self._is_offered = True
        for name, entry in self._entries.items():
            ConfigStore.instance().store(group=self.group, name=name, node=self._node(name, entry.dataclass))

    def names(self) -> list[str]:
        return sorted(self._entries)

    def __getitem__(self, name: str) -> Entry[ConfigT]:
        if name not in self._entries:
            raise ConfigError(describe_unknown(self.group, name, self._entries))
        return self._entries[name]

    def register(self, name: str, dataclass: type[ConfigT] | None = None) -> Callable[[ClassT], ClassT]:
        """A class decorator that registers the class and its config under this name.

        A plugin's name overrides a built-in's, so that no new built-in can break a plugin. Two plugins clash.
        """
        schema = dataclass or self._config_base

        def decorate(cls: ClassT) -> ClassT:
            taken, built_in = self._entries.get(name), _is_built_in(cls)
            if taken and built_in and not taken.built_in:
                return cls
            if taken and taken.built_in == built_in:
                owner = taken.cls
                raise ConfigError(
                    f"Cannot register {cls.__module__}.{cls.__qualname__} as {self.group} {name!r}: "
                    f"{owner.__module__}.{owner.__qualname__} already has that name."
                )
            node = self._node(name, schema)  # which also checks the schema
            if self._is_offered:
                ConfigStore.instance().store(group=self.group, name=name, node=node)
            self._entries[name] = Entry(name, cls, schema, built_in)
            return cls

        return decorate

    def entry_for(self, config: object) -> Entry[ConfigT]:
        """The entry that a name, a dataclass, a DictConfig or a dict stands for."""
        if isinstance(config, str):
            return self[config]
        name = config.get("_name") if isinstance(config, Mapping) else getattr(config, "_name", None)
        if name is not None:
            return self[name]
        schema = OmegaConf.get_type(config) if isinstance(config, DictConfig) else type(config)
        matches = [entry for entry in self._entries.values() if entry.dataclass is schema]
        if len({entry.cls for entry in matches}) != 1:
            raise ConfigError(
                f"Cannot tell which {self.group} {config!r} configures. Set `_name` to one of: "
                f"{', '.join(self.names())}."
            )
        return matches[0]

    def resolve(self, config: object, **overrides: Any) -> tuple[Entry[ConfigT], ConfigT]:
        """The entry, and its type-checked config with `overrides` applied. It holds no omegaconf object."""
        entry = self.entry_for(config)
        node = self._node(entry.name, entry.dataclass)
        fields = [f.name for f in dataclasses.fields(entry.dataclass) if f.name != "_name"]
        key = ""
        try:
            for key, value in {**_values(config), **overrides}.items():
                if key in fields:
                    node[key] = value
                elif key != "_name":
                    raise UnknownOptionError(describe_unknown(f"{self.group} {entry.name!r} option", key, fields))
            key = ""
            resolved = OmegaConf.to_object(node)
        except OmegaConfBaseException as error:
            cause = str(error).splitlines()[0]
            raise ConfigError(f"Bad value for {self.group}.{key or error.full_key}: {cause}") from None
        assert isinstance(resolved, entry.dataclass)
        return entry, resolved

    def _node(self, name: str, schema: type[ConfigT]) -> DictConfig:
        if not (isinstance(schema, type) and issubclass(schema, self._config_base)):
            raise ConfigError(f"The config of {self.group} {name!r} must extend {self._config_base.__name__}.")
        declares_fields = any(not hasattr(Config, key) for key in getattr(schema, "__annotations__", {}))
        if declares_fields and "__dataclass_fields__" not in vars(schema):
            raise ConfigError(f"{schema.__name__}, the config of {self.group} {name!r}, lacks @dataclass.")
        node: DictConfig = OmegaConf.structured(schema, flags={"allow_objects": True})
        node._name = name
        return node


def _is_built_in(cls: type) -> bool:
    """Whether this is one of halfstep's classes being decorated, and so not yet bound to its name in its module.

    A plugin may register one of halfstep's classes too, but only after it has been defined.
    """
    is_defined = getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
    return cls.__module__.startswith("halfstep.") and not is_defined


def _values(config: object) -> dict[str, Any]:
    if isinstance(config, DictConfig):
        config = OmegaConf.to_container(config, resolve=True)
    if isinstance(config, Mapping):
        return dict(config)
    if isinstance(config, Config):
        return {f.name: getattr(config, f.name) for f in dataclasses.fields(config)}
    return {}
