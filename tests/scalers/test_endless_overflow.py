"""Overflow that will not stop ends in an error that says why, with the weights intact."""

import contextlib
import math

import pytest
import torch
from scaling import OPTIMIZERS, STRATEGIES, scaled_step

import halfstep
from halfstep.ops.polling import Poller


def fail(scaler, optimizer, loss):
    """The number of steps until the error, and its message."""
    for step in range(1, 200):
        optimizer.zero_grad()
        scaler.scale(loss()).backward()
        scaler.step(optimizer)
        try:
            scaler.update()
        except FloatingPointError as error:
            return step, str(error)
    pytest.fail("The scaler never gave up.")


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(("name", "descent"), list(zip(STRATEGIES, [0, 0, 30, 30, 29, 17], strict=True)))
def test_the_error_names_the_first_bad_parameter(name, descent, kind):
    params = {key: torch.zeros(2, requires_grad=True) for key in ("unused", "fine", "decoder.gain", "later")}
    optimizer = OPTIMIZERS[kind](list(params.items()))
    _, fine, gain, later = params.values()
    steps, message = fail(halfstep.build_scaler(name), optimizer, lambda: (fine + gain.sqrt() + later.sqrt()).sum())
    assert steps == descent + 50
    assert "'decoder.gain'" in message
    assert "Loss: finite" in message
    assert "(x50)" in message
    assert ("lower min_scale" if descent else "lower init_scale") in message
    assert all(param.tolist() == [0, 0] for param in params.values())


def test_the_error_says_when_the_loss_was_already_bad():
    param = torch.ones(2, requires_grad=True)
    scaler = halfstep.build_scaler("dynamic", init_scale=4, min_scale=1)
    _, message = fail(scaler, halfstep.AdamW([param]), lambda: param.sum() * math.nan)
    assert "already non-finite" in message
    assert "Recent scales: 4, 2, 1 (x50)" in message
    assert "parameter 0 of group 0" in message


def test_a_clean_step_restores_patience_and_a_checkpoint_does_not():
    param = torch.ones(2, requires_grad=True)
    optimizer, scaler = halfstep.AdamW([param]), halfstep.build_scaler("static")
    for grad in [math.nan] * 49 + [1.0] + [math.nan] * 40:
        scaled_step(scaler, optimizer, param, grad)
    resumed = halfstep.build_scaler("static")
    resumed.load_state_dict(scaler.state_dict())
    assert fail(resumed, optimizer, lambda: param.sum() * math.nan)[0] == 10


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_weights_do_not_depend_on_when_the_host_learns(kind, monkeypatch):
    """With the watchdog of a device that is read rarely, clean steps follow the fiftieth overflow."""
    monkeypatch.setattr(Poller, "_poll_now", Poller._poll_rarely)
    param = torch.ones(2, requires_grad=True)
    optimizer, scaler = OPTIMIZERS[kind]([param]), halfstep.build_scaler("static")
    for _ in range(50):
        scaled_step(scaler, optimizer, param, math.nan)
    with pytest.raises(FloatingPointError, match=r"parameter 0 of group 0"):
        scaled_step(scaler, optimizer, param, 1.0)
    assert param.tolist() == [1, 1]


def test_training_may_go_on_after_the_error():
    param = torch.ones(1, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([param], lr=1), halfstep.build_scaler("static")
    with contextlib.suppress(FloatingPointError):
        for _ in range(50):
            scaled_step(scaler, optimizer, param, math.nan)
    scaled_step(scaler, optimizer, param, 0.5)
    assert param.item() == 0.5


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_a_gpu_reports_a_few_steps_late():
    param = torch.ones(2, device="cuda", requires_grad=True)
    steps, _ = fail(halfstep.build_scaler("static"), halfstep.AdamW([param]), lambda: param.sum() * math.nan)
    assert 50 <= steps <= 58
    assert param.tolist() == [1, 1]


@pytest.mark.parametrize("kind", ["native", "int8", "release", "masters"])
def test_fifty_skips_without_a_scaler_raise_and_name_the_tensor(kind):
    model = torch.nn.Linear(2, 2)
    if kind == "masters":
        optimizer = halfstep.MasterWeights(torch.optim.SGD(model.named_parameters()), max_grad_norm=1.0)
    else:
        optimizer = halfstep.SGD(model.named_parameters(), max_grad_norm=1.0, gradients=kind)

    def step(size):
        optimizer.zero_grad()
        (model.weight.sum() + size * model.bias.sum()).backward()
        optimizer.step()

    for size in *[math.nan] * 49, 1.0, *[math.nan] * 49:
        step(size)
    with pytest.raises(FloatingPointError, match=r"50 steps in a row.*bias"):
        step(math.nan)
    step(math.nan)  # whoever catches the error may go on
    assert model.bias.isfinite().all()
