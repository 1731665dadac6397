"""Imports the downstream code that registers optimizers, scalers and tasks."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from halfstep.errors import ConfigError

_WHAT_TO_GIVE = "Give a package, a Python file or a folder of them."


def load_plugins(user_dir: str | os.PathLike[str] | None = None) -> None:
    """Imports every `halfstep.plugins` entry point, then `user_dir`. Calling it again does no harm.

    `user_dir` is a package, one Python file, or a plain folder whose Python files are all imported.
    Call this before Hydra composes a config that names a plugin.
    """
    for entry_point in importlib.metadata.entry_points(group="halfstep.plugins"):
        _load(entry_point.load, f"The plugin {entry_point.name!r} ({entry_point.value})")
    for module in list_user_modules(user_dir):
        _import_path(module)


def list_user_modules(user_dir: str | os.PathLike[str] | None) -> list[Path]:
    if user_dir is None:
        return []
    path = Path(os.path.abspath(os.path.expanduser(user_dir)))
    if not os.path.exists(path):
        raise ConfigError(f"common.user_dir {path} does not exist. {_WHAT_TO_GIVE}")
    if (path / "__init__.py").is_file() or (path.is_file() and path.suffix == ".py"):
        return [path]
    files = [file for file in sorted(path.glob("[!._]*.py")) if file.name not in ("setup.py", "conftest.py")]
    if not files:
        raise ConfigError(f"common.user_dir {path} holds no Python code. {_WHAT_TO_GIVE}")
    return files


def _import_path(path: Path) -> None:
    """Imports it under its own name, so that it can import itself and other processes can unpickle its classes."""
    name, source = (path.name, path / "__init__.py") if path.is_dir() else (path.stem, path)
    if "." in name:
        raise ConfigError(f"common.user_dir: Python cannot import {path}, whose name has a dot. Rename it.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    found = importlib.util.find_spec(name)
    origin = found.origin if found else None
    if origin is None or Path(origin).resolve() != source.resolve():
        raise ConfigError(f"common.user_dir: {path} has the name of another module, {origin or name}. Rename it.")
    _load(lambda: importlib.import_module(name), f"The plugin {path}")


def _load(load: Callable[[], object], description: str) -> None:
    try:
        load()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        places = [f" at {frame.filename}:{frame.lineno}" for frame in frames if frame.name == "<module>"]
        raise ConfigError(
            f"{description} failed to load{''.join(places[-1:])}: {type(error).__name__}: {error}"
        ) from error
