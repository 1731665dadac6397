"""The machine code of each way to hold gradients, and of the moving average, over every layout."""

import math
import runpy
from pathlib import Path

import pytest
import torch
from layouts import BF16, DTYPES, FP32, GRADIENT, LAYOUTS, WEIGHT, views

import halfstep
import virtual_gpu
from reference import Reference, assert_matches, noise, snapshot

gpt2_shapes = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "workloads.py"))["gpt2_shapes"]


def trainable(dtype, device):
    return [view.requires_grad_() for view in views(WEIGHT, 0, dtype, device)]


def assign(params, grads):
    """Backward would copy a gradient into its weight's layout. This keeps its own."""
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad


@pytest.mark.parametrize("moments", ["fp32", "int4"])
def test_a_released_step_without_clipping_is_the_ordinary_step(moments, gpu):
    results = []
    for gradients in "native", "release":
        params = trainable(BF16, gpu)
        optimizer = halfstep.AdamW(params, moments=moments, weights="split8", gradients=gradients, backend="fused")
        for step in 1, 2:
            torch.autograd.backward(params, views(GRADIENT, step, BF16, gpu))
            assert all(type(param.grad) is not torch.Tensor for param in params) == (gradients == "release")
            optimizer.step()
            optimizer.zero_grad()
        results.append(snapshot(optimizer))
    assert results[0] == results[1] and optimizer.backend == "cuda"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_released_step_clips_by_shares_and_skips_what_is_not_finite(dtype, gpu):
    params, options = trainable(dtype, gpu), {"lr": 0.1, "eps": 0.1}  # a large eps lets a gradient's size matter
    optimizer = halfstep.AdamW(params, gradients="release", max_grad_norm=100.0, backend="fused", **options)
    reference, count, history = Reference("AdamW", params, **options), len(params), None
    for step in 1, 2, 3:
        grads = views(GRADIENT, step, dtype, gpu)
        norms = torch.stack([grad.cpu().double().norm() for grad in grads])
        shares = torch.full_like(norms, 1 / count) if history is None else 0.95 * history + 0.05 / count
        factors = (100 * shares.sqrt() / norms).clamp(max=1)
        reference.step([grad.cpu().double() * factor for grad, factor in zip(grads, factors, strict=True)])
        seen = norms.square() / norms.square().sum()
        history = seen if history is None else 0.9 * history + 0.1 * seen
        assign(params, grads)
        optimizer.step()
        assert float(optimizer.last_step.grad_norm) == pytest.approx(float(norms.norm()), rel=1e-6)
    assert_matches(optimizer, reference)

    before = snapshot(optimizer)
    assign(params, views(GRADIENT, 4, dtype, gpu))
    for param in (param for param in params if param.numel()):
        param.grad[(-1,) * param.dim()] = math.inf
    optimizer.step()
    empty = list(LAYOUTS).index("no elements")
    assert optimizer.last_step.skipped
    assert all(value == before[key] for key, value in snapshot(optimizer).items() if key[0] != empty)


def test_a_released_step_over_gpt2_launches_no_more_kernels_than_it_has_tensors(virtual):
    shapes = [(shape[0] // 16, shape[1]) if shape[0] > 1000 else shape for shape in gpt2_shapes(width=96)]
    params = [noise(shape, 0, BF16).to(virtual).requires_grad_() for shape in shapes]
    options = {"moments": "int4", "weights": "split8", "max_grad_norm": 1.0}
    optimizer = halfstep.AdamW(params, gradients="release", backend="fused", **options)
    for _ in range(2):  # the first step also checks the kernels and sends the tables
        with virtual_gpu.recording() as launches:
            sum(param.sum() for param in params).backward()
            optimizer.step()
    assert len(params) == 148 and 20 < len(launches) <= 148


@pytest.mark.parametrize(
    ("gradients", "dtype", "moments", "bound"),
    [
        ("fp32", BF16, "fp32", 1e-4),
        *(("int8", dtype, "fp32", 0.15) for dtype in DTYPES),  # each batch is rounded by at most 2/127 of the peak
        ("int8", BF16, "int4", 0.15),
    ],
    ids=str,
)
def test_a_step_sees_the_sum_of_three_batches(gradients, dtype, moments, bound, gpu):
    if gradients == "fp32" and not hasattr(torch.Tensor, "grad_dtype"):
        pytest.skip("this torch has no grad_dtype")
    # With these a first step takes the gradient off the weight, to within a millionth.
    options = {"lr": 1e7, "eps": 1e7, "weight_decay": 0.0, "max_grad_norm": 1e6}
    params = trainable(dtype, gpu)
    optimizer = halfstep.AdamW(params, gradients=gradients, moments=moments, backend="fused", **options)
    starts = [param.detach().cpu().double() for param in params]
    batches = [views(GRADIENT, seed, dtype, gpu) for seed in (1, 2, 3)]
    for grads in batches:
        torch.autograd.backward(params, grads)
    optimizer.step()

    sums = [sum(grad.cpu().double() for grad in grads) for grads in zip(*batches, strict=True)]
    for layout, param, start, total in zip(LAYOUTS, params, starts, sums, strict=True):
        errors = start - optimizer.full_precision(param).cpu() - total
        assert (errors.abs() <= bound).all(), f"{layout}: off by {errors.abs().max():.3g}"
        assert errors.numel() < 100 or errors.mean().abs() <= bound / 50, f"{layout}: biased by {errors.mean():.3g}"
    norm = math.sqrt(sum(total.square().sum() for total in sums))
    assert float(optimizer.last_step.grad_norm) == pytest.approx(norm, rel=bound / 100)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(FP32, {}), (BF16, {}), (BF16, {"moments": "int4", "weights": "split8"}), (BF16, {"weights": "native"})],
    ids=str,
)
def test_the_moving_average_follows_the_weights_as_they_are_stored(dtype, options, gpu):
    params = trainable(dtype, gpu)
    optimizer = halfstep.AdamW(params, lr=0.1, ema_decay=0.2, backend="fused", **options)
    averages = [param.detach().cpu().double() for param in params]
    for step, decay in (1, 0), (2, 2 / 11), (3, 0.2):  # as it warms up
        assign(params, views(GRADIENT, step, dtype, gpu))
        optimizer.step()
        for param, average in zip(params, averages, strict=True):
            average.lerp_(optimizer.full_precision(param).cpu().double(), 1 - decay)
    for layout, param, average in zip(LAYOUTS, params, averages, strict=True):
        errors = (optimizer.full_precision(param, averaged=True).cpu() - average).abs()
        # Its distance from the weight, below 1/4, is kept in fp16 and rounded once in each step.
        assert (errors <= 3 * 2**-13).all(), f"{layout}: off by {errors.max():.3g}"
