"""The machine code of factored moments, four low bits and Adafactor, on each of its paths."""

import math

import pytest
import torch
from layouts import BF16, FP32, assert_steps_match_float64

import halfstep
from reference import noise

# Two bands and two strips of tiles; odd rows; experts whose rows of codes start inside a block; tiny matrices,
# of several work items; matrices of one element; narrow ones.
SHAPES = [(258, 264), (33, 131), (2, 40, 72), (60, 24, 3, 3), (40, 64, 1, 1), (300, 16), (3, 260, 3), (131,)]


@pytest.mark.parametrize(("dtype", "moments", "weights"), [(FP32, "fp32", "native"), (BF16, "int4", "split4")], ids=str)
def test_factored_adamw_matches_float64_in_every_layout(dtype, moments, weights, gpu):
    assert_steps_match_float64(gpu, "AdamW", dtype, moments, weights, second_moment="factored")


@pytest.mark.parametrize(("mode", "size", "allowed"), [("native", 1e25, 1e-4), ("int8", 1.0, 2e-2)])
def test_adafactor_matches_float64_and_skips_an_overflow(mode, size, allowed, gpu):
    options = {"beta1": 0.5, "weight_decay": 0.1, "max_grad_norm": 1.0}
    starts = [noise(shape, seed) for seed, shape in enumerate(SHAPES)]
    params, references = [start.to(gpu).requires_grad_() for start in starts], [start.double() for start in starts]
    ours = halfstep.Adafactor(params, gradients=mode, backend="fused", **options)
    exact = halfstep.Adafactor(references, backend="portable", **options)
    for step, factor in enumerate([1.0, math.inf, size]):
        grads = [factor * noise(shape, 10 + step) for shape in SHAPES]
        torch.autograd.backward(params, [grad.to(gpu) for grad in grads])
        for reference, grad in zip(references, grads, strict=True):
            reference.grad = grad.double()
        ours.step(), exact.step(), ours.zero_grad()
    assert ours.backend == "cuda"
    for param, reference, start in zip(params, references, starts, strict=True):
        assert (param.detach().cpu() - reference).norm() < allowed * (reference - start).norm(), param.shape
