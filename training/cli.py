"""`halfstep-train`: loads plugins, starts Hydra, and turns Hydra's errors into short messages."""

from __future__ import annotations

import logging
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from halfstep.errors import ConfigError, describe_unknown
from halfstep.plugins import list_user_modules, load_plugins
from halfstep.training import ranks
from halfstep.training.config import describe_omegaconf_error
from halfstep.training.devices import start_xla
from halfstep.training.job import SWEPT_KEYS, run_job

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^()\[\]]*[)\]])")
_XLA_AFTER_ANOTHER_DEVICE = re.compile(r"common\.(tpu|device)=.*,\s*(true|xla)", re.IGNORECASE)


def main() -> None:
    wants_traceback = os.environ.get("HYDRA_FULL_ERROR") == "1"
    sweeps = "-m" in sys.argv or "--multirun" in sys.argv
    sys.argv[1:] = [_quote_if_needed(argument, sweeps) for argument in sys.argv[1:]]
    try:
        user_dir = _find_user_dir(sys.argv[1:])
        load_plugins(user_dir)
        # A launcher's worker must import the user's classes to unpickle its job, before any of our code runs.
        import_path = [os.environ.get("PYTHONPATH"), *(str(path.parent) for path in list_user_modules(user_dir)[:1])]
        pythonpath = {"PYTHONPATH": os.pathsep.join(filter(None, import_path))} if user_dir else {}
        if sweeps and any(map(_XLA_AFTER_ANOTHER_DEVICE.match, sys.argv)):
            with suppress(ConfigError):  # the job that asks for XLA is refused
                start_xla()
        with ranks.process_group():
            if ranks.rank() > 0:
                logging.disable(logging.INFO)
            start_time = ranks.gather(datetime.now().strftime("%Y-%m-%d/%H-%M-%S-%f"))[0]
            swept = {SWEPT_KEYS: " ".join(_swept_keys(sys.argv[1:]))}
            with _environment(HYDRA_FULL_ERROR="1", HALFSTEP_START_TIME=start_time, **swept, **pythonpath):
                hydra.main(config_path="pkg://halfstep.conf", config_name="config", version_base="1.3")(run_job)()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except Exception as error:
        message = _explain(error)
        if message is None or wants_traceback:
            raise
        ranks.say(f"Refused: {message}")
        raise SystemExit(1) from None


def _quote_if_needed(argument: str, sweeps: bool) -> str:
    """Hydra's grammar rejects accents, brackets and more in a bare value, all of which are common in paths."""
    key, equals, value = argument.partition("=")
    if argument.startswith("-") or not equals or _parse(argument) is not None:
        return argument
    choices = _COMMA_OUTSIDE_BRACKETS.split(value) if sweeps else [value]
    quoted = ",".join(QuotedString(choice, quote=Quote.single).with_quotes() for choice in choices)
    return f"{key}={quoted}"


def _parse(argument: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(argument)
    except HydraException:
        return None


def _swept_keys(arguments: list[str]) -> list[str]:
    overrides = filter(None, map(_parse, arguments))
    return [override.key_or_group for override in overrides if override.is_sweep_override()]


def _find_user_dir(arguments: list[str]) -> str | None:
    """Read from the command line, because plugins must register before Hydra composes."""
    given = [argument for argument in arguments if argument.lstrip("+").startswith("common.user_dir=")]
    if not given:
        return None
    override = OverridesParser.create().parse_override(given[-1])
    if override.is_sweep_override():
        raise ConfigError("common.user_dir cannot be swept. Give one folder that registers everything.")
    value = override.value()
    return None if value is None else str(value)


def _explain(error: BaseException) -> str | None:
    """A short message for a mistake in the settings. None for anything else, which deserves its traceback."""
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return describe_unknown(group, name, error.options)
    if isinstance(error, HydraException):
        cause = error.__cause__ or error.__context__
        if isinstance(cause, OmegaConfBaseException):
            return describe_omegaconf_error(cause)
        return str(error).split("\nConfig search path:")[0].strip()
    if isinstance(error, ConfigError):
        return str(error)
    if isinstance(error, OmegaConfBaseException):
        return describe_omegaconf_error(error)
    if isinstance(error, OSError) and error.errno is not None:
        return f"{error}. hydra.run.dir and hydra.sweep.dir say where a run writes."
    if isinstance(error, UnicodeDecodeError) and (path := _config_being_read(error)):
        return f"The config file {path} is not UTF-8 ({error}). Save it as UTF-8."
    if isinstance(error, yaml.YAMLError):
        return f"A config file is not valid YAML: {error}"
    return None


def _config_being_read(error: BaseException) -> str | None:
    """Hydra does not say which file it could not decode."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "load_config" and "config_path" in frame.f_locals:
            return str(frame.f_locals["config_path"])
    return None


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    previous = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
