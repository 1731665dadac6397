"""Every release must resume these checkpoints. Never write them anew."""

import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).with_name("checkpoint_v1.pt")  # at update 4
STORED_SHARDS = Path(__file__).with_name("checkpoint_v2")  # the same state, saved by two ranks
TEXT = "".join(f"{number} times {number} is {number * number}.\n" for number in range(60))
SETTINGS = (
    "task.data=squares.txt",
    "task.dim=8",
    "task.heads=2",
    "precision=bf16",
    "scaler=dynamic",
    "scaler.scale_window=3",
    "lr_scheduler=constant",
    "optimization.lr=0.03",
    "optimization.clip_norm=1",
)
# Of updates 5 to 8, in the run that saved it.
LOSSES = [4.2116, 3.8461, 3.4732, 3.2477]


def lay_out(working_folder, run_folder, stored):
    (working_folder / "squares.txt").write_text(TEXT)
    if stored.is_dir():
        shutil.copytree(stored, run_folder)
    else:
        run_folder.mkdir()
        shutil.copy(stored, run_folder / "checkpoint_last.pt")


@pytest.mark.parametrize("stored", [STORED, STORED_SHARDS], ids=["version 1", "version 2"])
def test_a_stored_checkpoint_resumes(train, tmp_path, stored):
    lay_out(tmp_path, tmp_path / "run", stored)
    run = train(*SETTINGS, "optimization.max_update=8", into=tmp_path / "run")
    assert run.column("update") == [5, 6, 7, 8]
    assert run.column("loss_scale") == [2**17, 2**17, 2**18, 2**18]
    assert run.column("loss") == pytest.approx(LOSSES, rel=1e-3)
