"""The trainer under torchrun, with gloo on loopback."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import test_trainer_stored_checkpoint as stored
import torch
from trainer_runs import (
    FEW_UPDATES,
    TINY,
    TRAIN_PY,
    USER_DIR,
    Results,
    arguments_for,
    assert_same_state,
    mishap,
    torchrun,
)

pytestmark = pytest.mark.integration

SYNCHRONOUS = ["flat", "ddp", "fsdp"]
# An eps this large keeps Adam from turning the rounding noise of a near-zero gradient into a whole step.
CLIPPED = ("optimization.update_freq=2", "optimization.clip_norm=0.5", "optimizer.adam_eps=1e-5")
NARROW = ("precision=bf16", "optimizer.moments=int8", "task.dim=128", "task.dropout=0.1", "optimization.clip_norm=1")
BMUF = ("comm=bmuf", "comm.warmup_iterations=2", "comm.global_sync_iter=3", "precision=bf16")
MUON = (
    "optimizer=muon",
    "optimizer.matmul_dtype=fp32",
    "optimizer.adam_eps=1e-5",
    "+optimization.groups.a={match:norm}",
)
CONSTANT = "lr_scheduler=constant"


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_sweep_of_strategies_matches_one_process_on_the_same_global_batch(train, tmp_path, ranks):
    settings = ("comm=flat,ddp,fsdp", "optimizer=adamw,lamb", *CLIPPED, f"dataset.batch_size={6 // ranks}")
    default_folder = [each for each in arguments_for("", "-m", *settings) if not each.startswith("hydra.")]
    done = torchrun(ranks, tmp_path, TRAIN_PY, *default_folder)
    assert done.code == 0, done.err
    assert done.out.count("Finished 6 updates") == 6
    (folder,) = tmp_path.glob("multirun/*/*")
    alone = {name: train(f"optimizer={name}", *CLIPPED, "dataset.batch_size=6") for name in ("adamw", "lamb")}
    for number, (_, optimizer) in enumerate(itertools.product(SYNCHRONOUS, alone)):
        job, expected = Results(folder).job(number), alone[optimizer]
        assert job.summary["backend"] == "cpu" and min(job.column("grad_norm")) > 0.5
        for key in ("loss", "grad_norm"):
            assert job.column(key) == pytest.approx(expected.column(key), rel=1e-5)
        assert job.summary["valid_loss"] == pytest.approx(expected.summary["valid_loss"], rel=1e-6)
        torch.testing.assert_close(job.checkpoint["model"], expected.checkpoint["model"], rtol=1e-5, atol=1e-6)


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    """Many runs by name, all in one start of torchrun. A run whose name ends in "+" continues the one without."""
    root = tmp_path_factory.mktemp("ranks")
    plans = {"refused": ("task.data=missing.txt",), "signal": (*mishap("SIGTERM", 2, rank=1), "common.log_interval=3")}
    resumable = {comm: (f"comm={comm}", *NARROW) for comm in SYNCHRONOUS}
    resumable["bmuf"] = BMUF
    resumable["masters"] = ("comm=fsdp", USER_DIR, "optimizer=stock_adamw", "precision=fp16")
    resumable["release"] = ("comm=fsdp", *NARROW, "optimizer.gradients=release", "optimizer.ema_decay=0.5")
    resumable["release"] += ("optimizer.moments=int4", "scaler=dynamic")
    for name, settings in resumable.items():
        plans[f"{name}-unbroken"] = plans[f"{name}+"] = (*settings, CONSTANT)
        plans[name] = (*settings, CONSTANT, "optimization.max_update=4")
    for comm in [*SYNCHRONOUS, "bmuf"]:
        plans[f"{comm}-overflow"] = (f"comm={comm}", "precision=fp16", *mishap("nan", 2, rank=1))
    for comm in SYNCHRONOUS:
        plans[f"{comm}-wire"] = (f"comm={comm}", "comm.dtype=bf16")
    plans["diverged"] = (*BMUF, *mishap("nan", *range(1, 70), rank=1), "optimization.max_update=70")
    plans["finetuned"] = ("comm=fsdp", *NARROW, f"checkpoint.finetune_from_model={root}/flat", "optimization.lr=0")
    plans["fsdp-regrouped"] = (*resumable["fsdp"], CONSTANT, "optimization.max_update=4", "checkpoint.sharded=false")
    plans["fsdp-regrouped+"] = (*resumable["fsdp"], CONSTANT, "+optimization.groups.all={match:'*'}")
    plans["fsdp-finetuned"] = (
        "comm=fsdp",
        f"checkpoint.finetune_from_model={root}/fsdp",
        "task.dim=128",
        "optimization.lr=0",
    )
    plans["released"] = ("comm=fsdp", *stored.SETTINGS, "dataset.batch_size=2", "optimization.max_update=8")
    stored.lay_out(root, root / "released", stored.STORED)
    # These tasks have none of the language model's keys.
    small = {f"{comm}-convnet": ("task=convnet", f"comm={comm}", "precision=bf16") for comm in SYNCHRONOUS}
    small["fsdp-recomputed"] = (*small["fsdp-convnet"], "common.checkpoint_activations=true")
    small["fsdp-mixed"] = (*small["fsdp-convnet"], "task.keep=head.bias")
    for comm in SYNCHRONOUS:
        many = ("optimization.update_freq=64", "dataset.batch_size=1", "optimization.max_update=1")
        small[f"{comm}-many"] = ("task=constant_gradient", f"comm={comm}", "precision=bf16", *many)
        small[f"{comm}-fp32"] = (*small[f"{comm}-many"], "optimizer.gradients=fp32")
        small[f"{comm}-int8"] = (*small[f"{comm}-many"], "optimizer.gradients=int8")
    plans["bmuf-release"] = (*BMUF, "optimizer.gradients=release", "optimization.clip_norm=1")
    plans["fsdp-averaged"] = ("comm=fsdp", "optimizer.gradients=release", "optimizer.ema_decay=0.5")
    plans.update({f"{comm}-muon": (f"comm={comm}", *MUON) for comm in SYNCHRONOUS})
    plans.update(small)
    order = sorted(plans, key=lambda name: (name == "finetuned", name))
    commands = {
        name: arguments_for(root / name.rstrip("+"), *plans[name], base=FEW_UPDATES if name in small else TINY)
        for name in order
    }
    (root / "plan.json").write_text(json.dumps(commands))
    done = torchrun(2, root, Path(__file__).with_name("commands_on_ranks.py"), root / "plan.json")
    assert done.code == 0, done.err
    codes = json.loads((root / "codes.json").read_text())

    def results(name, code=0):
        assert codes[name] == [code, code], done.err
        return Results(root / name.rstrip("+"))

    return results


def test_strategies_resume_skip_and_stop_on_all_ranks_together(on_two_ranks, train, tmp_path):
    for name in [*SYNCHRONOUS, "bmuf", "masters", "release"]:
        resumed, unbroken = on_two_ranks(f"{name}+"), on_two_ranks(f"{name}-unbroken")
        assert "at update 4" in (resumed.folder / "train.log").read_text()
        assert_same_state(resumed, unbroken)
        assert resumed.rows[-1] == unbroken.rows[-1]

    for comm in SYNCHRONOUS:
        overflowed = on_two_ranks(f"{comm}-overflow")
        assert overflowed.column("skipped") == [False, True, False, False, False, False, False]
        assert overflowed.column("loss_scale") == [2**15] * 2 + [2**14] * 5
    apart = on_two_ranks("bmuf-overflow")
    assert (apart.summary["updates"], apart.summary["skipped"]) == (6, 1)
    assert [own["scaler"]["scale"] for own in (apart.checkpoint, *apart.checkpoint["other_ranks"])] == [2**15, 2**14]

    exact = train("dataset.batch_size=8")
    for comm in SYNCHRONOUS:
        error = abs(on_two_ranks(f"{comm}-wire").rows[0]["grad_norm"] / exact.rows[0]["grad_norm"] - 1)
        assert 1e-6 < error < 4e-3

    assert on_two_ranks("refused", code=1).summary["status"] == "refused"
    assert on_two_ranks("diverged", code=1).summary["status"] == "diverged"
    assert on_two_ranks("signal", code=143).checkpoint["progress"]["updates"] == 3

    source, finetuned = on_two_ranks("flat+").checkpoint, on_two_ranks("finetuned").checkpoint
    torch.testing.assert_close(finetuned["full_precision"], source["full_precision"], rtol=0, atol=0)

    sharded = Results(shutil.copytree(on_two_ranks("fsdp+").folder, tmp_path / "sharded"))
    before = sharded.checkpoint
    alone = train(*NARROW, CONSTANT, "optimization.max_update=7", into=sharded.folder)
    assert alone.rows[-1]["update"] == 7 and alone.checkpoint["progress"]["samples"] == 6 * 8 + 4
    assert alone.summary["valid_loss"] < before["progress"]["valid_loss"]
    assert "BMUF on 2 ranks" in train(*BMUF[3:], into=on_two_ranks("bmuf+").folder, code=1).err


def test_sharding_goes_with_other_layouts_and_released_checkpoints(on_two_ranks):
    assert "shards" in on_two_ranks("fsdp+").checkpoint and "shards" not in on_two_ranks("flat+").checkpoint
    unbroken = on_two_ranks("fsdp-unbroken")
    assert_same_state(on_two_ranks("fsdp-regrouped+"), unbroken)
    exact = unbroken.checkpoint["full_precision"]
    torch.testing.assert_close(on_two_ranks("fsdp-finetuned").checkpoint["model"], exact, rtol=0, atol=0)
    assert on_two_ranks("released").column("loss") == pytest.approx(stored.LOSSES, rel=2e-3)


def test_every_strategy_takes_fp32_modules_and_sums_many_batches_exactly(on_two_ranks):
    expected = on_two_ranks("flat-convnet").column("grad_norm")
    for comm in SYNCHRONOUS:
        assert on_two_ranks(f"{comm}-convnet").column("grad_norm") == pytest.approx(expected, rel=0.02)
        for name in "many", "fp32":
            assert on_two_ranks(f"{comm}-{name}").rows[0]["grad_norm"] == pytest.approx(0.7 * 2**0.5, rel=0.005)
    assert_same_state(on_two_ranks("fsdp-recomputed"), on_two_ranks("fsdp-convnet"))
    assert "cannot keep head.bias in fp32" in on_two_ranks("fsdp-mixed", code=1).summary["reason"]


def test_gradients_are_freed_early_only_where_the_ranks_allow_it(on_two_ranks, train):
    for comm in "flat", "ddp":
        assert f"before comm={comm} could average it" in on_two_ranks(f"{comm}-int8", code=1).summary["reason"]
    assert on_two_ranks("fsdp-int8").rows[0]["grad_norm"] == pytest.approx(0.7 * 2**0.5, rel=0.02)
    assert on_two_ranks("bmuf-release").summary["bytes_per_param"] == 12
    sharded, alone = on_two_ranks("fsdp-averaged"), train("dataset.batch_size=8", "optimizer.ema_decay=0.5")
    for key in "valid_loss", "valid_loss_averaged":
        assert sharded.summary[key] == pytest.approx(alone.summary[key], rel=1e-5)


def test_muon_matches_one_process_under_every_strategy(on_two_ranks, train):
    alone = train(*MUON, "dataset.batch_size=8").checkpoint["model"]
    for comm in SYNCHRONOUS:
        torch.testing.assert_close(on_two_ranks(f"{comm}-muon").checkpoint["model"], alone, rtol=1e-4, atol=1e-5)


def test_a_refusal_on_another_rank_is_printed_and_ends_a_sweep(tmp_path):
    arguments = arguments_for(tmp_path, "-m", "common.seed=1,2", *mishap("refuse", 2, rank=1))
    done = torchrun(2, tmp_path, TRAIN_PY, "--multirun", *arguments[1:])
    assert done.code != 0 and "[rank 1] Refused: a bad sample" in done.err
    assert not done.job(1).folder.exists()


def test_a_bug_on_one_rank_ends_a_sweep(tmp_path):
    arguments = arguments_for(tmp_path, "-m", "common.seed=1,2", *mishap("raise", 2, rank=1))
    done = torchrun(2, tmp_path, TRAIN_PY, "--multirun", *arguments[1:])
    assert done.code != 0 and "RuntimeError: a bug in the task" in done.err
    assert done.job(0).folder.exists() and not done.job(1).folder.exists()


def test_a_dying_rank_ends_the_job_with_an_error_and_its_checkpoint_resumes(train, tmp_path):
    settings = ("checkpoint.save_interval_updates=2", "optimizer.adam_eps=1e-5")
    folder = tmp_path / "shared"
    assert torchrun(2, tmp_path, TRAIN_PY, *arguments_for(folder, *settings, *mishap("SIGKILL", 4, rank=1))).code != 0
    assert Results(folder).summary["status"] == "interrupted"
    assert Results(folder).checkpoint["progress"]["updates"] == 2
    resumed, unbroken = train(*settings, "dataset.batch_size=8", into=folder), train(*settings, "dataset.batch_size=8")
    assert resumed.column("update") == [1, 2, 3, 4, 5, 6]
    torch.testing.assert_close(resumed.checkpoint["model"], unbroken.checkpoint["model"], rtol=1e-5, atol=1e-6)
