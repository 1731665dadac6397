import os
import tracemalloc

import numpy as np
import pytest
import torch
from trainer_runs import assert_same_state

from halfstep.errors import ConfigError
from halfstep.training.loop.batches import Batches
from halfstep.training.loop.shuffling import ComputedOrder
from halfstep.training.settings.config import DatasetConfig
from halfstep.training.tasks.token_lm import TokenLM

IDS = np.random.default_rng(0).integers(0, 300, 401)
CPU = torch.device("cpu")


def llmc_shard(magic, ids):
    return np.array([magic, 1, len(ids), *[0] * 253], "<i4").tobytes() + ids.tobytes()


def samples_in(path, **settings):
    parts = TokenLM(data=str(path), **{"context": 8, "vocab_size": 300, **settings}).load_data()
    return [part[index].tolist() for part in parts for index in range(len(part))]


def test_every_layout_gives_the_same_samples(tmp_path):
    expected = [IDS[start : start + 9].tolist() for start in range(0, 400, 8)]
    IDS.astype("<u2").tofile(tmp_path / "narrow.bin")
    IDS.astype("<u4").tofile(tmp_path / "wide.bin")
    (tmp_path / "gpt2.bin").write_bytes(llmc_shard(20240520, IDS.astype("<u2")))
    (tmp_path / "llama.bin").write_bytes(llmc_shard(20240801, IDS.astype("<u4")))
    np.save(tmp_path / "array.npy", IDS.astype(">i4"))
    (tmp_path / "folder").mkdir()
    for name, ids in ("a.bin", IDS[:201]), ("b.bin", IDS[:0]), ("c.bin", IDS[200:]):
        ids.astype("<u2").tofile(tmp_path / "folder" / name)
    for name in "narrow.bin", "gpt2.bin", "llama.bin", "array.npy", "folder":
        assert samples_in(tmp_path / name) == expected
    assert samples_in(tmp_path / "wide.bin", dtype="uint32") == expected
    assert samples_in(tmp_path / "wide.bin", vocab_size=70000) == expected


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (IDS.astype("<u4").tobytes(), "its ids look wider"),
        (IDS.astype("<u2").tobytes()[:-1], "ends in the middle of a uint16 id"),
        (np.array([*[1] * 5000, 300, *[1] * 20], "<u2").tobytes(), "the id 300 at position 5000"),
        (llmc_shard(20240520, IDS.astype("<u2"))[:-2], "its header promises 401 ids"),
        (b"Plain text, saved by mistake.\n" * 20, "holds text"),
        (b"", "has 0 samples"),
    ],
    ids=["wide", "odd", "large id", "cut shard", "text", "empty"],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, contents, cause):
    (tmp_path / "ids.bin").write_bytes(contents)
    with pytest.raises(ConfigError, match=cause):
        samples_in(tmp_path / "ids.bin")


def test_a_run_on_tokens_learns_and_resumes_exactly(train, tmp_path):
    np.tile(np.arange(280, 300), 60).astype("<u2").tofile(tmp_path / "train.bin")
    np.tile(np.arange(280, 300), 5).astype("<u2").tofile(tmp_path / "valid.bin")
    settings = ("task=token_lm", "task.data=train.bin", "task.vocab_size=300", "lr_scheduler=constant")
    settings += ("task.valid_data=valid.bin", "optimization.lr=0.02", "optimization.max_update=30")
    unbroken = train(*settings)
    assert unbroken.summary["valid_loss"] < 0.5
    assert_same_state(train(*settings, into=train(*settings, "optimization.max_update=11").folder), unbroken)
    assert "in both" in train(*settings, "task.valid_data=train.bin", code=1).err


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 1000])
def test_the_computed_order_has_every_sample_once(size):
    orders = [[ComputedOrder(size, seed, epoch)[at] for at in range(size)] for seed, epoch in [(1, 0), (1, 1), (2, 0)]]
    assert all(sorted(order) == list(range(size)) for order in orders)
    if size == 1000:
        assert np.abs(np.corrcoef([range(size), *orders]) - np.eye(4)).max() < 0.1


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(size):
        path = tmp_path / f"{size}.bin"
        path.touch()
        os.truncate(path, size)
        tracemalloc.start()
        batches = Batches(TokenLM(data=str(path)), DatasetConfig(), seed=1, device=CPU)
        assert batches.train(0).shape == next(batches.valid(0, 1))[0].shape == (16, 65)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        with open("/proc/self/maps") as maps:
            assert path.name not in maps.read()
        return most

    small = peak(10**8)
    assert peak(10**9) < small + 100_000


def test_samples_that_cannot_be_indexed_are_refused():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

        def __len__(self):
            return 5

    for samples in Stream(), iter([1]):
        task = TokenLM(data="unused")
        task.load_data = lambda samples=samples: (samples, [1])
        with pytest.raises(ConfigError, match="not an IterableDataset"):
            Batches(task, DatasetConfig(), seed=1, device=CPU)
