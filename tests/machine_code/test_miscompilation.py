"""A loop that NVRTC assembles wrongly: both the tests and a user's self-check must catch it.

The loop shifts a strided pack of 16-bit values through its registers, and the machine code drops one element in eight.
In release 0.1 that spoilt the norm. Put back into today's kernels, it spoils the copy.
"""

import functools

import pytest
import torch
from layouts import BF16, FP32, assert_copies_are_exact

import halfstep
from halfstep.ops import backends, errors
from halfstep.ops.kernels import self_check
from halfstep.ops.runtimes import nvrtc, sources
from reference import Reference, assert_matches, noise, take_steps

STAGED_LOAD = "*this = {};"
# The shift is the PTX that the loop compiled to in release 0.1. Whether C++ gives that PTX depends on the code around
# the loop. The fault also needs `words` to start undefined, though none of its first bits reaches the result.
SHIFTING_LOAD = """
if constexpr (sizeof(T) == 2 && Length == 8) if (layout) {
  u32 words[4];
  u16 halves[8];
  HS_ROLLED
  for (int i = 0; i < Length; ++i) {
    halves[7] = 0;
    if (i < count) for_each_offset(layout, first + i, 1, [&](int, i64 at) { halves[7] = read<u16>(items(data) + at); });
    asm("{ .reg .b16 dropped; mov.b32 {dropped,%4},%0; mov.b32 {%5,%6},%1; mov.b32 %0,{%4,%5}; mov.b32 {%7,%8},%2;"
        "mov.b32 %1,{%6,%7}; mov.b32 {%9,%10},%3; mov.b32 %2,{%8,%9}; mov.b32 %3,{%10,%11}; }"
        : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]), "=h"(halves[0]), "=h"(halves[1]),
          "=h"(halves[2]), "=h"(halves[3]), "=h"(halves[4]), "=h"(halves[5]), "=h"(halves[6])
        : "h"(halves[7]));
  }
  HS_UNROLL
  for (int i = 0; i < Length; ++i) write(values + i, halves[i]);
  return;
}
"""


@pytest.fixture
def miscompiled(virtual, monkeypatch):
    if nvrtc.version() > (13, 5):
        pytest.skip("only NVRTC 12.8 to 13.5 are known to have the fault")
    packs = sources.source_files()["cuda/packs.cuh"]
    assert packs.count(STAGED_LOAD) == 1, "cuda/packs.cuh no longer has the strided load that this replaces"
    monkeypatch.setitem(
        sources.source_files(), "cuda/packs.cuh", packs.replace(STAGED_LOAD, STAGED_LOAD + SHIFTING_LOAD)
    )
    monkeypatch.setattr(backends, "_cuda_runtime", functools.cache(backends._cuda_runtime.__wrapped__))
    monkeypatch.setattr(backends, "_failures", {})
    monkeypatch.setattr(errors, "_warned", set())
    return virtual


def test_the_test_of_every_layout_fails(miscompiled, monkeypatch):
    for check in "check_lists", "check_update":
        monkeypatch.setattr(self_check, check, lambda *_: None)
    with pytest.raises(AssertionError, match="channels_last gradient: the copy is wrong"):
        assert_copies_are_exact(miscompiled, BF16, FP32)


def test_the_self_check_refuses_the_kernels_and_training_goes_on_without_them(miscompiled):
    param = noise(300, 0, torch.bfloat16).to(miscompiled)
    with pytest.raises(halfstep.KernelError, match="failed its self-check"):
        take_steps(halfstep.AdamW([param], backend="fused"), (1,))
    optimizer, reference = halfstep.AdamW([param], max_grad_norm=1.0), Reference("AdamW", [param], max_grad_norm=1.0)
    with pytest.warns(RuntimeWarning, match="failed its self-check"):
        take_steps(optimizer, (1, 2), reference)
    assert_matches(optimizer, reference)
    assert optimizer.backend == "portable"
