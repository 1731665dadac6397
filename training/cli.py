"""`halfstep-train`: loads plugins, starts Hydra, and turns Hydra's errors into short messages."""

from __future__ import annotations

import logging
import os
import re
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from halfstep.errors import ConfigError, describe_unknown
from halfstep.integrations.saving.reading import describe_failure
from halfstep.plugins import list_user_modules, load_plugins
from halfstep.training import ranks
from halfstep.training.job import STATUS_FILE, SWEPT_KEYS, run_job
from halfstep.training.model.devices import start_xla
from halfstep.training.settings.arguments import as_typed, check_ranges_of_sweep, find_user_dir, swept_keys, text_keys
from halfstep.training.settings.config import describe_omegaconf_error
from halfstep.training.settings.limits import check_argument
from halfstep.training.settings.names import as_choices
from halfstep.training.settings.own_configs import check_own_configs, describe_yaml_error
from halfstep.version import __version__

_XLA_AFTER_ANOTHER_DEVICE = re.compile(r"common\.(tpu|device)=.*,\s*(true|xla)", re.IGNORECASE)


def main() -> None:
    if "--version" in sys.argv:  # Hydra would print its own
        print(f"halfstep {__version__}")
        return
    wants_traceback = os.environ.get("HYDRA_FULL_ERROR") == "1"
    sweeps = "-m" in sys.argv or "--multirun" in sys.argv
    try:
        for argument in sys.argv[1:]:
            check_argument(argument)
        user_dir = find_user_dir(sys.argv[1:], sweeps)
        load_plugins(user_dir)
        as_text = text_keys()
        sys.argv[1:] = [as_typed(argument, sweeps, as_text) for argument in sys.argv[1:]]
        check_ranges_of_sweep(sys.argv[1:])
        sys.argv[1:] = as_choices(sys.argv[1:], check_own_configs(sys.argv[1:], as_text))
        # A launcher's worker must import the user's classes to unpickle its job, before any of our code runs.
        import_path = [os.environ.get("PYTHONPATH"), *(str(path.parent) for path in list_user_modules(user_dir)[:1])]
        pythonpath = {"PYTHONPATH": os.pathsep.join(filter(None, import_path))} if user_dir else {}
        if sweeps and any(map(_XLA_AFTER_ANOTHER_DEVICE.match, sys.argv)):
            with suppress(ConfigError):  # the job that asks for XLA is refused
                start_xla()
        with ranks.process_group(), _checking_statuses():
            if ranks.rank() > 0:
                logging.disable(logging.INFO)
            start_time = ranks.gather(datetime.now().strftime("%Y-%m-%d/%H-%M-%S-%f"))[0]
            swept = {SWEPT_KEYS: " ".join(swept_keys(sys.argv[1:]))}
            with _environment(HYDRA_FULL_ERROR="1", HALFSTEP_START_TIME=start_time, **swept, **pythonpath):
                hydra.main(config_path="pkg://halfstep.conf", config_name="config", version_base="1.3")(run_job)()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except Exception as error:
        message = _explain(error)
        if message is None or wants_traceback:
            raise
        ranks.say(f"Refused: {' '.join(message.split())}")
        raise SystemExit(1) from None


@contextmanager
def _checking_statuses() -> Iterator[None]:
    """Fails a sweep in which a job was refused, or none finished. That some jobs diverge is one of its results."""
    with tempfile.TemporaryDirectory(prefix="halfstep-") as folder:
        file = Path(folder, "statuses")
        file.touch()
        with _environment(**{STATUS_FILE: str(file)}):
            yield
        counts = Counter(file.read_text(encoding="utf-8").split())
    if counts["refused"] or (counts.total() and not counts["finished"]):
        if ranks.rank() == 0:
            ranks.say(f"The sweep failed. Its jobs: {', '.join(f'{n} {status}' for status, n in counts.items())}.")
        ranks.gather(None)  # torchrun kills rank 0 as soon as another one fails
        raise SystemExit(1)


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
    if isinstance(error, yaml.YAMLError):
        return f"A config file is not valid YAML: {describe_yaml_error(error)}."
    # Hydra and OmegaConf meet a wrongly shaped config with whatever error comes first.
    if any(frame.f_code.co_name == "load_configuration" for frame, _ in traceback.walk_tb(error.__traceback__)):
        return f"Hydra cannot use these settings: {type(error).__name__}: {describe_failure(error)}"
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
