"""The kernel cache, and life without a compiler."""

import os
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import halfstep
from halfstep.ops import backends, errors
from halfstep.ops.runtimes import compiler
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


@pytest.mark.parametrize(("named", "cause"), [("", "apt install g++"), ("false", "could not compile")])
def test_without_a_compiler_auto_warns_once_and_fused_raises(named, cause, folder, monkeypatch):
    monkeypatch.setenv("CXX", named)
    if not named:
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


def build(source="int answer = 42;", flags=()):
    return compiler.build_library("tiny", {"tiny.cpp": source}, ["tiny.cpp"], flags)


def test_without_a_compiler_only_an_intact_build_of_the_same_inputs_is_used(folder, monkeypatch):
    built = build()
    monkeypatch.setenv("PATH", str(folder))
    assert build() == built
    for other in {"source": "int answer = 43;"}, {"flags": ["-O2"]}:
        with pytest.raises(halfstep.KernelError, match=r"No C\+\+ compiler"):
            build(**other)
    folder.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="another user can write"), pytest.raises(halfstep.KernelError):
        build()
    folder.chmod(0o700)
    built.write_bytes(built.read_bytes()[:-1])
    with pytest.raises(halfstep.KernelError):
        build()


@pytest.mark.parametrize("spelling", ["{}", '"{}" -O1'])
def test_another_compiler_builds_again_whatever_its_path_holds(spelling, folder, tmp_path, monkeypatch):
    first, other = build(), tmp_path / "Program Files (x86)" / "it's $my #1" / "g++"
    other.parent.mkdir(parents=True)
    other.write_text(f'#!/bin/sh\nexec {compiler.find_compiler()[0]} "$@"')
    other.chmod(0o755)
    monkeypatch.setenv("CXX", spelling.format(other))
    assert compiler.find_compiler()[0] == str(other) and build() != first


def test_an_open_quote_is_named(monkeypatch):
    monkeypatch.setenv("CXX", '"g++')
    with pytest.raises(halfstep.KernelError, match=r"CXX=.* cannot be read"):
        compiler.find_compiler()


def test_windows_paths_keep_their_backslashes(monkeypatch):
    monkeypatch.setattr(compiler, "sys", SimpleNamespace(platform="win32"))
    words = compiler.split_words(r""""C:\Program Files\LLVM\clang++.exe" -I"\\nas\a b" C:\O'Neil\$x""")
    assert words == [r"C:\Program Files\LLVM\clang++.exe", r"-I\\nas\a b", r"C:\O'Neil\$x"]
    assert compiler.join_words(words) == r""""C:\Program Files\LLVM\clang++.exe" "-I\\nas\a b" C:\O'Neil\$$x"""


@pytest.mark.integration
def test_a_copied_cache_runs_the_kernels_where_no_compiler_is_installed(folder, tmp_path):
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", STEP]
    assert subprocess.check_output(command, text=True) == "0.5\n"
    final = shutil.copytree(folder, tmp_path / "final stage")
    environment = {**os.environ, "HALFSTEP_CACHE": str(final), "PATH": str(final), "CXX": ""}
    assert subprocess.check_output(command, text=True, env=environment) == "0.5\n"


@pytest.mark.parametrize("gradients", ["int8", "release"])
def test_prepare_compiles_all_that_backward_and_step_need(gradients, folder):
    param = noise((64, 128), 0, torch.bfloat16).requires_grad_()
    optimizer = halfstep.AdamW([param], gradients=gradients, max_grad_norm=1.0, backend="fused")
    assert optimizer.prepare() == "cpu"
    compiled = set(folder.glob("*.so"))
    param.sum().backward()
    optimizer.step()
    assert optimizer.state[param]["step"] == 1 and set(folder.glob("*.so")) == compiled


@pytest.mark.integration
def test_eight_processes_share_a_cold_cache(folder):
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", STEP]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(8)]
    assert [process.communicate(timeout=240)[0] for process in processes] == ["0.5\n"] * 8
    assert len(list(folder.glob("*.so"))) == 2
