"""The AVX-512, AVX2 and plain paths, and the threads."""

import platform

import pytest
import torch

import halfstep
from halfstep.check import sample_programs
from halfstep.ops import backends
from halfstep.ops.runtimes import cpu
from reference import Reference, noise, snapshot, take_steps


@pytest.fixture(params=cpu.PATHS)
def path(request, monkeypatch):
    if request.param not in cpu.supported_paths():
        pytest.skip(f"this processor cannot run {request.param}")
    monkeypatch.setenv("HALFSTEP_CPU_PATH", request.param)
    assert backends.runtime_for(torch.device("cpu")).kind == request.param


def test_each_path_keeps_the_contract(path):
    halfstep.check_optimizer(halfstep.LAMB, backend="fused")


@pytest.mark.parametrize(
    ("dtype", "formats", "tolerance"),
    [
        (torch.float32, {}, 1e-5),
        (torch.bfloat16, {"moments": "fp16", "weights": "split16"}, 1e-3),
        (torch.bfloat16, {"moments": "int8", "weights": "split8"}, 2e-2),
    ],
    ids=["fp32", "fp16", "int8"],
)
def test_each_paths_adamw_matches_the_independent_reference(path, dtype, formats, tolerance):
    # Rows that end in a short block, and sizes that end in a part of a vector.
    params = [noise(shape, 0, dtype).requires_grad_() for shape in ((24, 203), (37,), ())]
    options = {"lr": 0.05, "eps": 0.01, "weight_decay": 0.1, "max_grad_norm": 20.0}
    optimizer = halfstep.AdamW(params, backend="fused", **options, **formats)
    reference = Reference("AdamW", params, **options)
    starts = [weight.clone() for weight in reference.weights]
    take_steps(optimizer, range(1, 6), reference, scale=2.0)
    for param, start, expected in zip(params, starts, reference.weights, strict=True):
        error, moved = (optimizer.full_precision(param) - expected).abs(), (expected - start).abs().mean()
        assert error.mean() < tolerance * moved and error.max() < 50 * tolerance * moved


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
