"""The portable backend on XLA: one graph for all steps, no read by the host, and the CPU's results."""

import math

import pytest
import torch
from xla_device import counts, reset_counts, start, sync

import halfstep

pytestmark = pytest.mark.xla

SHAPES = [(24, 200), (7,), ()]
RATES = [0.01, 0.02, 0.03, 0.0, 0.015, 1.0, 0.005, 0.01]  # XLA treats 0 and 1 as special
OVERFLOW_STEP = 4
QUIET = {"compiles": 0, "reads": 0, "fallbacks": []}


@pytest.fixture(scope="module")
def xla():
    return start()


def run(device, build, dtype, scaler_name=None, rates=RATES):
    """The optimizer after the steps, and on XLA the counts from the fourth step on."""
    torch.manual_seed(0)
    params = [torch.randn(shape).to(dtype).to(device).requires_grad_() for shape in SHAPES]
    optimizer = build(params)
    scaler = scaler_name and halfstep.build_scaler(scaler_name, init_scale=4)
    for step, lr in enumerate(rates):
        torch.manual_seed(step)
        grads = [torch.randn(shape).to(dtype) for shape in SHAPES]
        grads[1][3] = math.inf if step == OVERFLOW_STEP else 0.5
        optimizer.param_groups[0]["lr"] = lr
        if scaler:
            pairs = zip(params, grads, strict=True)
            scaler.scale(sum((param.float() * grad.to(device)).sum() for param, grad in pairs)).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.to(device)
            optimizer.step()
        optimizer.zero_grad()
        if device != "cpu":
            sync()
            if step == 2:
                reset_counts()
    return optimizer, None if device == "cpu" else counts()


def weights(optimizer):
    return torch.cat([optimizer.full_precision(p).cpu().flatten() for p in optimizer.param_groups[0]["params"]])


def check(xla, build, dtype, scaler_name=None, mean_error=1e-7, largest_error=2e-6):
    (on_xla, seen), (on_cpu, _) = (run(device, build, dtype, scaler_name) for device in (xla, "cpu"))
    assert seen == QUIET
    assert [int(state["step"]) for state in on_xla.state.values()] == [len(RATES) - 1] * len(SHAPES)
    errors = (weights(on_xla) - weights(on_cpu)).abs()
    assert errors.mean() <= mean_error
    assert errors.max() <= largest_error
    return on_xla


@pytest.mark.parametrize("name", ["tpu_adam", "adamw", "jukebox_adam", "lamb"])
def test_every_rule_with_masters(xla, name):
    def build(params):
        options = {"weights": "master", "backend": "portable", "weight_decay": 0.1, "max_grad_norm": 1.0}
        return halfstep.build_optimizer(name, params, **options)

    check(xla, build, torch.bfloat16)


# XLA's arithmetic differs from torch's in the last bit, which now and then tips a rounding to a narrow format.
@pytest.mark.parametrize(
    ("dtype", "moments", "weights", "rounding"),
    [
        (torch.bfloat16, "fp32", "kahan", "stochastic"),
        (torch.bfloat16, "fp32", "native", "stochastic"),
        (torch.bfloat16, "bf16", "master", "stochastic"),
        (torch.float16, "fp16", "master", "stochastic"),
        (torch.bfloat16, "int8", "master", "stochastic"),
        (torch.float16, "fp16", "kahan", "nearest"),
        (torch.bfloat16, "bf16", "native", "nearest"),
        (torch.float32, "int8", "auto", "nearest"),
    ],
)
def test_every_format(xla, dtype, moments, weights, rounding):
    def build(params):
        options = {"moments": moments, "weights": weights, "rounding": rounding}
        return halfstep.build_optimizer("tpu_adam", params, max_grad_norm=1.0, **options)

    check(xla, build, dtype, mean_error=1e-5, largest_error=2**-5)


@pytest.mark.parametrize("name", ["none", "static", "dynamic", "jukebox", "fairseq", "hysteresis"])
def test_every_scaler(xla, name):
    def build(params):
        return halfstep.build_optimizer("tpu_adam", params, max_grad_norm=1.0)

    check(xla, build, torch.float32, name)


@pytest.mark.parametrize(
    "build",
    [
        lambda params: halfstep.build_optimizer("tpu_adam", params, lr=1e-4),
        lambda params: halfstep.build_optimizer("tpu_adam", params, lr=1e-4, weights="kahan"),
        lambda params: halfstep.AnyPrecisionAdamW(params, lr=1e-4, use_kahan_summation=True, backend="portable"),
        lambda params: halfstep.MasterWeights(torch.optim.SGD(params, lr=1e-4), backend="portable"),
        lambda params: halfstep.MasterWeights(torch.optim.SGD(params, lr=1e-4), flat=True, backend="portable"),
    ],
    ids=["master", "kahan", "anyprecision", "masters", "flat_masters"],
)
def test_steps_too_small_for_bf16_add_up(xla, build):
    param = torch.ones(256, dtype=torch.bfloat16).to(xla).requires_grad_()
    optimizer = build([param])
    for _ in range(200):
        param.grad = torch.ones_like(param)
        optimizer.step()
        sync()
    assert weights(optimizer).mean().item() == pytest.approx(0.98, abs=2e-4)
    assert param.cpu().float().mean().item() == pytest.approx(0.98, abs=2**-9)


@pytest.mark.parametrize("weights", ["split16", "split8"])
def test_split_weights_are_refused_with_the_reason(xla, weights):
    param = torch.ones(2, dtype=torch.bfloat16).to(xla).requires_grad_()
    with pytest.raises(halfstep.ConfigError, match="round trip to the host"):
        halfstep.build_optimizer("tpu_adam", [param], weights=weights)


def test_state_moves_between_the_cpu_and_xla(xla):
    def build(params):
        return halfstep.build_optimizer("tpu_adam", params, moments="fp16", max_grad_norm=1.0)

    for source, target in ("cpu", xla), (xla, "cpu"):  # split16 on one side, master on the other
        saver, _ = run(source, build, torch.bfloat16, rates=RATES[:2])
        loader = build([param.detach().to(target).requires_grad_() for param in saver.param_groups[0]["params"]])
        loader.load_state_dict(saver.state_dict())
        torch.testing.assert_close(weights(loader), weights(saver), rtol=2**-23, atol=0)
        moments = [optimizer.export_state_dict()["state"] for optimizer in (loader, saver)]
        torch.testing.assert_close(*moments, rtol=0, atol=0, check_device=False)


def test_a_scaler_gives_up_after_reading_one_number_every_fifty_steps(xla):
    param = torch.ones(2).to(xla).requires_grad_()
    optimizer, scaler = halfstep.build_optimizer("tpu_adam", [param]), halfstep.build_scaler("static")

    def steps(count, size):
        for _ in range(count):
            optimizer.zero_grad()
            scaler.scale((param * torch.full((2,), size).to(xla)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            sync()

    steps(3, 0.0)
    reset_counts()
    steps(100, 0.0)
    assert counts() == {**QUIET, "reads": 2}
    with pytest.raises(FloatingPointError, match="already non-finite"):
        steps(51, math.nan)
    assert param.tolist() == [1, 1]
