"""The kernel cache, and life without a compiler."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import halfstep
from halfstep.ops import backends, errors
from halfstep.ops.runtimes.cache import cached
from reference import Reference, assert_matches, noise, take_steps

STEP = """
import torch, halfstep
param = torch.ones(5)
param.grad = torch.ones(5)
halfstep.AdamW([param], lr=0.5, weight_decay=0, backend="fused").step()
print(round(param[0].item(), 3))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A cold cache, in a process that has tried no kernel yet."""
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "my $caché"))
    monkeypatch.setattr(errors, "_warned", set())
    monkeypatch.setattr(backends, "_failures", {})
    runtime = backends.CpuRuntime(backends.chosen_path())
    monkeypatch.setattr(backends, "runtime_for", lambda device: runtime)
    return tmp_path / "my $caché"


def fetch(builds, inputs="source"):
    return cached("kernel", inputs, ".so", lambda scratch: builds.append(scratch) or b"machine code")


def test_a_kernel_is_built_once_for_each_input(folder):
    builds = []
    with ThreadPoolExecutor(8) as pool:
        paths = set(pool.map(lambda _: fetch(builds), range(8)))
    assert len(builds) == len(paths) == 1 and fetch(builds, "other source") not in paths
    assert paths.pop().parent == folder and not builds[0].exists()


@pytest.mark.parametrize("damage", [b"", b"machine", b"machine cods"])
def test_a_damaged_kernel_is_built_again(damage, folder):
    builds = []
    fetch(builds).write_bytes(damage)
    assert fetch(builds).read_bytes() == b"machine code" and len(builds) == 2


def test_what_a_killed_build_left_is_removed(folder):
    builds = []
    fetch(builds).unlink()
    builds[0].mkdir()
    fetch(builds)
    assert not builds[0].exists()


@pytest.mark.parametrize("opened", ["folder", "parent", "owner"])
def test_nothing_is_loaded_from_where_another_user_can_write(opened, folder):
    builds = []
    fetch(builds)
    if opened == "owner" and os.geteuid() != 0:
        pytest.skip("only root can give a folder away")
    if opened == "owner":
        os.chown(folder, 12345, 12345)
    else:
        (folder if opened == "folder" else folder.parent).chmod(0o1777 if opened == "folder" else 0o777)
    with pytest.warns(RuntimeWarning, match="another user can write"):
        assert folder not in fetch(builds, opened).parents and folder not in fetch(builds).parents


def test_an_unwritable_cache_still_runs_the_kernels(folder):
    folder.write_text("a file is in the way")
    optimizer = halfstep.AdamW([torch.zeros(3, requires_grad=True)], backend="fused")
    with pytest.warns(RuntimeWarning, match="cannot use its kernel cache"):
        assert optimizer.prepare() == "cpu"


@pytest.mark.parametrize(("compiler", "cause"), [("", "apt install g++"), ("false", "could not compile")])
def test_without_a_compiler_auto_warns_once_and_fused_raises(compiler, cause, folder, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    if not compiler:
        monkeypatch.setenv("PATH", str(folder))
    params = [noise(9, 0), noise(9, 1, torch.bfloat16)]
    optimizer, reference = halfstep.AdamW(params), Reference("AdamW", params)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        take_steps(optimizer, (1, 2), reference)
        assert optimizer.backend == "portable"
    assert len(caught) == 1 and cause in str(caught[0].message)
    assert_matches(optimizer, reference)
    with pytest.raises(halfstep.KernelError, match="g\\+\\+"):
        halfstep.AdamW(params, backend="fused").step()


@pytest.mark.integration
def test_eight_processes_share_a_cold_cache(folder):
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", STEP]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(8)]
    assert [process.communicate(timeout=240)[0] for process in processes] == ["0.5\n"] * 8
    assert len(list(folder.glob("*.so"))) == 2
