"""The trainer under torchrun, with gloo on loopback."""

import itertools
import shutil

import pytest
import torch
from trainer_runs import (
    TRAIN_PY,
    USER_DIR,
    Results,
    arguments_for,
    assert_same_state,
    mishap,
    run_on_two_ranks,
    torchrun,
)

pytestmark = pytest.mark.integration

SYNCHRONOUS = ["flat", "ddp", "fsdp"]
# An eps this large keeps Adam from turning the rounding noise of a near-zero gradient into a whole step.
CLIPPED = ("optimization.update_freq=2", "optimization.clip_norm=0.5", "optimizer.adam_eps=1e-5")
NARROW = ("precision=bf16", "optimizer.moments=int8", "task.dim=128", "task.dropout=0.1", "optimization.clip_norm=1")
BMUF = ("comm=bmuf", "comm.warmup_iterations=2", "comm.global_sync_iter=3", "precision=bf16")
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
    root = tmp_path_factory.mktemp("ranks")
    plans = {"refused": ("task.data=missing.txt",), "signal": (*mishap("SIGTERM", 2, rank=1), "common.log_interval=3")}
    resumable = {comm: (f"comm={comm}", *NARROW) for comm in SYNCHRONOUS}
    resumable["bmuf"] = BMUF
    resumable["masters"] = ("comm=fsdp", USER_DIR, "optimizer=stock_adamw", "precision=fp16")
    for name, settings in resumable.items():
        plans[f"{name}-unbroken"] = plans[f"{name}+"] = (*settings, CONSTANT)
        plans[name] = (*settings, CONSTANT, "optimization.max_update=4")
    for comm in [*SYNCHRONOUS, "bmuf"]:
        plans[f"{comm}-overflow"] = (f"comm={comm}", "precision=fp16", *mishap("nan", 2, rank=1))
    for comm in SYNCHRONOUS:
        plans[f"{comm}-wire"] = (f"comm={comm}", "comm.dtype=bf16")
    plans["diverged"] = (*BMUF, *mishap("nan", *range(1, 70), rank=1), "optimization.max_update=70")
    plans["finetuned"] = ("comm=fsdp", *NARROW, f"checkpoint.finetune_from_model={root}/flat", "optimization.lr=0")
    return run_on_two_ranks(root, {name: plans[name] for name in sorted(plans, key=lambda n: (n == "finetuned", n))})


def test_strategies_resume_skip_and_stop_on_all_ranks_together(on_two_ranks, train, tmp_path):
    for name in [*SYNCHRONOUS, "bmuf", "masters"]:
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
