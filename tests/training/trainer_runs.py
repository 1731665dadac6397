"""Runs the trainer through its command line, and reads what it leaves."""

import json
import logging
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from halfstep.training.checkpoint.store import Checkpoint
from halfstep.training.cli import main

TRAIN_PY = Path(__file__).parents[2] / "train.py"
DOCS = TRAIN_PY.parent / "docs"
TORCHRUN_SECONDS = 240
PLUGINS = Path(__file__).with_name("downstream_plugins.py")
USER_DIR = f"common.user_dir={PLUGINS}"
TINY = (
    "task.layers=1",
    "task.dim=32",
    "task.context=16",
    "dataset.batch_size=4",
    "dataset.max_valid_samples=12",
    "optimization.max_update=6",
    "lr_scheduler.warmup_updates=2",
    "common.device=cpu",
)
# For the tasks that have none of the language model's keys.
FEW_UPDATES = (USER_DIR, *TINY[3:])
THREE_BYTES = (
    "optimizer=adamw",
    "precision=bf16",
    "optimizer.moments=int4",
    "optimizer.second_moment=factored",
    "optimizer.weights=split4",
    "optimizer.gradients=release",
)
OFFLOADED = ("optimizer.offload=true", "optimizer.offload_buffer_mb=0.01", "optimizer.ema_decay=0.5")


@dataclass
class Results:
    folder: Path
    code: int = 0
    out: str = ""
    err: str = ""

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def rows(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def checkpoint_path(self):
        return self.folder / "checkpoint_last.pt"

    @property
    def checkpoint(self):
        """With whole tensors, also where they are in shards."""
        contents = torch.load(self.checkpoint_path, weights_only=True)
        if "shards" in contents:
            fetch, state = Checkpoint(self.checkpoint_path).fetch, contents["optimizer"]["state"]
            state.update({key: fetch(f"optimizer.state.{key}", entry, {}) for key, entry in state.items()})
            for name in contents.keys() & {"model", "full_precision", "averaged"}:
                contents[name] = fetch(name, contents[name], {})
        return contents

    def column(self, key):
        return [row[key] for row in self.rows]

    def job(self, number):
        return Results(self.folder / str(number))


def arguments_for(folder, *settings, base=TINY):
    """A later setting replaces an earlier one with the same key."""
    flags = [setting for setting in settings if setting.startswith("-")]
    place = f"hydra.{'sweep' if '-m' in flags else 'run'}.dir={folder}"
    overrides = {each.partition("=")[0]: each for each in (place, *base, *settings) if each not in flags}
    return [*flags, *overrides.values()]


def block(page, language, containing=""):
    """The first such code block of a page of the manual."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    return next(text for text in blocks if containing in text)


def mishap(kind, *at, rank=0):
    """The settings that make the training batches numbered `at` go wrong."""
    return USER_DIR, "task=mishap", f"task.mishap={kind}", f"task.at={list(at)}", f"task.rank={rank}"


def run_main(arguments):
    """The exit code of the command, run in this process."""
    root = logging.getLogger()
    with (
        mock.patch.object(sys, "argv", ["train.py", *arguments]),
        mock.patch.multiple(root, handlers=[], level=root.level),  # Hydra sets up logging for good
        # Hydra would compose the config once more only to read hydra.mode, which takes a third of a tiny run.
        mock.patch("hydra._internal.hydra.Hydra.get_mode", return_value=None),
    ):
        try:
            main()
        except SystemExit as stop:
            return stop.code
    return 0


def child_environment(**values):
    return {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **values}


def torchrun(ranks, folder, *arguments):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=child_environment(), **pipes) as process:
        try:
            out, err = process.communicate(timeout=TORCHRUN_SECONDS)
        finally:
            process.terminate()  # torchrun takes its ranks with it
    return Results(folder, process.returncode, out, err)


def run_on_two_ranks(root, plans, other_tasks=()):
    """Many runs by name, all in one start of torchrun. A run whose name ends in "+" continues the one without."""
    commands = {
        name: arguments_for(root / name.rstrip("+"), *settings, base=FEW_UPDATES if name in other_tasks else TINY)
        for name, settings in plans.items()
    }
    (root / "plan.json").write_text(json.dumps(commands))
    done = torchrun(2, root, Path(__file__).with_name("commands_on_ranks.py"), root / "plan.json")
    assert done.code == 0, done.err
    codes = json.loads((root / "codes.json").read_text())

    def results(name, code=0):
        assert codes[name] == [code, code], done.err
        return Results(root / name.rstrip("+"))

    return results


def assert_same_state(ours, theirs):
    """Bit for bit: weights, low bits, moments, step counts, the scaler, BMUF and the position in the data."""
    ours, theirs = ours.checkpoint, theirs.checkpoint
    for own, their in zip([ours, *ours["other_ranks"]], [theirs, *theirs["other_ranks"]], strict=True):
        for key in ("model", "comm"):
            torch.testing.assert_close(own[key], their[key], rtol=0, atol=0)
        torch.testing.assert_close(own["optimizer"]["state"], their["optimizer"]["state"], rtol=0, atol=0)
        assert own["scaler"] == their["scaler"]
    assert {**ours["progress"], "step_time_ms": 0} == {**theirs["progress"], "step_time_ms": 0}
