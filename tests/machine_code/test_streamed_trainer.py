"""train.py with `common.stream_weights`, on the virtual GPU."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

sys.path.append(str(Path(__file__).parents[1] / "training"))
from trainer_runs import THREE_BYTES, TRAIN_PY, Results, arguments_for, assert_same_state, run_main

from halfstep.training.checkpoint import export

pytestmark = [pytest.mark.virtual_gpu, pytest.mark.usefixtures("virtual_gpus")]

SETTINGS = (
    *THREE_BYTES,
    "precision=bf16",
    "task.layers=2",
    "task.dim=128",
    "task.dropout=0.1",
    "common.device=cuda",
    "common.stream_weights=true",
    "common.checkpoint_activations=true",
    "optimization.clip_norm=1",
    "optimization.max_update=16",
    "checkpoint.save_interval_updates=3",
)


def train(folder, *settings):
    try:
        assert run_main(arguments_for(folder, *SETTINGS, *settings)) == 0
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return Results(folder)


def test_a_killed_run_resumes_bit_for_bit_and_can_be_exported(tmp_path):
    killed = Results(tmp_path / "killed")
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [TRAIN_PY.parent / "tests/virtual_gpu/python", TRAIN_PY, *arguments_for(killed.folder, *SETTINGS)]
    with subprocess.Popen(command, env=environment) as child:
        while child.poll() is None and not killed.checkpoint_path.exists():
            time.sleep(0.002)
        child.kill()
    assert child.returncode == -signal.SIGKILL and killed.checkpoint["progress"]["updates"] < 16
    assert_same_state(train(killed.folder), train(tmp_path / "unbroken"))
    export.main([str(killed.checkpoint_path), str(tmp_path / "weights.pt")])
    assert {value.dtype for value in torch.load(tmp_path / "weights.pt").values()} == {torch.float32}
