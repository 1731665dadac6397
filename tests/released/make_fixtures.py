"""Writes what a release saves. Never write a release's files again; a new release gets new ones.

With that release installed, and not the working tree:

    python tests/released/make_fixtures.py tests/data/released_0.1
"""

import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from released_runs import AFTER, BEFORE, CHECKPOINTS, CHECKPOINTS_OF_TWO_RANKS, SETTINGS, Run, plain_objects

sys.path.append(str(Path(__file__).parents[1] / "distributed"))


def save(name, layout):
    """Into the current folder, because a distributed checkpoint records its own path."""
    run, stem = Run(name, layout), f"{name}-{layout}"
    run.train(BEFORE)
    first = not dist.is_initialized() or dist.get_rank() == 0
    if layout != "pickle":
        dcp.save(run.checkpoint(), checkpoint_id=stem)
    if layout in ("pickle", "bmuf") and first:
        Path(f"{stem}.pickle").write_bytes(pickle.dumps(run))
    expected = {"saved": run.contents()}
    run.train(AFTER)
    expected |= {"weights": run.weights(), "scale": run.scaler.get_scale()}
    if first:
        torch.save(expected, f"{stem}.expected")


def save_on_two_ranks(folder):
    os.chdir(folder)
    for checkpoint in CHECKPOINTS_OF_TWO_RANKS:
        save(*checkpoint)


def main(target):
    from gloo_ranks import run_ranks

    target.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        run_ranks(2, save_on_two_ranks, folder=folder)
        os.chdir(folder)
        for checkpoint in [*CHECKPOINTS, *((name, "pickle") for name in SETTINGS)]:
            save(*checkpoint)
        Path("plain_objects.pickle").write_bytes(pickle.dumps(plain_objects()))
        os.chdir(target)
        shutil.make_archive("saved", "xztar", folder, owner="root", group="root")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
