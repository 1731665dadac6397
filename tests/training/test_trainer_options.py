"""The optimizers' newer options, as keys of a run."""

import pytest
import torch
from trainer_runs import FEW_UPDATES, OFFLOADED, THREE_BYTES, assert_same_state, block, mishap

from halfstep.training.checkpoint import export

CONSTANT = "lr_scheduler=constant"
RELEASE = "optimizer.gradients=release"


def test_released_gradients_follow_the_schedule_the_groups_and_the_scale(train):
    settings = ("scaler=dynamic", "scaler.scale_window=2", "+optimization.groups.a={match:norm,lr_scale:3}")
    settings += ("task.dim=128", *mishap("nan", 3))  # large enough for several buckets
    native, released = train(*settings), train(*settings, RELEASE)
    for key in "lr", "loss_scale", "skipped":
        assert released.column(key) == native.column(key)
    torch.testing.assert_close(released.checkpoint["model"], native.checkpoint["model"], rtol=0, atol=0)
    assert released.rows[-1]["grad_norm"] == pytest.approx(native.rows[-1]["grad_norm"])
    assert (native.summary["bytes_per_param"], released.summary["bytes_per_param"]) == (16, 12)


@pytest.mark.parametrize(
    "settings",
    [
        (RELEASE, "precision=fp16", "scaler.init_scale=1e6"),
        ("optimizer.gradients=int8", "precision=bf16", "optimization.update_freq=2", "optimizer.moments=int4"),
    ],
    ids=["release", "int8"],
)
def test_freed_gradients_are_clipped_and_resume_exactly(train, settings):
    settings = (*settings, CONSTANT, "optimization.clip_norm=0.5", "optimizer.ema_decay=0.9")
    unbroken = train(*settings)
    assert_same_state(train(*settings, into=train(*settings, "optimization.max_update=3").folder), unbroken)
    native = train(*settings, "optimizer.gradients=native")
    assert unbroken.summary["valid_loss"] == pytest.approx(native.summary["valid_loss"], rel=0.01)


def test_a_sweep_of_gradients_runs_what_each_job_names(train):
    settings = ("task=constant_gradient", "precision=bf16", "optimization.update_freq=128", "dataset.batch_size=1")
    sweep = train(
        "-m",
        *settings,
        "optimization.max_update=1",
        "optimizer.gradients=native,fp32,int8,release",
        base=FEW_UPDATES,
        code=1,
    )
    native, exact, narrow = (sweep.job(number).rows[0]["grad_norm"] / (0.7 * 2**0.5) for number in range(3))
    assert abs(exact - 1) < 0.005 and abs(narrow - 1) < 0.02 < abs(native - 1)
    assert "update_freq must be 1" in sweep.job(3).summary["reason"]


def test_validation_and_export_use_the_moving_average(train, tmp_path):
    settings = (CONSTANT, "optimization.lr=0.02", "precision=bf16", "optimizer.ema_decay=0.75")
    average = train(*settings, "optimization.lr=0", "optimization.max_update=1").checkpoint["full_precision"]
    for update, decay in (1, 0), (2, 2 / 11), (3, 3 / 12):
        run = train(*settings, f"optimization.max_update={update}", into=tmp_path / "run")
        average = {
            name: decay * average[name] + (1 - decay) * value
            for name, value in run.checkpoint["full_precision"].items()
        }
    export.main([str(run.folder), "average.pt", "--averaged"])
    torch.testing.assert_close(torch.load("average.pt"), average, rtol=0, atol=5e-4)
    assert "with the averaged weights" in run.out
    assert run.summary["valid_loss"] < run.summary["valid_loss_averaged"] == run.rows[-1]["valid_loss_averaged"]

    plain = train(*settings[:3], "optimization.max_update=3")
    torch.testing.assert_close(run.checkpoint["full_precision"], plain.checkpoint["full_precision"], rtol=0, atol=0)
    torch.save({**plain.checkpoint, "full_precision": average}, tmp_path / "averaged.pt")
    held = train(*settings[:3], "optimization.lr=0", "checkpoint.finetune_from_model=averaged.pt")
    assert held.summary["valid_loss"] == pytest.approx(run.summary["valid_loss_averaged"], rel=1e-3)


def test_the_average_and_the_gradients_may_come_and_go_on_resume(train):
    run = train(CONSTANT, "optimization.max_update=2")
    train(CONSTANT, "optimization.max_update=4", "optimizer.ema_decay=0.5", RELEASE, into=run.folder)
    assert run.checkpoint["averaged"] and "valid_loss_averaged" in run.summary
    train(CONSTANT, into=run.folder)
    assert not run.checkpoint["averaged"] and "valid_loss_averaged" not in run.summary
    assert_same_state(run, train(CONSTANT))


def algorithms_in(run):
    groups = run.checkpoint["optimizer"]["param_groups"]
    return {name: group["algorithm"] for group in groups for name in group["param_names"]}


def test_muon_divides_the_model_alike_with_and_without_groups(train):
    plain = train("optimizer=muon")
    hidden = {name for name, algorithm in algorithms_in(plain).items() if algorithm == "muon"}
    assert hidden == {f"blocks.0.{part}_{end}.weight" for part in ("attention", "mlp") for end in ("in", "out")}
    assert "algorithm=adamw" in plain.out
    grouped = train("optimizer=muon", "+optimization.groups.a={match:['*.mlp_*',embedding]}")
    torch.testing.assert_close(grouped.checkpoint["model"], plain.checkpoint["model"], rtol=1e-5, atol=1e-7)


def test_a_group_chooses_muons_algorithm_but_not_in_the_middle_of_a_run(train):
    settings = ("optimizer=muon", CONSTANT, "+optimization.groups.a={match:'*.mlp_in',algorithm:adamw,adam_eps:0.5}")
    run = train(*settings, into=train(*settings, "optimization.max_update=3").folder)
    assert_same_state(run, train(*settings))
    assert algorithms_in(run)["blocks.0.mlp_in.weight"] == "adamw"
    assert run.checkpoint["optimizer"]["param_groups"][0]["eps"] == 0.5
    assert "blocks.0.mlp_in.weight was trained by adamw" in train("optimizer=muon", into=run.folder, code=1).err


def test_adamw_lr_follows_the_schedule_and_a_groups_scale(train):
    group = "+optimization.groups.a={match:'*.mlp_in',lr_scale:2}"
    run = train("optimizer=muon", "optimization.lr=0.02", "optimizer.adamw_lr=0.002", group)
    groups, lr = run.checkpoint["optimizer"]["param_groups"], run.rows[-1]["lr"]
    rates = {(group["name"], group["algorithm"]): float(group["lr"]) / lr for group in groups}
    expected = {("a", "muon"): 2, ("a", "adamw"): 0.2, ("others", "muon"): 1, ("others", "adamw"): 0.1}
    assert rates == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:This state divides")
def test_muon_resumes_with_the_split_that_it_was_saved_with(train):
    settings = ("task=adapted_convnet", "optimizer=muon", CONSTANT)
    unbroken = train(*settings, "optimizer.see_through=false", base=FEW_UPDATES)
    assert algorithms_in(unbroken) != algorithms_in(train(*settings, base=FEW_UPDATES))
    run = train(*settings, "optimizer.see_through=false", "optimization.max_update=2", base=FEW_UPDATES)
    for last in 4, 6:
        train(*settings, f"optimization.max_update={last}", into=run.folder, base=FEW_UPDATES)
    assert_same_state(run, unbroken)


@pytest.mark.parametrize(
    "optimizer",
    [
        ("optimizer=lion",),
        ("optimizer=sgd", "optimizer.momentum=0.9"),
        ("optimizer=adafactor",),
        (*THREE_BYTES, *OFFLOADED),
    ],
    ids=["lion", "sgd", "adafactor", "three bytes"],
)
def test_other_rules_and_formats_learn_and_resume_exactly(train, optimizer):
    settings = (*optimizer, CONSTANT, "precision=bf16", "optimization.lr=0.01")
    unbroken = train(*settings)
    assert unbroken.summary["valid_loss"] < unbroken.rows[0]["loss"]
    assert_same_state(train(*settings, into=train(*settings, "optimization.max_update=3").folder), unbroken)


@pytest.mark.huge
def test_the_smallest_recipe_of_the_manual_learns_real_text_in_under_five_bytes(train):
    command = block("recipes.md", "sh", containing="optimizer=muon").replace("\\\n", "").split()[1:]
    summary = train(*command, "optimization.max_update=100", base=()).summary
    assert summary["bytes_per_param"] < 5 and summary["valid_loss"] < 2.4


def test_offloading_changes_no_bit_and_may_come_and_go_on_resume(train):
    settings = (*THREE_BYTES, CONSTANT, "optimizer.ema_decay=0.5")
    run = train(*settings, "optimization.max_update=2")
    train(*settings, *OFFLOADED, "optimization.max_update=4", into=run.folder)
    train(*settings, into=run.folder)
    unbroken = train(*settings)
    assert_same_state(run, unbroken)
    assert run.summary["valid_loss_averaged"] == unbroken.summary["valid_loss_averaged"]
    assert not any("offload" in change for change in run.summary["changed"])


def test_the_three_byte_recipe_of_the_manual_runs(train):
    command = block("recipes.md", "sh", containing="split4").replace("\\\n", "").split()[1:]
    short = ("optimization.max_update=1", "dataset.batch_size=1", "dataset.max_valid_samples=1", "common.device=cpu")
    assert train(*command, base=short).summary["bytes_per_param"] < 3.2


def test_adafactors_own_rate_ignores_the_runs_and_says_so(train):
    settings = ("optimizer=adafactor", "optimizer.relative_step=true")
    run = train(*settings, into=train(*settings, "optimization.max_update=3").folder)
    assert_same_state(run, train(*settings, "optimization.lr=0.5"))
    assert "have no effect" in run.out and run.summary["valid_loss"] < run.rows[0]["loss"]
