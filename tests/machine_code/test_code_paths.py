"""Every kernel's machine code against float64, for each dtype and format, on each of its paths through memory."""

import itertools
import math

import pytest
import torch
from layouts import (
    BF16,
    DTYPES,
    FP16,
    FP32,
    GRADIENT,
    LAYOUTS,
    WEIGHT,
    assert_copies_are_exact,
    assert_steps_match_float64,
    placed,
    views,
)

import halfstep
from reference import Reference, snapshot

WEIGHT_FORMATS = [
    (FP32, "native"),
    *((BF16, name) for name in ("native", "split16", "split8", "kahan", "master")),
    *((FP16, name) for name in ("native", "kahan", "master")),
]
# Each format of weights, with wide moments and with narrow ones; each other format of moments, with three of them.
FORMATS = [(*weights, moments) for weights in WEIGHT_FORMATS for moments in ("fp32", "int8")]
FORMATS += [
    (*weights, moments)
    for weights in ((FP32, "native"), (BF16, "split8"), (FP16, "kahan"))
    for moments in ("fp16", "bf16", "int4")
]
RULES = [
    ("AdamW", {"amsgrad": True, "maximize": True}),
    ("AdamW", {"rounding": "nearest"}),
    ("FairseqAdam", {}),
    ("JukeboxAdam", {"eps_inside_sqrt": True}),
    ("LAMB", {}),
    ("LAMB", {"adam_w_mode": False, "bias_correction": False, "weight_decay": 0.01}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Lion", {"betas": (0.2, 0.7)}),  # so that no rounding of the moment can flip a sign
]


def short(value):
    return "+".join(value) or "plain" if isinstance(value, dict) else str(value).removeprefix("torch.")


@pytest.mark.parametrize(("dtype", "weights", "moments"), FORMATS, ids=short)
def test_each_format(dtype, weights, moments, gpu):
    assert_steps_match_float64(gpu, "AdamW", dtype, moments, weights)


@pytest.mark.parametrize("formats", [(FP32, "fp32", "native"), (BF16, "int8", "split8")], ids=["wide", "narrow"])
@pytest.mark.parametrize(("name", "options"), RULES, ids=short)
def test_each_rule(name, options, formats, gpu):
    assert_steps_match_float64(gpu, name, *formats, **options)


@pytest.mark.parametrize("name", ["SGD", "Lion"])
def test_sgd_without_momentum_and_lion_with_signs_that_flip(name, gpu):
    assert_steps_match_float64(gpu, name, BF16, "fp32", "split16")


@pytest.mark.parametrize(
    ("dtype", "formats", "bound"),
    [(FP32, {}, 1e-4), (BF16, {"moments": "int8", "weights": "split8"}, 0.05)],
    ids=["wide", "narrow"],
)
def test_muons_two_stages(dtype, formats, bound, gpu):
    """The products mix all of a matrix's elements, so the bound is a share of its largest change."""
    matrices = [index for index, view in enumerate(views(WEIGHT, 0, dtype, "cpu")) if view.dim() > 1 and view.numel()]
    params = [views(WEIGHT, 0, dtype, gpu)[index] for index in matrices]
    options = {"lr": 0.125, "momentum": 0.8, "max_grad_norm": 50.0}
    optimizer = halfstep.Muon(params, matmul_dtype="fp32", backend="fused", **options, **formats)
    reference = Reference("Muon", params, **options)
    starts = [weight.clone() for weight in reference.weights]
    for step in 1, 2:
        grads = views(GRADIENT, step, dtype, gpu)
        for param, index in zip(params, matrices, strict=True):
            param.grad = grads[index]
        reference.step([param.grad for param in params])
        optimizer.step()
    for index, param, start, expected in zip(matrices, params, starts, reference.weights, strict=True):
        error = (optimizer.full_precision(param).cpu() - expected).abs().max() / (expected - start).abs().max()
        assert error <= bound, list(LAYOUTS)[index]
    assert optimizer.backend == "cuda"


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_an_overflow_is_seen_at_every_place_of_a_pack_and_changes_nothing(dtype, gpu):
    for layout in (layout for layout in LAYOUTS if layout != "no elements"):
        param, grad = (placed(layout, side, side, dtype, gpu)[1] for side in (WEIGHT, GRADIENT))
        optimizer, param.grad = halfstep.AdamW([param], backend="fused"), grad
        optimizer.step(scale=2.0)
        before = snapshot(optimizer)
        for place in {*range(min(9, grad.numel())), grad.numel() - 1}:
            index = tuple(map(int, torch.unravel_index(torch.tensor(place), grad.shape))) if grad.dim() else ()
            grad[index] = math.nan if place % 2 else -math.inf
            optimizer.step(scale=2.0)
            assert optimizer.last_step.skipped and optimizer.last_step.first_bad == 0, f"{layout}, element {place}"
            grad[index] = 1
        assert snapshot(optimizer) == before, layout


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=short)
def test_a_gradient_whose_square_overflows_fp32_still_has_a_norm(dtype, gpu):
    params = views(WEIGHT, 0, dtype, gpu)
    for param, grad in zip(params, views(GRADIENT, 1, dtype, gpu), strict=True):
        param.grad = grad.mul_(2.0**100)
    optimizer = halfstep.AdamW(params, max_grad_norm=1.0, backend="fused")
    optimizer.step()
    expected = math.sqrt(sum(param.grad.cpu().double().square().sum() for param in params))
    assert float(optimizer.last_step.grad_norm) == pytest.approx(expected, rel=1e-6)
    assert not optimizer.last_step.skipped


@pytest.mark.parametrize(("source_dtype", "dtype"), list(itertools.product(DTYPES, repeat=2)), ids=short)
def test_copies_are_exact_and_flag_what_is_not_finite(source_dtype, dtype, gpu):
    assert_copies_are_exact(gpu, source_dtype, dtype)
