"""`halfstep-run`: runs a training program unchanged, and calls `use_halfstep` on each of its Trainers."""

from __future__ import annotations

import argparse
import functools
import importlib.abc
import importlib.util
import os
import runpy
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from typing import Any, NoReturn

import torch
import yaml

from halfstep.errors import ConfigError, describe_unknown
from halfstep.integrations.casting import parse_dtype
from halfstep.optimizers import OPTIMIZERS
from halfstep.plugins import load_plugins
from halfstep.version import __version__

_TRAINER_MODULE = "transformers.trainer"
_LONGEST_SETTING = 2000  # characters
_LONGEST_MESSAGE = 600
#: The arguments of `use_halfstep` that it does not hand to the optimizer.
OWN_KEYS = ("optimizer", "dtype", "keep_fp32", "groups", "averaged", "save_full_precision", "stream_weights")


def main(argv: Sequence[str] | None = None) -> None:
    own, program = _split(sys.argv[1:] if argv is None else list(argv))
    arguments = _parser().parse_args(own)
    try:
        load_plugins()
        _run(dict(map(_parse_setting, arguments.set)), program)
    except ConfigError as error:
        _fail(str(error))


def _run(options: dict[str, Any], program: list[str]) -> None:
    _check_early(options)
    if importlib.util.find_spec("transformers") is None:
        raise ConfigError("It needs transformers. Install that with: pip install 'halfstep[transformers]'")
    trained = threading.Event()
    _after_import(_TRAINER_MODULE, functools.partial(_switch_trainers, options, trained.set))
    try:
        _start(program)
    except SystemExit as ending:
        if ending.code:
            raise
    if not trained.is_set():
        raise ConfigError(
            "No transformers Trainer trained in this process, so halfstep was not used. "
            "If the program only launches other processes, give the script or module that those run."
        )


def _switch_trainers(options: Mapping[str, Any], on_training: Callable[[], None]) -> None:
    trainer_class = sys.modules[_TRAINER_MODULE].Trainer
    stock_train = trainer_class.train

    @functools.wraps(stock_train)
    def train(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        from halfstep.integrations.hugging_face.launching import with_halfstep

        with with_halfstep(trainer, options, on_training):
            return stock_train(trainer, *arguments, **keywords)

    trainer_class.train = train


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Our own arguments, and the program with its own, which argparse must not see."""
    count = 0
    while count < len(argv) and argv[count].startswith("-") and argv[count] != "-m":
        count += 2 if argv[count] == "--set" else 1
    return argv[:count], argv[count:]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _fail(f"{message}. Usage: {self.usage}")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="halfstep-run",
        usage="halfstep-run [--set KEY=VALUE ...] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a program that uses transformers' Trainer, and have it train with a halfstep optimizer.",
        allow_abbrev=False,
    )
    meaning = "an argument of use_halfstep, such as dtype=bf16 or moments=int8; repeat it for each"
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=meaning)
    parser.add_argument("--version", action="version", version=f"halfstep {__version__}")
    return parser


def _fail(message: str) -> NoReturn:
    line = " ".join(message.split())
    if len(line) > _LONGEST_MESSAGE:  # it quotes some absurd input
        line = f"{line[: _LONGEST_MESSAGE // 2]} ... {line[-_LONGEST_MESSAGE // 2 :]}"
    raise SystemExit(f"halfstep-run: {line}") from None


def _parse_setting(text: str) -> tuple[str, Any]:
    """The value is YAML, in which a number such as 1e-4 is left for the optimizer to read."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals and value):
        raise ConfigError(f"--set takes a key and its value, such as moments=int8, not {text!r}.")
    if len(text) > _LONGEST_SETTING:
        raise ConfigError(f"--set {key} is too long. The limit is {_LONGEST_SETTING} characters.")
    if value[0] not in "[{" and "*" in value:  # a pattern, which YAML would take for an alias
        return key, value.strip("'\"")
    try:
        if any(isinstance(token, (yaml.AliasToken, yaml.TagToken)) for token in yaml.scan(value)):
            raise yaml.YAMLError
        parsed = None if value == "None" else yaml.safe_load(value)
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ConfigError(
            f"--set {key} cannot read {value!r}. Write a word, a number, a list as ['*.router', '*norm'], "
            "or a table as {'*.bias': {lr: 1e-4}}."
        ) from None
    _check_value(key, parsed)
    return key, parsed


def _check_value(key: str, value: Any) -> None:
    if isinstance(value, int) and abs(value) >= 2**63:
        raise ConfigError(f"--set {key} has a number that is too long. The limit is 2**63.")
    if isinstance(value, dict):
        if not all(isinstance(name, str) for name in value):
            raise ConfigError(f"--set {key} has a table whose keys are not all names.")
        value = list(value.values())
    for member in value if isinstance(value, list) else ():
        _check_value(key, member)


def _check_early(options: Mapping[str, Any]) -> None:
    """Refuses a misspelt option before the program has spent minutes on loading its model."""
    if options.get("dtype") is not None:
        parse_dtype(options["dtype"])
    keywords = {key: value for key, value in options.items() if key not in OWN_KEYS}
    named = options.get("optimizer")
    if named is not None and not isinstance(named, str):
        raise ConfigError(describe_unknown("optimizer", named, OPTIMIZERS.names()))
    if named == "muon":  # some of its options name the model's parameters
        keywords = {key: value for key, value in keywords.items() if key not in ("adamw", "split")}
    errors = []
    for name in [named] if named else ["adamw", "sgd", "adafactor"]:  # the program's `optim` will choose
        cls: Any = OPTIMIZERS.entry_for(name).cls
        try:
            cls([{"params": [torch.zeros(2, 2, dtype=torch.bfloat16, requires_grad=True)]}], **keywords)
            return
        except (TypeError, ValueError) as error:
            errors.append(error)
    raise ConfigError(f"--set: {errors[0]}")


def _start(program: list[str]) -> None:
    """Runs it as `python` would."""
    if program in ([], ["-m"]):
        raise ConfigError("Give the script to run, or -m and a module, as in: halfstep-run --set dtype=bf16 train.py")
    if program[0] == "-m":
        sys.argv = program[1:]
        sys.path[0] = os.getcwd()
        _check_module(program[1])
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        _check_script(program[0])
        sys.argv = program
        sys.path[0] = str(Path(program[0]).resolve().parent)
        runpy.run_path(program[0], run_name="__main__")


def _check_module(name: str) -> None:
    try:
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
    except (ImportError, ValueError) as error:
        raise ConfigError(f"Cannot run the module {name!r}: {error}") from None
    if spec is None or isinstance(spec.loader, ExtensionFileLoader) or spec.origin == "built-in":
        raise ConfigError(f"There is no module {name!r} to run.")


def _check_script(path: str) -> None:
    if "=" in path and not os.path.exists(path):
        raise ConfigError(f"There is no script {path!r}. Each option needs its own --set.")
    if path.lower().endswith((".yaml", ".yml", ".json")):
        raise ConfigError(f"{path} is a config file. Give the script or the module that reads it first.")
    try:
        compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
    except OSError as error:
        raise ConfigError(f"Cannot read the script {path!r}: {error.strerror}.") from None
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ConfigError(f"{path} is not a Python script that can run: {str(error) or 'it is too complex'}") from None


def _after_import(name: str, action: Callable[[], None]) -> None:
    """Waits for the program to import the module, because it may first set variables such as HF_HOME."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _ImportWatch(name, action))


class _ImportWatch(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec is not None:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[Any], None], module: Any) -> None:
        execute(module)
        self._action()


if __name__ == "__main__":
    main()
