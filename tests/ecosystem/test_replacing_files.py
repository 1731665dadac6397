"""A save that is killed at any point leaves the old files or the new ones, and the next save cleans up."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

from halfstep.integrations.saving.replacing import clean_up, replacing_files

OTHERS = dict.fromkeys(["tokenizer.json", "model.bin", "model.fp16.safetensors", "last/model.safetensors"], "kept")
WHOLE = ["config.json", "model.safetensors"]
SHARDED = ["config.json", "model.safetensors.index.json", *(f"model-0000{n}-of-00002.safetensors" for n in (1, 2))]
PIPELINE = ["model_index.json", "unet/config.json", "unet/diffusion_pytorch_model.safetensors"]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def save(folder, names, text):
    with replacing_files(folder) as staging:
        write(staging, dict.fromkeys(names, text))


def visible(folder):
    names = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    return {name: (folder / name).read_text() for name in names if not name.startswith(".")}


@pytest.mark.parametrize(
    ("before", "after"), [([], WHOLE), (WHOLE, SHARDED), (SHARDED, SHARDED), (SHARDED, WHOLE), (PIPELINE, PIPELINE)]
)
def test_at_every_moment_the_folder_shows_one_whole_model(before, after, tmp_path, monkeypatch):
    folder, numbers, moments = tmp_path / "model", itertools.count(), []
    old, new = OTHERS | dict.fromkeys(before, "old"), OTHERS | dict.fromkeys(after, "new")
    write(folder, old)

    def watched(change):
        def call(path, *arguments, **options):
            moments.append(shutil.copytree(folder, tmp_path / str(next(numbers)), symlinks=True))  # as a kill leaves it
            return change(path, *arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for owner, name in (Path, "replace"), (Path, "unlink"), (Path, "symlink_to"), (os, "link"), (os, "rmdir"):
            patch.setattr(owner, name, watched(getattr(owner, name)))
        save(folder, after, "new")

    assert visible(moments[0]) == old and visible(folder) == new
    for moment in [*moments, folder]:
        shown = visible(moment)
        assert shown in (old, new)
        clean_up(moment)
        assert visible(moment) == shown
        assert not [file for file in moment.rglob("*") if file.is_symlink() or file.name.startswith(".")]


@pytest.mark.parametrize("missing", [(Path, "symlink_to"), (os, "link")])
def test_a_file_system_without_links_gets_the_new_files(missing, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    write(tmp_path, OTHERS | dict.fromkeys(WHOLE, "old"))
    monkeypatch.setattr(*missing, refuse)
    save(tmp_path, SHARDED, "new")
    assert visible(tmp_path) == OTHERS | dict.fromkeys(SHARDED, "new")
    assert not list(tmp_path.glob(".*"))
