import itertools
import math
import os
import subprocess
import sys

import pytest
import torch
from trainer_runs import (
    TRAIN_PY,
    USER_DIR,
    Results,
    arguments_for,
    assert_same_state,
    child_environment,
    mishap,
    run_main,
)

from halfstep.training.loop.batches import Batches
from halfstep.training.settings.config import DatasetConfig
from halfstep.training.tasks.byte_lm import ByteLM

CPU = torch.device("cpu")


def test_a_run_says_what_it_uses_and_leaves_its_records(train):
    run = train("dataset.validate_interval_updates=4")
    assert run.out.splitlines()[0] == "Optimizer adam on the cpu backend, 16.00 bytes per parameter"
    assert run.err == ""
    assert "Finished 6 updates" in (run.folder / "train.log").read_text()
    assert run.column("update") == [1, 2, 3, 4, 5, 6]
    assert run.rows[0].keys() == {"step", "update", "loss", "lr", "grad_norm", "loss_scale", "skipped"}
    assert [row["update"] for row in run.rows if "valid_loss" in row] == [4, 6]
    summary = run.summary
    assert summary.pop("step_time_ms") > 0
    assert summary == {
        "format_version": 1,
        "status": "finished",
        "reason": None,
        "valid_loss": run.rows[-1]["valid_loss"],
        "updates": 6,
        "skipped": 0,
        "backend": "cpu",
        "bytes_per_param": 16,
    }


def test_the_trainer_matches_a_plain_float64_loop_with_accumulation_and_clipping(train):
    run = train("optimizer=adamw", "optimization.update_freq=3", "optimization.clip_norm=0.5", "optimization.lr=3e-3")
    task = ByteLM(layers=1, dim=32, context=16)
    model = task.build_model()
    model.load_state_dict(train("optimization.lr=0").checkpoint["model"])
    model.double()
    batches = Batches(task, DatasetConfig(batch_size=12, max_valid_samples=12), seed=1, device=CPU)
    optimizer = torch.optim.AdamW(model.parameters())
    rates = [1.5e-3, 3e-3, *(3e-3 * (1 + math.cos(math.pi * index / 4)) / 2 for index in range(4))]
    for index, (row, lr) in enumerate(zip(run.rows, rates, strict=True)):
        optimizer.zero_grad()
        loss = task.loss(model, batches.train(12 * index))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        assert norm > 0.5
        assert (row["loss"], row["grad_norm"], row["lr"]) == pytest.approx((loss.item(), norm, lr), rel=1e-5)
    ((held_out, _),) = batches.valid(0, 1)
    assert run.summary["valid_loss"] == pytest.approx(task.loss(model, held_out).item(), rel=1e-6)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["lr_scheduler=constant"], [0.5, 1, 1, 1, 1, 1]),
        (["lr_scheduler=inverse_sqrt"], [0.5, 1, *(math.sqrt(2 / update) for update in range(3, 7))]),
        (["lr_scheduler=wsd", "lr_scheduler.decay_fraction=0.5"], [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (
            ["lr_scheduler=wsd", "lr_scheduler.decay_fraction=1", "lr_scheduler.min_lr=5e-4"],
            [0.5, 1, 0.9, 0.8, 0.7, 0.6],
        ),
        ([USER_DIR, "lr_scheduler=halving"], [0.5, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16]),
        (["lr_scheduler.min_lr=5e-4"], [0.5, 1, 1, 0.92678, 0.75, 0.57322]),
    ],
)
def test_schedules(train, settings, expected):
    run = train(*settings, "optimization.lr=1e-3", "common.log_interval=4")
    assert run.column("lr") == pytest.approx([1e-3 * share for share in expected], rel=1e-5)


def test_a_schedule_that_gives_a_negative_rate_is_refused(train):
    message = train(USER_DIR, "lr_scheduler=halving", "lr_scheduler.factor=-1", code=1).err
    assert "lr_scheduler=halving gave -0.001 for update 3" in message


def test_a_list_of_rates_gives_one_to_each_epoch(train, tmp_path):
    (tmp_path / "text").write_text("x" * (9 * 16))  # eight samples to train on: two updates
    settings = ("lr_scheduler=constant", "lr_scheduler.warmup_updates=0", "optimization.lr=[0.01,0.002]")
    assert train("task.data=text", *settings).column("lr") == [0.01, 0.01, 0.002, 0.002, 0.002, 0.002]


def test_a_skipped_step_changes_no_weight_and_does_not_advance_the_schedule(train):
    clean, skipping = train(), train(*mishap("nan", 2, 3, 8))
    assert skipping.column("skipped") == [False, True, True, False, False, False, False, True, False]
    assert skipping.column("update") == [1, 2, 2, 2, 3, 4, 5, 6, 6]
    assert [row["lr"] for row in skipping.rows if not row["skipped"]] == clean.column("lr")
    assert (skipping.summary["updates"], skipping.summary["skipped"]) == (6, 3)
    assert {int(state["step"]) for state in skipping.checkpoint["optimizer"]["state"].values()} == {6}
    assert skipping.summary["valid_loss"] == pytest.approx(clean.summary["valid_loss"], rel=0.01)


def test_how_often_it_logs_validates_and_saves_changes_no_result(train):
    settings = (*mishap("nan", 3), "task.dropout=0.1", "precision=bf16")
    often = ("common.log_interval=1", "dataset.validate_interval_updates=2", "checkpoint.save_interval_updates=3")
    assert_same_state(train(*settings), train(*settings, *often))


def test_the_seed_changes_the_result(train):
    assert train().summary["valid_loss"] != train("common.seed=2").summary["valid_loss"]


def test_endless_overflow_ends_the_run_and_keeps_the_last_good_checkpoint(train):
    run = train(*mishap("nan", *range(4, 60)), "checkpoint.save_interval_updates=2", code=1)
    assert run.summary["status"] == "diverged"
    assert (run.summary["updates"], run.summary["skipped"], run.summary["valid_loss"]) == (3, 50, None)
    assert "'positions'" in run.err and "Traceback" not in run.err
    assert run.checkpoint["progress"]["updates"] == 2


def test_lamb_keeps_its_own_clip_norm_unless_the_run_sets_one(train):
    def clip_norm(*settings):
        return train("optimizer=lamb", *settings).checkpoint["optimizer"]["param_groups"][0]["max_grad_norm"]

    assert (clip_norm(), clip_norm("optimization.clip_norm=0")) == (1, 0)


def test_every_epoch_has_every_sample_once_and_ranks_share_the_held_out_ones(tmp_path):
    (tmp_path / "text").write_text("".join(f"{number:03} " for number in range(20)))
    task = ByteLM(data=str(tmp_path / "text"), context=4, valid_fraction=0.25)
    batches = Batches(task, DatasetConfig(batch_size=3), seed=1, device=CPU)

    def numbers(batch):
        return [int(bytes(sample[:3].tolist())) for sample in batch]

    stream = list(itertools.chain.from_iterable(numbers(batches.train(start)) for start in range(0, 30, 3)))
    assert sorted(stream[:15]) == sorted(stream[15:]) == list(range(15))
    assert stream[:15] != stream[15:]
    shares = [list(batches.valid(rank, 3)) for rank in range(3)]
    assert [len(share) for share in shares] == [1, 1, 1]
    assert [n for ((batch, weight),) in shares for n in numbers(batch)[:weight]] == [15, 16, 17, 18, 19]


def test_the_model_cannot_see_the_bytes_that_it_predicts():
    model, tokens = ByteLM(layers=2, dim=16, context=8).build_model(), torch.arange(8)[None]
    edited = tokens.clone()
    edited[0, 5] = 99
    changed = (model(tokens) != model(edited)).any(-1)
    assert changed.tolist() == [[False] * 5 + [True] * 3]


def test_tensorboard_gets_the_rows_of_the_metrics_file(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train("common.tensorboard=true")
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == run.column("update")
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(run.column("loss"))
    assert events.Scalars("valid_loss")[-1].value == pytest.approx(run.summary["valid_loss"])


def test_a_terminal_gets_a_progress_bar_in_place_of_lines(train, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda stream: True)
    run = train()
    assert "6/6" in run.err and "loss" in run.err
    assert "update 6: loss" not in run.out
    assert train("common.no_progress_bar=true").err == ""


def test_runs_that_start_within_a_second_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(3):
        assert run_main(arguments_for("", "optimization.max_update=1")[1:]) == 0
    assert len(list(tmp_path.glob("outputs/*/*/summary.json"))) == 3


def test_without_a_compiler_it_trains_with_one_warning(tmp_path, train):
    environment = child_environment(PATH=os.path.dirname(sys.executable), CXX="", HALFSTEP_CACHE=str(tmp_path / "c"))
    command = [sys.executable, TRAIN_PY, *arguments_for(tmp_path / "plain")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (warning,) = done.stderr.splitlines()
    assert "No C++ compiler" in warning and "apt install g++" in warning
    summary = Results(tmp_path / "plain").summary
    assert summary["backend"] == "portable"
    assert summary["valid_loss"] == pytest.approx(train().summary["valid_loss"], rel=1e-6)
