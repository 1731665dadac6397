"""The AVX-512, AVX2 and plain paths, and the threads."""

import platform

import pytest
import torch

import halfstep
from halfstep.check import sample_programs
from halfstep.ops import backends
from halfstep.ops.runtimes import cpu
from reference import noise, snapshot, take_steps


@pytest.mark.parametrize("path", cpu.PATHS)
def test_each_path_keeps_the_contract(path, monkeypatch):
    if path not in cpu.supported_paths():
        pytest.skip(f"this processor cannot run {path}")
    monkeypatch.setenv("HALFSTEP_CPU_PATH", path)
    assert backends.runtime_for(torch.device("cpu")).kind == path
    halfstep.check_optimizer(halfstep.LAMB, backend="fused")


@pytest.mark.skipif(platform.machine() != "x86_64" or "avx512" in cpu.supported_paths(), reason="not needed here")
def test_the_avx512_path_compiles_where_it_cannot_run():
    for _, program in list(sample_programs())[:6]:
        assert cpu.compile_program(program, "avx512").stat().st_size > 0


def test_an_unknown_path_is_refused(monkeypatch):
    monkeypatch.setenv("HALFSTEP_CPU_PATH", "sse9")
    with pytest.raises(halfstep.ConfigError, match=r"HALFSTEP_CPU_PATH.*plain"):
        halfstep.AdamW([torch.zeros(1, requires_grad=True)]).prepare()


def test_results_do_not_depend_on_the_threads(monkeypatch):
    results, usual = [], torch.get_num_threads()
    for threads, pool in (1, True), (2, True), (5, True), (3, False):
        if not pool:
            monkeypatch.setattr(cpu, "_torch_openmp", lambda: None)
        params = [noise(shape, 0, torch.bfloat16) for shape in ((700, 1000), (77,), (300_001,))]
        optimizer = halfstep.LAMB(params, moments="int8", weights="split8", backend="fused")
        torch.set_num_threads(threads)
        try:
            take_steps(optimizer, (1, 2))
        finally:
            torch.set_num_threads(usual)
        results.append((snapshot(optimizer), optimizer.last_step.factor.item()))
    assert all(result == results[0] for result in results)
