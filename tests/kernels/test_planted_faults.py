"""The emulator and the self-check must catch a broken kernel. Each test breaks one."""

import pytest
import torch

import halfstep
from emulator.driver import EmulatedDriver
from halfstep.ops import backends, errors
from halfstep.ops.runtimes.cuda import CudaRuntime
from reference import Reference, assert_matches, noise, take_steps

pytestmark = pytest.mark.cuda_emulated

MISSING_BARRIER = ("cuda/reduce.cuh", "= value;\n  __syncthreads();", "= value;")
MISSING_SECOND_BARRIER = ("cuda/reduce.cuh", "__syncthreads();  // the next", "// the next")
TAIL_TOO_LONG = (
    "cuda/packs.cuh",
    "(count, [&](int i) { items(data)[first",
    "(count + !!count, [&](int i) { items(data)[first",
)
TAIL_TOO_SHORT = ("cuda/packs.cuh", "int(lesser(remaining, Length))", "int(lesser(remaining - 1, Length))")
MISALIGNED_LOAD = ("cuda/packs.cuh", "% sizeof(Word) == 0", "% sizeof(T) == 0")
FIELD_OUT_OF_PLACE = ("tables.h", "i64 first_group;\n  i64 group_count;", "i64 group_count;\n  i64 first_group;")
EXTRA_FIELD = ("tables.h", "i64 chunk_blocks;", "i64 chunk_blocks, spare;")
WRONG_RULE = ("rules/math.h", "using halfstep::sqrt;", "template <class T> T sqrt(T x) { return x; }")


@pytest.fixture
def plant(emulated, monkeypatch):
    def plant(fault):
        path, right, wrong = fault

        def edit(files):
            if files[path].count(right) != 1:
                pytest.fail(f"{path} no longer has exactly one {right!r}")
            files[path] = files[path].replace(right, wrong)

        runtime = CudaRuntime(EmulatedDriver("faulty emulator", edit))
        monkeypatch.setattr(backends, "runtime_for", lambda device: runtime)
        monkeypatch.setattr(backends, "_failures", {})
        monkeypatch.setattr(errors, "_warned", set())

    return plant


def train(emulated, backend="fused"):
    params = [emulated.param(noise(5001, 0)), emulated.tensor(noise(1025, 1))[1:]]
    optimizer, reference = halfstep.LAMB(params, backend=backend), Reference("LAMB", params)
    take_steps(optimizer, (1, 2, 3), reference)
    assert_matches(optimizer, reference)
    return optimizer


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (MISSING_BARRIER, "not close"),
        (MISSING_SECOND_BARRIER, "not close"),
        (TAIL_TOO_LONG, "wrote outside a buffer"),
        (TAIL_TOO_SHORT, "not close"),
        (MISALIGNED_LOAD, "a misaligned access"),
        (FIELD_OUT_OF_PLACE, "not close"),
        (EXTRA_FIELD, "takes 112 bytes, and got 104"),
    ],
    ids=["barrier", "second barrier", "long tail", "short tail", "misaligned", "swapped fields", "extra field"],
)
def test_the_emulator_catches_it_without_the_self_check(fault, symptom, plant, emulated, monkeypatch):
    assert train(emulated).backend == "cuda"
    plant(fault)
    monkeypatch.setattr(backends, "_check_once", lambda *_: None)
    with pytest.raises(AssertionError, match=symptom):
        train(emulated)


@pytest.mark.parametrize("fault", [WRONG_RULE, TAIL_TOO_SHORT, MISSING_BARRIER], ids=["rule", "tail", "barrier"])
def test_the_self_check_keeps_it_from_the_weights(fault, plant, emulated):
    plant(fault)
    param = emulated.param([1.0])
    param.grad = emulated.tensor([1.0])
    with pytest.raises(halfstep.KernelError, match="failed its self-check"):
        halfstep.LAMB([param], backend="fused").step()
    assert torch.equal(param, torch.ones(1))
    with pytest.warns(RuntimeWarning, match="portable backend.*failed its self-check"):
        assert train(emulated, "auto").backend == "portable"
