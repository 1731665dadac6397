"""comm=fsdp on a model of 25 million parameters: memory, a kill during a save, and a resume on fewer ranks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from trainer_runs import TRAIN_PY, Results, arguments_for, child_environment, torchrun

pytestmark = pytest.mark.integration

SCRIPT = Path(__file__).with_name("large_models_on_ranks.py")
SETTINGS = ("comm=fsdp", "task.context=4", "dataset.max_valid_samples=4", "lr_scheduler=constant")
# An eps this large keeps Adam from turning the rounding noise of a near-zero gradient into a whole step.
LARGE = ("task.dim=512", "task.layers=8", "optimizer.adam_eps=1e-4")


def command(folder, ranks, updates, size=LARGE):
    settings = (*SETTINGS, *size, f"dataset.batch_size={4 // ranks}", f"optimization.max_update={updates}")
    return arguments_for(folder, *settings)


def plan_for(folder, ranks, measured, **more):
    tiny = command(folder.with_suffix(".tiny"), ranks, 1, size=())
    plan = {"tiny": tiny, "measured": [command(folder, ranks, updates) for updates in measured], **more}
    (path := folder.with_suffix(".json")).write_text(json.dumps(plan))
    return path


def test_four_ranks_each_need_under_half_the_memory_and_survive_a_kill_in_a_save(tmp_path):
    alone, sharded = Results(tmp_path / "alone"), Results(tmp_path / "sharded")
    plan = plan_for(alone.folder, 1, [1, 3])
    subprocess.run([sys.executable, SCRIPT, plan], env=child_environment(), check=True, capture_output=True)
    plan = plan_for(sharded.folder, 4, [1, 2], fatal=command(sharded.folder, 4, 3))
    done = torchrun(4, tmp_path, SCRIPT, plan)
    assert done.code != 0 and any((sharded.folder / ".shards.partial").iterdir()), done.err

    (whole,), parts = (json.loads(run.folder.with_suffix(".peaks").read_text()) for run in (alone, sharded))
    print(f"Peak MiB beyond the interpreter's: {whole >> 20} alone, {[part >> 20 for part in parts]} on four ranks")
    assert max(parts) < whole / 2

    done = torchrun(2, tmp_path, TRAIN_PY, *command(sharded.folder, 2, 3))
    assert done.code == 0 and "at update 2" in done.out, done.err
    assert len(list(sharded.folder.glob("*shards*"))) == 1
    assert sharded.column("loss") == pytest.approx(alone.column("loss"), rel=1e-5)
    torch.testing.assert_close(sharded.checkpoint["model"], alone.checkpoint["model"], rtol=1e-5, atol=1e-6)
