"""Every release must resume these checkpoints. Never write them anew."""

import shutil
from pathlib import Path

import pytest
from released.archives import unpacked
from trainer_runs import Results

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

# The second release (7d7dd19) ran each with SETTINGS for 4 updates. Its metrics.jsonl also has updates 5 to 8.
SECOND_RELEASE = {
    "lean": (
        "task.dim=32",
        "optimization.lr=0.003",
        "optimizer=adamw",
        "optimizer.moments=int4",
        "optimizer.weights=split8",
        "optimizer.gradients=release",
        "checkpoint.sharded=true",
    ),
    "muon": ("optimizer=muon", "+optimization.groups.a={match:embedding,lr_scale:0.5}", "optimizer.ema_decay=0.5"),
    "typed_native": ("optimizer=lion", "optimizer.gradients=native", "optimization.update_freq=8"),
}
REGROUPING = ("+optimization.groups.late.match='*_out'",)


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


@pytest.mark.parametrize(("name", "regrouping"), [*((name, ()) for name in SECOND_RELEASE), ("lean", REGROUPING)])
def test_a_run_of_the_second_release_is_finished_under_its_own_command_and_goes_on(
    train, tmp_path, tmp_path_factory, name, regrouping
):
    lay_out(tmp_path, tmp_path / "run", unpacked("second_release", tmp_path_factory, "trainer") / name)
    settings, theirs = (*SETTINGS, *SECOND_RELEASE[name]), Results(tmp_path / "run").rows
    run = train(*settings, "optimization.max_update=4", into=tmp_path / "run")
    assert run.summary["status"] == "finished" and "Changed" not in run.out
    for key in {"valid_loss", "valid_loss_averaged"} & theirs[3].keys():
        assert run.summary[key] == pytest.approx(theirs[3][key], rel=1e-3)
    train(*settings, *regrouping, "optimization.max_update=8", into=run.folder)
    assert len(run.summary["changed"]) == 1 + len(regrouping)
    if "valid_loss_averaged" in theirs[-1]:
        assert run.summary["valid_loss_averaged"] == pytest.approx(theirs[-1]["valid_loss_averaged"], rel=1e-3)
    # 4-bit moments draw their noise anew.
    assert run.column("loss") == pytest.approx([row["loss"] for row in theirs], rel=5e-3 if name == "lean" else 1e-3)
