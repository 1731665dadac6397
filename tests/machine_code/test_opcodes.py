"""The interpreter's reading of each opcode: what NVRTC assembles from PTX must do what PTX means.

On a real GPU the same tests check the meanings themselves.
"""

import functools
import random

import pytest
import torch
from ptx_meanings import ACROSS_LANES, FROM_SM_90, WITHIN_A_LANE, rounded
from small_kernels import launch

SNIPPETS = [*WITHIN_A_LANE, *ACROSS_LANES]
EDGES = [
    0,
    1,
    0x7FFFFFFF,
    0x80000000,
    0xFFFFFFFF,
    0x7F800000,
    0xFF800000,
    0x7F7FFFFF,
    0x00800000,
    0x807FFFFF,
    0x3F808000,
]
KERNEL = """
extern "C" __global__ void snippet%d(unsigned* rows) {
  unsigned* row = rows + 4 * (blockIdx.x * 32 + threadIdx.x);
  asm volatile("{ .reg .b32 r,a,b,c,x,y; .reg .b16 h,g; .reg .pred p,q; .reg .b64 o,w,v; .reg .f64 d,e;"
               "mov.b32 a,%%1; mov.b32 b,%%2; mov.b32 c,%%3; mov.b64 o,%%4; %s; mov.b32 %%0,r; }"
               : "=r"(row[3]) : "r"(row[0]), "r"(row[1]), "r"(row[2]), "l"(row) : "memory");
}"""


@functools.cache
def source_for(has_sm_90):
    usable = [(number, text) for number, text in enumerate(SNIPPETS) if has_sm_90 or text not in FROM_SM_90]
    return "".join(KERNEL % (number, text.replace("%", "%%")) for number, text in usable)


@functools.cache
def inputs():
    """Rows of a, b and c, and room for the result: any bits, small counts, ordinary floats, ties and edges."""
    chance = random.Random(0)
    kinds = [
        lambda: chance.getrandbits(32),
        lambda: chance.randrange(-10, 70) % 2**32,
        lambda: rounded(chance.gauss(0, 1) * 10 ** chance.randrange(-6, 6)),
        lambda: rounded(chance.randrange(-300, 300) + 0.5),
        lambda: chance.choice(EDGES),
    ]
    return [[*(chance.choice(kinds)() for _ in "abc"), 0] for _ in range(512)]


@pytest.mark.parametrize("number", range(len(SNIPPETS)), ids=[text.replace(" ", "_")[:60] for text in SNIPPETS])
def test_the_machine_code_does_what_its_ptx_means(number, gpu):
    snippet, capability = SNIPPETS[number], torch.cuda.get_device_capability(gpu)
    if capability < ((9, 0) if snippet in FROM_SM_90 else (8, 0)):
        pytest.skip("this architecture lacks the instruction")
    rows = torch.tensor(inputs()).to(torch.int32).to(gpu)
    launch(source_for(capability >= (9, 0)), f"snippet{number}", gpu, rows.data_ptr(), grid=len(rows) // 32)

    compared = 0
    for thread, (row, result) in enumerate(zip(inputs(), rows[:, 3].tolist(), strict=True)):
        if snippet in ACROSS_LANES:
            expected = ACROSS_LANES[snippet]([other[0] for other in inputs()[thread // 32 * 32 :][:32]], thread % 32)
        else:
            expected = WITHIN_A_LANE[snippet](*row[:3])
        if expected is not None:
            assert hex(result % 2**32) == hex(expected % 2**32), f"{snippet} of {[hex(x) for x in row[:3]]}"
            compared += 1
    assert compared >= 20
