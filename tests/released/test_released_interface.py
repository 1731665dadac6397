"""A program written against a released version finds every module, argument, config key and flag that it used."""

import importlib
import importlib.util
import json

import pytest
import released_interface as interface
from archives import DATA

from halfstep import moved

RELEASES = {
    name: json.loads((DATA / name / "interface.json").read_text()) for name in ("released_0.1", "second_release")
}
MODULES = {name for release in RELEASES.values() for name in release["modules"]}
NEED_OTHER_LIBRARIES = ("axolotl", "hugging_face", "lightning", "timm")
# No program or pickle had a use for it.
REMOVED = {"halfstep.ops.tensors.digest"}

each_release = pytest.mark.parametrize("released", RELEASES.values(), ids=RELEASES)


def test_every_released_module_still_imports():
    for name in sorted(MODULES - REMOVED):
        if name.rpartition(".")[2].startswith(NEED_OTHER_LIBRARIES):
            assert importlib.util.find_spec(name)
        else:
            assert importlib.import_module(name).__name__ == name


@pytest.mark.parametrize(("old_name", "new_name"), moved.MOVED.items())
def test_a_moved_module_shows_its_successors_own_objects(old_name, new_name):
    if "hugging_face" in new_name:
        pytest.importorskip("transformers")
    old, new = (importlib.import_module(f"halfstep.{name}") for name in (old_name, new_name))
    assert f"halfstep.{old_name}" in MODULES, "only a released module needs its old path"
    names = [name for name in vars(new) if not name.startswith("_")]
    assert names and all(getattr(old, name) is getattr(new, name) for name in names)


def test_what_never_existed_is_still_an_import_error():
    with pytest.raises(ImportError, match="no_such_name"):
        from halfstep.ops.verdict import no_such_name  # noqa: F401
    for name in "halfstep.ops.no_such_module", "json.ops.verdict":
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)


@each_release
def test_every_released_call_still_means_the_same(released):
    current = interface.signatures()
    assert released["signatures"].keys() <= current.keys()
    for name, old in released["signatures"].items():
        if not old:
            continue
        new, positional = current[name], old[: old.index("*")]
        if name.endswith("Config"):  # "not set" now has a default of its own, which still means "native"
            old = [text for text in old if text != "gradients='native'"]
        assert new[: len(positional)] == positional, name
        assert {text for text in old if not text.startswith("*")} <= set(new), name
        assert all("=" in text or text.startswith("*") for text in set(new) - set(old)), name
        assert new[-1].startswith("**") or not old[-1].startswith("**"), name


@each_release
def test_every_config_key_keeps_its_default(released):
    current = interface.config_keys()
    for choice, keys in released["config_keys"].items():
        assert keys.keys() <= current[choice].keys(), choice
        kept = {key: default for key, default in keys.items() if key != "optimizer.gradients"}  # as above
        assert {key: current[choice][key] for key in kept} == kept, choice


@each_release
def test_every_flag_remains(released):
    current = interface.flags()
    for command, flags in released["flags"].items():
        assert set(flags) <= set(current[command])
