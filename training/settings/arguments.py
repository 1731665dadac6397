"""Quotes the values on a command line that Hydra's grammar would reject, or would take for something else."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from halfstep.errors import ConfigError
from halfstep.training.settings.dotted import REGISTRIES, plain_sections

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^()\[\]]*[)\]])")
_CHOICE = re.compile(r"""(?:'[^']*'|"[^"]*"|\(.*\)|\[.*\]|\{.*\}|\\.|[^,])+""")
_TEXT_TYPE = re.compile(r"(typing\.)?(Optional\[)?(<class ')?(str|(pathlib\.\S*)?Path)('>)?\]?( \| None)?")
_MOST_JOBS = 1_000_000
_HYDRAS_TEXT_KEYS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir", "hydra.job.name")


def text_keys() -> set[str]:
    """The keys that hold text or a path, in every option that has them."""
    schemas = list(plain_sections().items())
    schemas += [(registry.group, registry[name].dataclass) for registry in REGISTRIES for name in registry.names()]
    text, other = set(_HYDRAS_TEXT_KEYS), set[str]()
    for section, schema in schemas:
        for field in dataclasses.fields(schema):
            (text if _TEXT_TYPE.fullmatch(str(field.type)) else other).add(f"{section}.{field.name}")
    return text - other


def as_typed(argument: str, sweeps: bool, text_keys: Collection[str]) -> str:
    """Quotes a value that Hydra would reject, such as a path with brackets, or misread, such as the folder 1.10."""
    key, equals, value = argument.partition("=")
    if argument.startswith("-") or not equals:
        return argument
    if _parse(argument) is None:
        choices = _COMMA_OUTSIDE_BRACKETS.split(value) if sweeps else [value]
        return f"{key}={','.join(map(_quoted, choices))}"
    if key.lstrip("+") in text_keys:
        return f"{key}={_CHOICE.sub(lambda choice: _as_text(choice[0]), value)}"
    return argument


def swept_keys(arguments: list[str]) -> list[str]:
    overrides = filter(None, map(_parse, arguments))
    return [override.key_or_group for override in overrides if override.is_sweep_override()]


def check_ranges_of_sweep(arguments: list[str]) -> None:
    """Hydra's own sweeper lists all its jobs before it starts one. Other sweepers only draw from a range."""
    if any(argument.startswith("hydra/sweeper=") for argument in arguments):
        return
    for override in filter(None, map(_parse, arguments)):
        sweep: Any = override.value()
        if override.is_range_sweep() and (not sweep.step or (sweep.stop - sweep.start) / sweep.step > _MOST_JOBS):
            raise ConfigError(f"{override.input_line} has more than {_MOST_JOBS:,} values.")


def find_user_dir(arguments: list[str], sweeps: bool) -> str | None:
    """`common.user_dir` from the command line. It is needed before Hydra composes, so that plugins can register."""
    given = [argument for argument in arguments if argument.lstrip("+").startswith("common.user_dir=")]
    if not given:
        return None
    override = OverridesParser.create().parse_override(as_typed(given[-1], sweeps, ["common.user_dir"]))
    if override.is_sweep_override():
        raise ConfigError("common.user_dir cannot be swept. Give one folder that registers everything.")
    value = override.value()
    return None if value is None else str(value)


def _as_text(choice: str) -> str:
    override = _parse(f"key={choice}")
    value = None if override is None or override.is_sweep_override() else override.value()
    return _quoted(choice.strip()) if isinstance(value, (int, float)) and str(value) != choice.strip() else choice


def _quoted(text: str) -> str:
    return QuotedString(text, quote=Quote.single).with_quotes()


def _parse(argument: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(argument)
    except HydraException:
        return None
