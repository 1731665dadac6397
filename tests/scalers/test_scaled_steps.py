"""GradScaler's calls, on halfstep's optimizers and on others."""

import math

import pytest
import torch
from scaling import OPTIMIZERS, STRATEGIES, assert_same, backward, scaled_step, snapshot
from torch.utils._python_dispatch import TorchDispatchMode

import halfstep

every_optimizer = pytest.mark.parametrize("kind", OPTIMIZERS)


@every_optimizer
@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("unscale_first", [False, True])
def test_scaling_and_skipped_steps_leave_no_trace(name, kind, unscale_first):
    torch.manual_seed(0)
    param = torch.randn(40, requires_grad=True)
    exact = param.detach().double().requires_grad_()
    optimizer, reference = OPTIMIZERS[kind]([param]), torch.optim.AdamW([exact], lr=0.01)
    scaler = halfstep.build_scaler(name)
    for step in range(6):
        grad = torch.randn(40) * 1e-8  # as small as eps, or Adam would hide a wrong factor
        if step in (0, 3):
            grad[7] = math.inf
        else:
            exact.grad = grad.double() / 3
            reference.step()
        backward(scaler, param, grad)
        if unscale_first:
            scaler.unscale_(optimizer)
            torch.testing.assert_close(param.grad, grad, rtol=1e-6, atol=0)
        scaler.step(optimizer, batches=3)
        scaler.update()
        assert bool(scaler.last_step.skipped) == (step in (0, 3))
        torch.testing.assert_close(param.double(), exact, rtol=0, atol=1e-6)
    assert float(scaler.last_step.grad_norm) == pytest.approx(float(exact.grad.norm()), rel=1e-6)


@pytest.mark.parametrize("rule", ["AdamW", "LAMB", "MasterWeights"])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_one_bad_value_changes_no_weight_moment_or_count(rule, bad, backend):
    param = backend.param(torch.linspace(-1, 1, 8192).view(64, 128), torch.float16)
    if rule == "MasterWeights":
        optimizer = halfstep.MasterWeights(torch.optim.Adam([param]), backend=backend.option)
    else:
        optimizer = getattr(halfstep, rule)([param], moments="fp16", backend=backend.option)
    scaler, grad = halfstep.build_scaler("dynamic", init_scale=1024), torch.ones(64, 128, device=backend.device)
    scaled_step(scaler, optimizer, param, grad)
    before = snapshot(optimizer)
    grad[63, 127] = bad
    scaled_step(scaler, optimizer, param, grad)
    assert_same(snapshot(optimizer), before)
    assert scaler.get_scale() == 512


def test_the_true_norm_is_clipped_and_the_gradient_is_unchanged(backend):
    param = backend.param([0.0, 0.0], torch.float16)
    optimizer = halfstep.AdamW([param], max_grad_norm=1.0, backend=backend.option)
    scaler = halfstep.build_scaler("static", init_scale=1024)
    scaled_step(scaler, optimizer, param, torch.tensor([3.0, 4.0], device=backend.device))
    assert float(optimizer.last_step.grad_norm) == 5
    assert param.grad.tolist() == [3072, 4096]
    assert optimizer.state[param]["exp_avg"].tolist() == pytest.approx([0.06, 0.08])


@every_optimizer
def test_a_gradient_that_overflows_only_once_unscaled_is_skipped(kind):
    param = torch.ones(2, requires_grad=True)
    optimizer, scaler = OPTIMIZERS[kind]([param]), halfstep.build_scaler("static", init_scale=1e-4)
    param.grad = torch.full((2,), 1e36)
    scaler.step(optimizer)
    assert scaler.last_step.skipped
    assert param.tolist() == [1, 1]


@every_optimizer
def test_a_non_finite_loss_with_finite_gradients_is_an_overflow(kind):
    param = torch.ones(2, requires_grad=True)
    optimizer, scaler = OPTIMIZERS[kind]([param]), halfstep.build_scaler("jukebox")
    for offset in math.inf, 0.0:  # two accumulated batches, of which the first is bad
        scaler.scale(param.sum() + offset).backward()
    scaler.step(optimizer)
    scaler.update()
    assert param.tolist() == [1, 1]
    assert scaler.get_scale() == 2**15


def two_losses(scaler, kind):
    """As in a GAN: each optimizer has a loss of its own, and the first is NaN."""
    params = [torch.ones(2, requires_grad=True) for _ in range(2)]
    optimizers = [OPTIMIZERS[kind]([param]) for param in params]
    for param, optimizer, factor in zip(params, optimizers, (math.nan, 1.0), strict=True):
        scaler.scale(param.sum() * factor).backward()
        scaler.step(optimizer)
    return params


def dropped_batch(scaler, kind):
    param = torch.ones(2, requires_grad=True)
    optimizer = OPTIMIZERS[kind]([param])
    for factor in math.nan, 1.0:
        optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward()
    scaler.step(optimizer)
    return [param]


@every_optimizer
@pytest.mark.parametrize("run", [two_losses, dropped_batch])
def test_a_non_finite_loss_skips_what_torchs_scaler_skips(run, kind):
    ours, theirs = halfstep.build_scaler("dynamic"), torch.amp.GradScaler("cpu")
    torch.testing.assert_close(weights := run(ours, kind), run(theirs, "torch"))
    ours.update()
    theirs.update()
    assert ours.get_scale() == theirs.get_scale() and weights[-1].lt(1).all()


@every_optimizer
def test_clipping_by_value_cannot_hide_an_overflow(kind):
    param = torch.ones(2, requires_grad=True)
    optimizer, scaler = OPTIMIZERS[kind]([param]), halfstep.build_scaler("dynamic")
    backward(scaler, param, math.inf)
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_value_([param], 1.0)
    scaler.step(optimizer)
    assert param.tolist() == [1, 1]
    assert int(scaler.last_step.first_bad) == 0


def test_several_optimizers_skip_alone_and_share_one_scale():
    good, bad = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    optimizers = [torch.optim.SGD([good], lr=0.25), halfstep.AdamW([bad])]
    scaler = halfstep.build_scaler("dynamic")
    torch.autograd.backward(scaler.scale([good.sum(), bad.sum() * 1e37]))
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    assert (good.item(), bad.item(), scaler.get_scale()) == (0.75, 1, 2**15)


def test_sparse_complex_and_float64_gradients_are_unscaled():
    table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    wave = torch.zeros(1, dtype=torch.complex64, requires_grad=True)
    wide = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([table.weight, wave, wide, torch.zeros(1, requires_grad=True)], lr=1)
    scaler = halfstep.build_scaler("static")
    scaler.scale(table(torch.tensor([1, 1])).sum() + 3 * wave.imag.sum() + wide.sum() / 3).backward()
    scaler.step(optimizer)
    assert (table.weight.flatten().tolist(), wave.item(), wide.item()) == ([0, -2, 0], -3j, -1 / 3)


def test_unscaling_fp16_in_place_is_refused_unless_the_scale_is_1():
    param = torch.ones(1, dtype=torch.float16, requires_grad=True)
    scaler = halfstep.build_scaler("static")
    with pytest.raises(halfstep.ConfigError, match="MasterWeights"):
        scaled_step(scaler, torch.optim.SGD([param], lr=1), param, 0.25)
    with pytest.raises(halfstep.ConfigError, match="max_grad_norm instead of unscale_"):
        scaler.unscale_(halfstep.AdamW([param]))
    assert (param.item(), param.grad.item()) == (1, 32)
    param.grad = None
    scaled_step(halfstep.build_scaler("none"), torch.optim.SGD([param], lr=1), param, 0.25)
    assert param.item() == 0.75


def test_calls_out_of_order_are_refused():
    param = torch.ones(1, requires_grad=True)
    optimizer, scaler = halfstep.AdamW([param]), halfstep.build_scaler("dynamic")
    with pytest.raises(RuntimeError, match="must follow step"):
        scaler.update()
    backward(scaler, param, 1.0)
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="cannot follow unscale_"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="already called"):
        scaler.step(optimizer)
    scaler.update(new_scale=4.0)
    assert scaler.get_scale() == 4
    with pytest.raises(TypeError, match="not float"):
        scaler.scale(1.0)


class NoReads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "the host read a tensor"
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", STRATEGIES)
def test_no_decision_is_taken_on_the_host(name):
    param = torch.ones(4, requires_grad=True)
    optimizer = halfstep.AdamW([param], max_grad_norm=1.0, backend="portable")
    scaler = halfstep.build_scaler(name)
    with NoReads():
        for grad in 1.0, math.inf, 1.0:
            scaled_step(scaler, optimizer, param, grad)
    assert int(optimizer.state[param]["step"]) == 2


@pytest.mark.parametrize(("name", "learns"), [("none", False), ("dynamic", True)])
def test_a_model_whose_gradients_underflow_learns_only_with_scaling(name, learns):
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(8, 1, bias=False).half(), torch.randn(64, 8).half()
    targets = inputs.float() @ torch.linspace(-1, 1, 8).unsqueeze(1)
    optimizer = halfstep.AdamW(model.parameters(), lr=0.05, eps=1e-12, weight_decay=0)
    scaler, errors = halfstep.build_scaler(name), []
    for _ in range(100):
        optimizer.zero_grad()
        error = (model(inputs).float() - targets).square().mean()
        scaler.scale(error * 1e-8).backward()
        scaler.step(optimizer)
        scaler.update()
        errors.append(error.item())
    assert errors[-1] < errors[0] / 100 if learns else errors[-1] == errors[0]
