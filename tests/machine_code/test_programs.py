"""Whole programs on the virtual GPU: the trainer, halfstep-check and the count of instructions."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import halfstep
from halfstep import check

pytestmark = [pytest.mark.virtual_gpu, pytest.mark.usefixtures("virtual_gpus")]

ROOT = Path(__file__).parents[2]
TINY = ["task.layers=1", "task.dim=64", "task.context=16", "dataset.batch_size=8", "dataset.max_valid_samples=32"]


def run(*arguments):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [ROOT / "tests/virtual_gpu/python", *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def train(folder, *settings):
    """On the default text, which is Python's language reference."""
    schedule = ["optimization.max_update=80", "lr_scheduler.warmup_updates=4", "optimization.lr=0.01"]
    run("train.py", "optimizer=adam", *TINY, *schedule, f"hydra.run.dir={folder}", *settings)
    return json.loads((folder / "summary.json").read_text())


def losses(folder):
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_the_trainer_learns_real_text_on_the_cuda_kernels_as_it_does_on_the_cpu(tmp_path):
    on_gpu = train(tmp_path / "gpu", "precision=bf16")
    on_cpu = train(tmp_path / "cpu", "precision=bf16", "common.device=cpu")
    assert (on_gpu["backend"], on_cpu["backend"]) == ("cuda", "cpu")
    assert on_gpu["valid_loss"] < 0.6 * math.log(256)
    # Training is chaotic at this learning rate, so after some twenty updates the last bits have grown into percents.
    assert losses(tmp_path / "gpu")[:15] == pytest.approx(losses(tmp_path / "cpu")[:15], rel=0.003)


def test_the_trainer_learns_real_text_in_three_bytes(tmp_path):
    """The model is wide enough for a bucket to be stepped during backward. A race would end the run."""
    formats = ["optimizer.moments=int4", "optimizer.second_moment=factored", "optimizer.weights=split4"]
    settings = ["precision=bf16", *formats, "optimizer.gradients=release"]
    summary = train(tmp_path, *settings, "++task.dim=128", "++optimization.lr=0.005")
    assert summary["backend"] == "cuda" and summary["valid_loss"] < 0.6 * math.log(256)


def test_the_trainer_scales_fp16_and_resumes_on_the_second_gpu(tmp_path):
    settings = ["precision=fp16", "common.device=cuda:1"]
    first = train(tmp_path, *settings, "++optimization.max_update=10")
    second = train(tmp_path, *settings)
    assert second["backend"] == "cuda" and second["valid_loss"] < min(first["valid_loss"], 0.6 * math.log(256))


@pytest.mark.timeout(900)  # it compiles some forty kernels
def test_halfstep_check_passes_on_a_gpu(monkeypatch, capsys):
    def on_the_gpu_only(optimizer, device, **options):
        if device.type == "cuda":
            halfstep.check_optimizer(optimizer, device, **options)

    monkeypatch.setattr(check, "check_optimizer", on_the_gpu_only)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert check.main([]) == 0, capsys.readouterr().out
    assert re.findall(r"^(\w+) \(cuda:0.*: ok", capsys.readouterr().out, re.MULTILINE) == ["cuda", "portable"]
    assert check.main(["--kernels-only"]) == 0
    (line,) = capsys.readouterr().out.splitlines()[3:]
    assert "virtual sm_90" in line and "odd addresses and strides" in line


def test_a_step_stays_within_its_instructions_and_registers():
    report = run("benchmarks/instructions.py")
    rows = re.findall(r"^(\w+) +([\d.]+) +(\d+) +(\d+) +(\d+) +([\d.]+) ", report, re.MULTILINE)
    assert len(rows) >= 13, report
    for name, instructions, target, registers, spilled, fp64 in rows:
        assert 10 < float(instructions) <= int(target) and int(registers) <= 80 and spilled == "0", name
        assert float(fp64) < 2, name
