"""torch's schedulers and torch.compile work with halfstep's optimizers."""

import io

import pytest
import torch
from torch.optim import lr_scheduler

import halfstep
from ecosystem import framework_runs as runs

SCHEDULES = {
    "one_cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=runs.STEPS + 1),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.001, 0.02, step_size_up=3),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, runs.STEPS),
    "warm_up_then_decay": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3), lr_scheduler.ExponentialLR(optimizer, 0.5)],
        [3],
    ),
}


def train_step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = model(**batch)["loss"]
    loss.backward()
    optimizer.step()
    return loss.detach()


def train(model, optimizer, scheduler, batches, step=train_step):
    device = next(model.parameters()).device
    for batch in batches:
        step(model, optimizer, {key: value.to(device) for key, value in batch.items()})
        scheduler.step()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tensor_lr", [False, True], ids=["float", "tensor"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_is_followed_across_a_checkpoint(schedule, tensor_lr, backend):
    def build():
        model = runs.Regression().to(backend.device)
        lr = torch.tensor(runs.LR, device=backend.device) if tensor_lr else runs.LR
        optimizer = halfstep.AdamW(model.parameters(), lr=lr, max_grad_norm=runs.CLIP, backend=backend.option)
        return model, optimizer, SCHEDULES[schedule](optimizer)

    batches, parts, file = list(runs.loader()), build(), io.BytesIO()
    train(*parts, batches[:4])
    torch.save([part.state_dict() for part in parts], file)
    train(*parts, batches[4:])
    assert parts[1].backend == backend.name
    assert isinstance(parts[1].param_groups[0]["lr"], torch.Tensor) == tensor_lr

    resumed = build()
    for part, saved in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(saved)
    train(*resumed, batches[4:])
    runs.assert_same_run(*parts[:2], *resumed[:2])
    # In torch 2.9, SequentialLR gives a tensor lr other values than a float, whatever the optimizer.
    lr = torch.tensor(runs.LR) if tensor_lr else runs.LR
    runs.assert_follows(parts[0].cpu(), runs.reference(SCHEDULES[schedule], lr=lr))


def test_a_plateau_lowers_the_rate():
    param = torch.zeros(3, requires_grad=True)
    optimizer = halfstep.AdamW([param], lr=1.0, weight_decay=0, **runs.CPU_KERNELS)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.25, patience=0)
    for _ in range(3):
        param.grad = torch.ones(3)
        optimizer.step()
        scheduler.step(1.0)
    assert param.tolist() == pytest.approx([-2.25] * 3)


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.integration
@pytest.mark.parametrize("setting", runs.SETTINGS[:2], ids=str)
@pytest.mark.parametrize("compiled", ["model", "training_step", "optimizer_step"])
def test_compiled_training_follows_the_reference_without_recompiling(compiled, setting, compiler):
    model = runs.Regression().to(setting.dtype)
    options = {"lr": runs.LR, "max_grad_norm": runs.CLIP, **setting.options, **runs.CPU_KERNELS}
    optimizer = halfstep.AdamW(model.parameters(), **options)
    scheduler = runs.linear_decay(optimizer)
    module = torch.compile(model, fullgraph=True) if compiled == "model" else model
    step = torch.compile(train_step) if compiled == "training_step" else train_step
    if compiled == "optimizer_step":
        optimizer.step = torch.compile(optimizer.step)

    batches = list(runs.loader())
    train(module, optimizer, scheduler, batches[:2], step)
    with torch.compiler.set_stance("fail_on_recompile"):
        train(module, optimizer, scheduler, batches[2:], step)
    runs.assert_trained(model, optimizer, setting)
