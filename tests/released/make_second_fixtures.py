"""Writes what the second release (7d7dd19) saves. Never write these files again.

With that release installed, and not the working tree:

    python tests/released/make_second_fixtures.py tests/data/second_release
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
from released_runs import plain_objects
from second_release_runs import AFTER, BEFORE, SAVES, SETTINGS, SHARDED, Run, build_model

sys.path.append(str(Path(__file__).parents[1] / "distributed"))


def save(name, layouts, sharded=False):
    """Into the current folder, because a distributed checkpoint records its own path."""
    run, stem = Run(name, sharded=sharded), f"{name}-sharded" if sharded else name
    run.train(BEFORE)
    for layout in layouts:
        if layout == "pickle":
            Path(f"{stem}-pickle").write_bytes(pickle.dumps(run))
        elif layout == "state_dict":
            torch.save(run.checkpoint(layout), f"{stem}-state_dict")
        else:
            dcp.save(run.checkpoint(layout), checkpoint_id=f"{stem}-{layout}")
    saved, exact = run.contents(), Run(name, sharded=sharded, moments="fp32")
    exact.restore(run.checkpoint("state_dict"), "state_dict")
    for each in run, exact:
        each.train(AFTER)
    # Where the run goes with fp32 moments, and how far the release's own moments took it from there.
    expected = {"saved": saved, "scale": run.scaler.get_scale()}
    for key, averaged in ("weights", False), ("averages", True):
        expected[key] = exact.weights(averaged), (run.weights(averaged) - exact.weights(averaged)).abs().sum()
    if not sharded or dist.get_rank() == 0:
        torch.save(expected, f"{stem}.expected")


def save_on_two_ranks(folder):
    os.chdir(folder)
    for name in SHARDED:
        save(name, ["named"], sharded=True)


def main(target):
    from gloo_ranks import run_ranks

    target.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in SETTINGS:
            save(name, [layout for each, layout in SAVES if each == name])
        run_ranks(2, save_on_two_ranks, folder=folder)
        objects = {**plain_objects(), "cast model": build_model(SETTINGS["average"], 0)}
        Path("plain_objects").write_bytes(pickle.dumps(objects))
        os.chdir(target)
        shutil.make_archive("saved", "xztar", folder, owner="root", group="root")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
