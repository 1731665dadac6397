"""Refuses the YAML files of a user that Hydra would ignore, misread, or reject with a cryptic error."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

import halfstep.conf
from halfstep.errors import ConfigError
from halfstep.integrations.saving.reading import describe_failure
from halfstep.training.settings.config import NAME_KEYS, RunConfig
from halfstep.training.settings.limits import check_yaml

_OURS = Path(halfstep.conf.__file__).parent
_SECTIONS = {*RunConfig.__dataclass_fields__, "hydra", "hydra.run", "hydra.sweep", "optimization.groups"}


def check_own_configs(arguments: list[str], text_keys: Collection[str]) -> dict[str, str]:
    """Returns the options that the primary file chooses by `_name`, by group, unless another file disagrees."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in "dir", "path", "name":
        parser.add_argument(f"--config-{flag}", f"-c{flag[0]}", dest=flag)
    parser.add_argument("-c", "--cfg", nargs="?")  # or argparse would take it for the start of the others
    flags, overrides = parser.parse_known_args(arguments)
    folders = [Path(folder) for folder in (flags.path, flags.dir) if folder]
    if not folders:
        return {}
    # With --config-path, the user's folder comes first in the search. With --config-dir, ours does.
    ours_first = not flags.path
    names, seen = [flags.name or "config"], set()
    for group, _, options in (each.lstrip("+").partition("=") for each in overrides):
        names += [f"{group}/{option.strip()}" for option in options.strip("[]").split(",")]
    primary = _file_name(names[0])
    named: dict[str, dict[str, str]] = {}
    while names:
        name = _file_name(names.pop(0))
        path = next((folder / name for folder in folders if _is_file(folder / name)), None)
        if path is None or path in seen or path.resolve() == (_OURS / name).resolve():
            continue
        seen.add(path)
        if ours_first and (_OURS / name).is_file():
            if name == primary or "/" in name:  # in a defaults list, `config` is meant to be ours
                raise ConfigError(
                    f"{path} would be ignored, because halfstep has a {name} of its own, which Hydra finds first. "
                    f"Rename it, such as to mine.yaml, and choose it by that name"
                    f"{': --config-name mine' if name == primary else ''}."
                )
            continue
        included, named[name] = _check_file(path, name.rpartition("/")[0], text_keys)
        names += included
    return {
        group: option
        for group, option in named.get(primary, {}).items()
        if all(others.get(group, option) == option for others in named.values())
    }


def _file_name(name: str) -> str:
    return name if name.endswith((".yaml", ".yml")) else f"{name}.yaml"


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # an override's value may be too long for a file's name
        return False


def _check_file(path: Path, group: str, text_keys: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the names of the configs that its defaults list brings in, and the `_name` that it gives each group."""
    text, root, values = _read(path)
    if not isinstance(values, dict):
        return [], {}
    is_global = not group or "@package _global_" in text
    named = {}
    for key, node in _leaves(root, "" if is_global else f"{group.replace('/', '.')}."):
        where = f"{path}, line {node.start_mark.line + 1}"
        if node.tag.endswith(":null") and (key in _SECTIONS or key == "defaults"):
            raise ConfigError(f"{where}: the section `{key}` is empty. Remove the line, or indent a key under it.")
        if key in text_keys and not node.style:
            read = OmegaConf.to_container(OmegaConf.create(f"- {node.value}"))[0]  # type: ignore[index]
            if isinstance(read, (int, float)) and str(read) != node.value:
                raise ConfigError(f"{where}: YAML reads {key}: {node.value} as {read}. Put it in quotes.")
        if key in NAME_KEYS:
            named[NAME_KEYS[key]] = node.value
    return list(_included(values.get("defaults"), group)), named


def _read(path: Path) -> tuple[str, Any, Any]:
    """The file's text, its tree of nodes, and its values."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        check_yaml(text)
        root = yaml.compose(text, yaml.SafeLoader)
        values = yaml.safe_load(text)
        if isinstance(values, dict):
            OmegaConf.create(text)  # which is stricter, as on a key that stands twice
    except UnicodeError as error:
        raise ConfigError(f"The config file {path} is not UTF-8 ({error}). Save it as UTF-8.") from None
    except Exception as error:  # YAML and OmegaConf fail in a dozen ways
        raise ConfigError(f"The config file {path} is not valid: {describe_yaml_error(error)}.") from None
    if not isinstance(values, dict | None):
        raise ConfigError(f"The config file {path} must have lines of the form `key: value`.")
    return text, root, values


def describe_yaml_error(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {' '.join(filter(None, [error.context, error.problem]))}"
    return describe_failure(error)


def _leaves(node: yaml.Node, prefix: str) -> Iterator[tuple[str, yaml.ScalarNode]]:
    for key, value in node.value:
        if isinstance(value, yaml.MappingNode):
            yield from _leaves(value, f"{prefix}{key.value}.")
        elif isinstance(value, yaml.ScalarNode):
            yield f"{prefix}{key.value}", value


def _included(defaults: Any, group: str) -> Iterator[str]:
    for entry in defaults if isinstance(defaults, list) else ():
        if isinstance(entry, dict):
            names = [f"{str(key).split()[-1]}/{option}" for key, option in entry.items()]
        else:
            names = [str(entry)]
        for name in names:
            yield name[1:] if name.startswith("/") else f"{group}/{name}".lstrip("/")
