"""The `backend` fixture runs a test on every backend. A kernel backend asks for "fused", so it cannot fall back."""

import functools
import gc
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from emulator.driver import EmulatedDriver
from emulator.guards import check_guards, forget_guards, guarded
from halfstep.ops import backends
from halfstep.ops.runtimes.cache import cache_folder
from halfstep.ops.runtimes.cuda import CudaRuntime
from halfstep.ops.tensors import memory
from marks import EMULATED, ON_GPU

os.environ.setdefault("HALFSTEP_CACHE", str(Path(cache_folder()) / "tests"))
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)

# A job that a shell runs in the background ignores Ctrl-C, which some tests press.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

KERNELS = ["cpu", EMULATED, ON_GPU]


def pytest_collection_finish():
    gc.freeze()  # or every collection of garbage would walk through all that torch has imported


@dataclass(frozen=True)
class Backend:
    name: str  # what `optimizer.backend` must say
    device: torch.device
    option: str  # what to pass as `backend=`
    emulator: EmulatedDriver | None = None

    def tensor(self, values, dtype=None):
        """A contiguous copy on the device, between guard bytes."""
        values = torch.as_tensor(values)
        return guarded(values.shape, dtype or values.dtype, self.device).copy_(values.detach())

    def param(self, values, dtype=None):
        return self.tensor(values, dtype).requires_grad_()


@functools.cache
def _emulation():
    driver = EmulatedDriver()
    return driver, CudaRuntime(driver)


def _provide(name, monkeypatch):
    cpu = torch.device("cpu")
    if name == "emulated":
        driver, runtime = _emulation()
        driver.launches.clear()
        driver.order = None
        monkeypatch.setattr(backends, "runtime_for", lambda device: runtime)
        monkeypatch.setattr(backends, "_is_capturing", lambda device: driver.is_capturing())
        monkeypatch.setattr(memory, "empty", guarded)
        yield Backend("cuda", cpu, "fused", driver)
    elif name == "cuda":
        yield Backend("cuda", torch.device("cuda", 0), "fused")
    else:
        yield Backend(name, cpu, "fused" if name == "cpu" else "portable")
    check_guards("The test")
    forget_guards()


@pytest.fixture(params=["portable", *KERNELS])
def backend(request, monkeypatch):
    yield from _provide(request.param, monkeypatch)


@pytest.fixture(params=KERNELS)
def kernels(request, monkeypatch):
    """Every backend but the portable one."""
    yield from _provide(request.param, monkeypatch)


@pytest.fixture
def emulated(monkeypatch):
    yield from _provide("emulated", monkeypatch)
