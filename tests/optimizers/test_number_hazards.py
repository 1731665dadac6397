"""Values at which 16-bit optimizers stall, explode or lose track."""

import math

import pytest
import torch

import halfstep
from halfstep.optimizers.contract import FORMATS
from marks import EMULATED, ON_GPU
from reference import Reference, assert_matches, noise, snapshot, take_steps

SCALED = (16, 256)  # the smallest size whose moments are block-scaled
FOR_THOUSANDS_OF_STEPS = pytest.mark.parametrize(
    "backend", [pytest.param("portable", marks=pytest.mark.integration), "cpu", EMULATED, ON_GPU], indirect=True
)


def ones(backend, shape=(256,), dtype=torch.bfloat16, gradient=1.0):
    param = backend.param(torch.ones(shape), dtype)
    param.grad = backend.tensor(torch.full(shape, gradient), dtype)
    return param


def repeat(optimizer, steps):
    for _ in range(steps):
        optimizer.step()


@pytest.mark.parametrize(
    ("gradient", "lr", "decay", "steps", "expected"), [(1.0, 1e-4, 0.0, 1000, 0.9), (0.0, 1e-3, 0.1, 2000, 0.8187)]
)
@FOR_THOUSANDS_OF_STEPS
def test_small_updates_and_decay_move_a_bf16_weight(gradient, lr, decay, steps, expected, backend):
    tolerances = {"auto": 1e-4, "master": 1e-4, "split8": 1e-4, "kahan": 1e-4, "native": 6e-3}
    groups = [{"params": [ones(backend, gradient=gradient)], "weights": weights} for weights in tolerances]
    optimizer = halfstep.AdamW(groups, lr=lr, weight_decay=decay, backend=backend.option)
    repeat(optimizer, steps)
    for group in optimizer.param_groups:
        mean = optimizer.full_precision(group["params"][0]).mean().item()
        assert mean == pytest.approx(expected, abs=tolerances[group["weights"]]), group["weights"]


@FOR_THOUSANDS_OF_STEPS
def test_a_bf16_kahan_buffer_does_not_stall(backend):
    param = ones(backend)
    optimizer = halfstep.AnyPrecisionAdamW([param], lr=1e-5, use_kahan_summation=True, backend=backend.option)
    repeat(optimizer, 2000)
    assert 1 - optimizer.full_precision(param).mean().item() == pytest.approx(0.02, rel=0.02)


@FOR_THOUSANDS_OF_STEPS
def test_a_bf16_second_moment_rises_and_falls(backend):
    param = ones(backend, dtype=torch.float32)
    optimizer = halfstep.AdamW([param], moments="bf16", backend=backend.option)
    for gradient, expected in (1.0, 0.982), (0.01, 0.018):
        param.grad.fill_(gradient)
        repeat(optimizer, 4000)
        assert optimizer.state[param]["exp_avg_sq"].float().mean().item() == pytest.approx(expected, rel=0.02)


def test_fp16_statistics_hold_a_tiny_gradient(backend):
    param = ones(backend, SCALED, torch.float32, 5e-7)
    optimizer = halfstep.JukeboxAdam([param], lr=1.0, moments="fp16", backend=backend.option)
    repeat(optimizer, 499)
    param.data.zero_()
    optimizer.step()
    assert optimizer.state[param]["exp_avg_sq"].dtype == torch.float16
    assert -param.mean().item() == pytest.approx(0.97, abs=0.005)


@pytest.mark.parametrize(("moments", "limit"), [("fp16", 1.1), ("bf16", 1.1), ("int8", 5.0)])
def test_an_element_beside_a_huge_one_takes_no_huge_step(moments, limit, backend):
    param = ones(backend, SCALED, torch.float32)
    optimizer = halfstep.AdamW([param], lr=1.0, weight_decay=0, moments=moments, backend=backend.option)
    for small in 1e-5, 0.0:
        param.data.zero_()
        param.grad[:, 0::2], param.grad[:, 1::2] = 100, small
        optimizer.step()
        assert param.abs().max() <= limit


@pytest.mark.parametrize("poison", [math.inf, math.nan])
@pytest.mark.parametrize(
    ("name", "moments", "weights"),
    [("AdamW", "fp16", "split16"), ("AdamW", "int8", "split8"), ("AdamW", "bf16", "kahan"), ("LAMB", "int8", "split8")],
)
def test_one_bad_gradient_costs_at_most_its_own_element(name, moments, weights, poison, backend):
    param = backend.param(noise(SCALED, 0), torch.bfloat16)
    optimizer = getattr(halfstep, name)([param], moments=moments, weights=weights, backend=backend.option)
    take_steps(optimizer, (1,))
    before = snapshot(optimizer)
    param.grad[3, 7] = poison
    for max_grad_norm, scale in (1.0, None), (None, 8.0):
        optimizer.max_grad_norm = max_grad_norm
        optimizer.step(scale=scale)
        assert optimizer.last_step.skipped and snapshot(optimizer) == before
    optimizer.step()
    take_steps(optimizer, (2, 3))
    assert (~param.isfinite()).nonzero().tolist() == [[3, 7]]
    assert (param.detach().cpu() - noise(SCALED, 0)).nan_to_num().abs().max() < 0.03


@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize(
    ("dtype", "options"), FORMATS, ids=lambda value: "-".join(value.values()) if isinstance(value, dict) else ""
)
def test_a_mask_of_infinite_weights_survives(dtype, options, decay, name, backend):
    param = ones(backend, SCALED, dtype)
    param.data[0, :2], param.grad[0, :2] = torch.tensor([-math.inf, math.inf]), 0
    repeat(getattr(halfstep, name)([param], lr=0.1, weight_decay=decay, backend=backend.option, **options), 2)
    assert param[0, :2].tolist() == [-math.inf, math.inf] and ((param.flatten()[2:] - 0.8).abs() < 0.03).all()


@pytest.mark.parametrize("gradient", [0.01, 5000 / math.sqrt(70_000)])
def test_lamb_takes_its_norms_beyond_the_range_of_fp16(gradient, backend):
    param = ones(backend, (70_000,), torch.float16, gradient)
    optimizer = halfstep.LAMB([param], backend=backend.option)
    reference = Reference("LAMB", [param])
    optimizer.step()
    assert optimizer.last_step.grad_norm.item() == pytest.approx(reference.step([param.grad]), rel=1e-6)
    assert_matches(optimizer, reference, atol=1e-7)


@pytest.mark.parametrize(("value", "size"), [(0.1, 2**22), (1e30, 2**16), (1e-18, 2**16)])
def test_the_norm_is_accurate(value, size, backend):
    param = ones(backend, (size,), torch.float32, value)
    optimizer = halfstep.AdamW([param], max_grad_norm=1.0, backend=backend.option)
    optimizer.step()
    assert not optimizer.last_step.skipped
    assert optimizer.last_step.grad_norm.item() == pytest.approx(value * math.sqrt(size), rel=1e-6, abs=0)


@pytest.mark.parametrize("form", [float, torch.tensor, lambda scale: torch.tensor([scale], dtype=torch.float16)])
def test_the_true_norm_is_clipped_and_gradients_stay_scaled(form, backend):
    param = backend.param(noise(100, 0))
    param.grad = backend.tensor(1024 * noise(100, 1))
    optimizer = halfstep.AdamW([param], lr=0.1, eps=0.1, max_grad_norm=1.0, backend=backend.option)
    reference = Reference("AdamW", [param], lr=0.1, eps=0.1, max_grad_norm=1.0)
    optimizer.step(scale=form(1024.0))
    assert optimizer.last_step.grad_norm.item() == pytest.approx(reference.step([noise(100, 1)]), rel=1e-6)
    assert_matches(optimizer, reference)
    assert torch.equal(param.grad.cpu(), 1024 * noise(100, 1))


@pytest.mark.parametrize("scale", [1e-30, math.inf, math.nan, torch.tensor(0.0), torch.tensor(-1.0)])
def test_a_step_that_would_overflow_when_unscaled_is_skipped(scale, backend):
    param = ones(backend, dtype=torch.float32, gradient=1e20)
    optimizer = halfstep.AdamW([param], backend=backend.option)
    optimizer.step(scale=scale)
    assert optimizer.last_step.skipped and (param == 1).all() and optimizer.state[param]["step"] == 0


def test_each_steps_result_can_be_kept(backend):
    param, norms = ones(backend, (4,), torch.float32), []
    optimizer = halfstep.AdamW([param], max_grad_norm=1.0, backend=backend.option)
    for gradient in 1.0, 2.0, 0.0:
        param.grad.fill_(gradient)
        optimizer.step()
        norms.append(optimizer.last_step.grad_norm)
    assert torch.stack(norms).tolist() == [2, 4, 0] and param.isfinite().all()
