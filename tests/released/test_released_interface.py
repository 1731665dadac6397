"""A program written against halfstep 0.1 finds every module, argument, config key and flag that it used."""

import importlib
import json
from pathlib import Path

import pytest
import released_interface as interface

from halfstep import moved

RELEASED = json.loads((Path(__file__).parents[1] / "data" / "released_0.1" / "interface.json").read_text())


def test_every_released_module_still_imports():
    for name in RELEASED["modules"]:
        assert importlib.import_module(name).__name__ == name


def test_a_moved_module_shows_its_successors_own_objects():
    for old_name, new_name in moved.MOVED.items():
        old, new = (importlib.import_module(f"halfstep.{name}") for name in (old_name, new_name))
        assert f"halfstep.{old_name}" in RELEASED["modules"], "only a released module needs its old path"
        names = [name for name in vars(new) if not name.startswith("_")]
        assert names and all(getattr(old, name) is getattr(new, name) for name in names)


def test_what_never_existed_is_still_an_import_error():
    with pytest.raises(ImportError, match="no_such_name"):
        from halfstep.ops.verdict import no_such_name  # noqa: F401
    for name in "halfstep.ops.no_such_module", "json.ops.verdict":
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)


def test_every_released_call_still_means_the_same():
    current = interface.signatures()
    assert RELEASED["signatures"].keys() <= current.keys()
    for name, old in RELEASED["signatures"].items():
        if not old:
            continue
        new, positional = current[name], old[: old.index("*")]
        assert new[: len(positional)] == positional, name
        assert {text for text in old if not text.startswith("*")} <= set(new), name
        assert all("=" in text or text.startswith("*") for text in set(new) - set(old)), name
        assert new[-1].startswith("**") or not old[-1].startswith("**"), name


def test_every_config_key_keeps_its_default():
    current = interface.config_keys()
    for choice, keys in RELEASED["config_keys"].items():
        assert {key: current[choice].get(key) for key in keys} == keys, choice


def test_every_flag_remains():
    current = interface.flags()
    for command, flags in RELEASED["flags"].items():
        assert set(flags) <= set(current[command])
