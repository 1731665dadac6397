import contextlib
import os
import sys

import pytest

from ecosystem import tiny_models

os.environ["HF_HUB_OFFLINE"] = "1"  # only test_examples.py needs a model that is not built from a config


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its settings in globals."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """The folder of a tiny language model in fp32, with tied embeddings."""
    return tiny_models.save_language_model(tmp_path_factory.mktemp("pretrained"))


@pytest.fixture
def small_disk(monkeypatch):
    """A context in which a write fails, as on a full disk, once its file has 2000 bytes."""
    resource = pytest.importorskip("resource")
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # an import in there would leave a truncated cache behind

    @contextlib.contextmanager
    def limited():
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited
