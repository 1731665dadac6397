import pytest
import torch
from trainer_runs import USER_DIR, assert_same_state

from halfstep.training.loop.batches import Batches
from halfstep.training.settings.config import DatasetConfig
from halfstep.training.tasks.byte_lm import ByteLM

CONSTANT = ("lr_scheduler=constant", "lr_scheduler.warmup_updates=0")
GROUPS = (
    "+optimization.groups.tables={match:[embedding,positions],lr_scale:0.25,weight_decay:0}",
    "+optimization.groups.mlp={match:'*.mlp_*',lr_scale:2,weight_decay:0.5}",
    "optimization.decay_biases_and_norms=false",
)
OPTIMIZERS = {
    "fused": ("optimizer=adamw",),
    "masters": (USER_DIR, "optimizer=stock_adamw"),
    "plain": (USER_DIR, "optimizer=stock_adamw", "optimization.master_weights=false"),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_groups_match_a_float64_loop(train, kind):
    run = train(*OPTIMIZERS[kind], *GROUPS, *CONSTANT, "optimization.lr=0.01", "optimizer.weight_decay=2")
    task = ByteLM(layers=1, dim=32, context=16)
    model = task.build_model()
    model.load_state_dict(train("optimization.lr=0", "optimization.max_update=1").checkpoint["model"])
    groups = []
    for name, param in model.double().named_parameters():
        scale, decay = (0.25, 0) if name.startswith(("emb", "pos")) else (2, 0.5) if ".mlp_" in name else (1, 2)
        groups.append({"params": [param], "lr": 0.01 * scale, "weight_decay": decay if param.dim() > 1 else 0})
    optimizer = torch.optim.AdamW(groups)
    batches = Batches(task, DatasetConfig(batch_size=4), seed=1, device=torch.device("cpu"))
    for index in range(6):
        optimizer.zero_grad()
        task.loss(model, batches.train(4 * index)).backward()
        optimizer.step()
    torch.testing.assert_close(run.checkpoint["model"], model.float().state_dict(), rtol=0, atol=2e-4)
    assert "Group tables: 8,704 parameters in 2 tensors" in run.out and "; lr x 0.25, weight_decay=0" in run.out
    assert "Group mlp (biases and norms): 224 parameters in 4 tensors" in run.out


def test_a_group_has_its_own_formats_and_can_be_swept(train):
    group = ("+optimization.groups.table.match=embedding", "+optimization.groups.table.moments=int8,bf16")
    sweep = train("-m", *group, "optimization.max_update=1")
    for number, dtype in enumerate([torch.int8, torch.bfloat16]):
        state = sweep.job(number).checkpoint["optimizer"]["state"]
        assert (state[0]["exp_avg"].dtype, state[1]["exp_avg"].dtype) == (dtype, torch.float32)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_state_follows_its_parameter_when_a_resumed_run_changes_the_groups(train, kind):
    settings = (*OPTIMIZERS[kind], *CONSTANT, "precision=bf16", "optimizer.weight_decay=0")
    unbroken = train(*settings).checkpoint
    run = train(*settings, "optimization.max_update=2")
    train(*settings, "optimization.max_update=4", "+optimization.groups.late={match:'*_out'}", into=run.folder)
    train(*settings, "optimization.decay_biases_and_norms=false", into=run.folder)
    for key in "model", "full_precision":
        torch.testing.assert_close(run.checkpoint[key], unbroken[key], rtol=0, atol=0)


def test_a_run_with_groups_resumes_exactly(train):
    settings = (*GROUPS, *CONSTANT, "precision=bf16", "optimizer.moments=int8")
    assert_same_state(train(*settings, into=train(*settings, "optimization.max_update=3").folder), train(*settings))


def test_a_plugins_own_groups_keep_their_ratio_through_the_schedule_and_a_resume(train):
    settings = (USER_DIR, "optimizer=two_rates", "optimization.lr=[0.002,0]")
    run = train(*settings, into=train(*settings, "optimization.max_update=3").folder)
    rates = [float(group["lr"]) for group in run.checkpoint["optimizer"]["param_groups"]]
    assert rates == pytest.approx([10 * run.rows[-1]["lr"], run.rows[-1]["lr"]]) and rates[1] > 0
    assert "lr x 10" in run.out


@pytest.mark.parametrize(
    ("groups", "cause"),
    [
        ("{a:{match:[norm,'*.gate']}}", "optimization.groups.a.match has '*.gate', which names no parameter"),
        ("{a:{match:'*'},b:{match:norm}}", "optimization.groups.b gets no parameter"),
        ("{a:{lr_scale:2}}", "needs `match`"),
        ("{a:{match:norm,lr:0.1}}", "lr_scale"),
        ("{a:{match:norm,lr_scale:-1}}", "lr_scale must be"),
        ("{a:{match:norm,lr_scal:2}}", "Did you mean 'optimization.groups.a.lr_scale'"),
        ("{a:{match:norm,algorithm:adamw}}", "Unknown key 'optimization.groups.a.algorithm'"),
        ("{a:{match:norm,moments:int3}}", "'int3'"),
    ],
)
def test_a_group_that_cannot_work_is_refused(train, groups, cause):
    assert cause in train(f"+optimization.groups={groups}", code=1).err


@pytest.mark.parametrize("storage", ["fp32", "offset"])
def test_averages_and_codes_keep_their_meaning_when_a_resumed_run_changes_the_groups(train, storage):
    average = ("optimizer.ema_decay=0.5", f"optimizer.ema_storage={storage}")
    settings = (*CONSTANT, *average, "precision=bf16", "optimizer.moments=int8", "optimizer.rounding=nearest")
    first = "+optimization.groups.first={match:positions,moments:fp32}"
    run = train(*settings, first, "optimization.max_update=3")
    train(*settings, into=run.folder)
    unbroken = train(*settings, first)
    for key in "averaged", "full_precision":
        torch.testing.assert_close(run.checkpoint[key], unbroken.checkpoint[key], rtol=0, atol=2e-5)
