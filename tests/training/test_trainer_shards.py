"""The two layouts of a checkpoint, in one process. test_trainer_ranks.py has them on several."""

import errno
import os
import pickle
import shutil
import zlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from trainer_runs import USER_DIR, assert_same_state

from halfstep.errors import ConfigError
from halfstep.training.checkpoint import export, shards, store
from halfstep.training.checkpoint.file import read_checkpoint, write_checkpoint

SHARDED = "checkpoint.sharded=true"
NARROW = ("precision=bf16", "lr_scheduler=constant")


def folders_in(run):
    return [path.name for path in run.folder.glob("*shards*")]


@pytest.mark.parametrize("optimizer", [("optimizer.moments=int8",), (USER_DIR, "optimizer=stock_adamw")])
def test_a_run_resumes_exactly_across_the_layouts_and_keeps_only_its_last_shards(train, optimizer):
    settings = (*NARROW, *optimizer)
    run = train(*settings, "optimization.max_update=1")
    train(*settings, SHARDED, "optimization.max_update=4", "checkpoint.save_interval_updates=1", into=run.folder)
    (folder,) = folders_in(run)
    assert folder.startswith("shards-4-") and run.checkpoint_path.stat().st_size < 40_000
    assert_same_state(train(*settings, into=run.folder), train(*settings))
    assert folders_in(run) == []


@pytest.mark.parametrize("layout", [(), (SHARDED,)])
def test_a_save_removes_the_shards_of_killed_saves_but_not_those_of_a_kept_checkpoint(train, layout):
    run = train(*NARROW, SHARDED, "optimization.max_update=1")
    (kept,) = folders_in(run)
    shutil.copy(run.checkpoint_path, run.folder / "best.pt")
    for name in "shards-2-0123abcd", ".shards.partial", "shards-of-mine":
        shutil.copytree(run.folder / kept, run.folder / name)
    train(*NARROW, *layout, "optimization.max_update=2", into=run.folder)
    newest = [torch.load(run.checkpoint_path)["shards"]["folder"]] if layout else []
    assert sorted(folders_in(run)) == sorted([kept, "shards-of-mine", *newest])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_reads_the_shards_and_finetuning_and_export_take_their_low_bits(train, tmp_path):
    whole, sharded = train(*NARROW), train(*NARROW, SHARDED)
    exact = whole.checkpoint["full_precision"]
    loaded = {"model": {"positions": torch.empty(16, 32, dtype=torch.bfloat16)}}
    dcp.load(loaded, checkpoint_id=sharded.folder / folders_in(sharded)[0])
    assert torch.equal(loaded["model"]["positions"], whole.checkpoint["model"]["positions"])
    tuned = train(f"checkpoint.finetune_from_model={sharded.folder}", "optimization.lr=0", "optimization.max_update=1")
    torch.testing.assert_close(tuned.checkpoint["model"], exact, rtol=0, atol=0)
    for source in whole.checkpoint_path, sharded.folder:
        export.main([str(source), str(tmp_path / "weights.pt")])
        torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), exact, rtol=0, atol=0)
    for arguments, cause in [
        (["out.pt", "--averaged"], "no moving average"),
        ([str(whole.checkpoint_path)], "place of"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            export.main([str(whole.folder), *arguments])


@pytest.mark.parametrize("recorded", [{}, {"tied": {"head": "table"}}], ids=["first release", "now"])
def test_export_gives_a_tied_weight_its_low_bits_under_every_name(tmp_path, recorded):
    exact = torch.rand(3, 2)
    model = {"table": exact.bfloat16(), "head": exact.bfloat16(), "frozen": torch.ones(3, 2).bfloat16()}
    sections = {name: [] if name == "other_ranks" else {} for name in store._SECTIONS}
    sections |= {"model": model, "full_precision": {"table": exact}}
    write_checkpoint(tmp_path / "saved.pt", {**sections, **recorded})
    weights = export.weights_of(store.Checkpoint(tmp_path / "saved.pt"))
    torch.testing.assert_close(weights, {"table": exact, "head": exact, "frozen": torch.ones(3, 2)}, rtol=0, atol=0)


class Payload:
    def __reduce__(self):
        return open, ("proof-of-execution", "w")


def test_damaged_missing_or_unsafe_shards_are_refused(train, tmp_path):
    run = train(SHARDED, "optimization.max_update=1")
    folder = run.folder / folders_in(run)[0]
    for file in folder.iterdir():
        good = file.read_bytes()
        file.write_bytes(good[:999] + bytes([good[999] ^ 1]) + good[1000:])
        assert f"{file.name} fails its checksum" in train(into=run.folder, code=1).err
        file.write_bytes(good)

    contents, index = torch.load(run.checkpoint_path), pickle.dumps(Payload())
    (folder / ".metadata").write_bytes(index)
    contents["shards"]["checksums"][".metadata"] = zlib.crc32(index)
    torch.save(contents, run.checkpoint_path)
    assert "unsafe to load" in train(into=run.folder, code=1).err
    assert not (tmp_path / "proof-of-execution").exists()

    folder.rename(tmp_path / "elsewhere")
    assert "Copy the two together" in train(into=run.folder, code=1).err


@pytest.mark.parametrize(("owner", "step"), [(shards._Writer, "write_data"), (store, "write_checkpoint")])
def test_a_full_disk_at_either_stage_keeps_the_last_shards(train, monkeypatch, owner, step):
    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = train(*NARROW, SHARDED, "optimization.max_update=3")
    before = folders_in(run)
    with monkeypatch.context() as patch:
        patch.setattr(owner, step, fail)
        assert "No space left on device" in train(*NARROW, SHARDED, into=run.folder, code=1).err
    assert folders_in(run) == before
    assert train(*NARROW, SHARDED, into=run.folder).column("update") == [1, 2, 3, 4, 5, 6]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mmap", [False, True])
def test_no_flipped_bit_in_a_tensors_headers_loads_other_values(tmp_path, mmap):
    path, weight = tmp_path / "saved.pt", torch.arange(40.0) + 100
    write_checkpoint(path, {"weight": weight})
    good = path.read_bytes()
    local, listed = good.index(b"archive/data/0"), good.rindex(b"archive/data/0")
    refused = 0
    for at in [*range(local - 30, local), *range(listed - 46, listed + 14)]:
        for bit in range(8):
            path.write_bytes(good[:at] + bytes([good[at] ^ 1 << bit]) + good[at + 1 :])
            try:
                assert torch.equal(read_checkpoint(path, mmap)["weight"], weight), (at, bit)
            except ConfigError:
                refused += 1
    assert refused > 300
