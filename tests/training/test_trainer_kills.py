"""Real processes and real signals."""

import os
import random
import signal
import time

import pytest
from killable_runs import train_in_child
from trainer_runs import OFFLOADED, THREE_BYTES, Results, arguments_for, assert_same_state

from forking import CONTEXT

pytestmark = pytest.mark.integration

UPDATES = 30
SETTINGS = (
    "precision=bf16",
    "optimizer.moments=int8",
    "task.dim=128",
    "task.dropout=0.1",
    "scaler=jukebox",
    "optimization.clip_norm=1",
    f"optimization.max_update={UPDATES}",
    "common.log_interval=2",
    "checkpoint.save_interval_updates=3",
)


@pytest.fixture
def start():
    children = []

    def start_child(folder, cache, *settings, **options):
        arguments = arguments_for(folder, *SETTINGS, *settings)
        children.append(CONTEXT.Process(target=train_in_child, args=(arguments, cache), kwargs=options))
        children[-1].start()
        return children[-1]

    yield start_child
    for child in children:
        child.kill()
        child.join()


def exit_code(child):
    child.join(120)
    return child.exitcode


def lines_logged(folder):
    path = folder / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def freeze_when(child, condition):
    """Stops the child at a moment when `condition()` holds, however the two processes are scheduled."""
    while child.is_alive():
        if condition():
            os.kill(child.pid, signal.SIGSTOP)
            time.sleep(0.01)
            if condition():
                return
            os.kill(child.pid, signal.SIGCONT)
        time.sleep(0.0005)
    pytest.fail("The run ended before the moment came.")


def test_after_sigkill_at_twenty_moments_each_run_ends_as_an_unbroken_one(start, tmp_path):
    unbroken, warm = Results(tmp_path / "unbroken"), tmp_path / "warm"
    assert exit_code(start(unbroken.folder, warm)) == 0
    generator = random.Random(0)
    moments = ["lists build", "update build"] + ["start"] * 2 + ["save"] * 6 + ["step"] * 10
    for number, moment in enumerate(moments):
        run, rows = Results(tmp_path / f"killed{number}"), generator.randrange(1, UPDATES // 2)
        cache = tmp_path / f"cold{number}" if "build" in moment else warm
        conditions = {
            "lists build": lambda: any(cache.glob("*lists*.build-*/build.ninja")),  # noqa: B023
            "update build": lambda: any(cache.glob("*update*.build-*/build.ninja")),  # noqa: B023
            "start": run.folder.exists,
            "step": lambda: lines_logged(run.folder) >= rows,  # noqa: B023
            "save": lambda: lines_logged(run.folder) >= rows and any(run.folder.glob(".checkpoint*")),  # noqa: B023
        }
        child = start(run.folder, cache)
        freeze_when(child, conditions[moment])
        if moment != "save":
            os.kill(child.pid, signal.SIGCONT)
            time.sleep(generator.uniform(0, 0.03))
        child.kill()
        assert exit_code(child) == -signal.SIGKILL

        saved = run.checkpoint["progress"]["updates"] if run.checkpoint_path.exists() else 0
        resumed = Results(tmp_path / f"resumed{number}") if number % 2 else run
        assert exit_code(start(resumed.folder, cache, f"checkpoint.save_dir={run.folder}")) == 0
        assert_same_state(run, unbroken)
        assert resumed.summary["backend"] == "cpu"
        assert resumed.rows == unbroken.rows[0 if resumed is run else saved :]
        assert not list(run.folder.glob(".checkpoint*"))


def test_a_lean_sharded_run_that_is_killed_while_saving_ends_as_an_unbroken_one(start, tmp_path):
    run, unbroken, cache = Results(tmp_path / "run"), Results(tmp_path / "unbroken"), os.environ["HALFSTEP_CACHE"]
    settings = (*THREE_BYTES, *OFFLOADED, "checkpoint.sharded=true", "optimization.max_update=12")
    assert exit_code(start(unbroken.folder, cache, *settings)) == 0
    child = start(run.folder, cache, *settings)
    freeze_when(child, lambda: len(list(run.folder.glob("shards-*"))) == 2)
    child.kill()
    assert exit_code(child) == -signal.SIGKILL
    assert exit_code(start(run.folder, cache, *settings)) == 0
    assert_same_state(run, unbroken)
    assert run.rows == unbroken.rows and len(list(run.folder.glob("*shards*"))) == 1


def test_a_disk_that_fills_in_the_middle_of_a_save_keeps_the_last_checkpoint(start, tmp_path):
    run, cache = Results(tmp_path / "run"), os.environ["HALFSTEP_CACHE"]
    assert exit_code(start(run.folder, cache, "optimization.max_update=3")) == 0
    saved = run.checkpoint_path.read_bytes()
    assert exit_code(start(run.folder, cache, file_size_limit=len(saved) // 2)) == 1
    assert run.checkpoint_path.read_bytes() == saved and not list(run.folder.glob(".checkpoint*"))
    assert run.summary["status"] == "interrupted"
    assert "File too large" in run.summary["reason"] and str(run.checkpoint_path) in run.summary["reason"]
