import itertools
import sys

import pytest
from hydra.core.config_store import ConfigStore
from trainer_runs import PLUGINS, TINY, Results, arguments_for, run_main

import halfstep.conf  # noqa: F401
from halfstep.training.settings.dotted import REGISTRIES


@pytest.fixture(autouse=True)
def forget_plugins(monkeypatch, tmp_path):
    """What one test registers must not reach the next."""
    groups = ConfigStore.instance().repo
    for registry in REGISTRIES:
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))
        monkeypatch.setitem(groups, registry.group, dict(groups[registry.group]))
    monkeypatch.setattr(sys, "path", list(sys.path))
    known = set(sys.modules)
    yield
    for name in sys.modules.keys() - known:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith((str(tmp_path), str(PLUGINS))):
            del sys.modules[name]


@pytest.fixture
def train(tmp_path, capsys, monkeypatch):
    """Runs the command line on a tiny model, in a new folder unless `into` names one, and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    numbers = itertools.count()

    def run(*settings, into=None, base=TINY, code=0):
        folder = into or tmp_path / f"run{next(numbers)}"
        results = Results(folder, run_main(arguments_for(folder, *settings, base=base)), *capsys.readouterr())
        assert code is None or results.code == code, results.err
        return results

    return run
