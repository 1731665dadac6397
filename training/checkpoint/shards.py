"""A folder of tensors in torch.distributed.checkpoint's format, with checksums. Each rank handles only its parts."""

from __future__ import annotations

import os
import re
import secrets
import shutil
import warnings
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.integrations.saving.distributed import INDEX, read_index
from halfstep.integrations.saving.reading import describe_failure, reading, regular_file
from halfstep.training import ranks

_PARTIAL = ".shards.partial"
_FOLDER = re.compile(r"shards-\d+-[0-9a-f]{8}")


def write_shards(directory: Path, tensors: dict[str, Tensor], update: int) -> dict[str, Any]:
    """Every rank calls this. Returns what a checkpoint must keep to read them: a new folder's name, and checksums."""
    partial, first = directory / _PARTIAL, ranks.rank() == 0
    name = ranks.gather(f"shards-{update}-{secrets.token_hex(4)}")[0]
    try:
        with ranks.failing_together():
            if first:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
        _save(tensors, partial)
        with ranks.failing_together():
            own = [*partial.glob(f"__{ranks.rank()}_*.distcp"), *([partial / INDEX] if first else [])]
            checksums = {file.name: _checksum(file) for file in own}
        checksums = {file: value for theirs in ranks.gather(checksums) for file, value in theirs.items()}
        with ranks.failing_together():
            if first:
                if unseen := [file for file in checksums if not (partial / file).exists()]:
                    raise ConfigError(f"Rank 0 cannot see {partial / unseen[0]}. Save to a shared file system.")
                _sync(partial)
                partial.rename(directory / name)
                _sync(directory)
    except (OSError, ConfigError):
        if first:
            shutil.rmtree(partial, ignore_errors=True)
        raise
    return {"folder": name, "checksums": checksums}


def remove_shards(directory: Path, needed: Collection[str]) -> None:
    """Removes every folder that a save has made there, but the `needed` ones."""
    _sync(directory)  # the checkpoint that replaces them must outlive a power cut
    for folder in directory.glob("*shards*"):
        if folder.name == _PARTIAL or (_FOLDER.fullmatch(folder.name) and folder.name not in needed):
            shutil.rmtree(folder, ignore_errors=True)


class ShardReader:
    """Makes no collective call. Each rank checks only some of the files, so use it inside `ranks.failing_together`."""

    def __init__(self, checkpoint: Path, record: dict[str, Any]) -> None:
        self._checkpoint = checkpoint
        self.folder = checkpoint.resolve().parent / Path(record["folder"]).name
        if not self.folder.is_dir():
            raise ConfigError(
                f"The checkpoint {checkpoint} keeps its tensors in the folder {self.folder.name}, which is not "
                "beside it. Copy the two together."
            )
        with reading(checkpoint):
            for name in {INDEX, *sorted(record["checksums"])[ranks.rank() :: ranks.count()]}:
                if _checksum(regular_file(self.folder / Path(name).name)) != record["checksums"][name]:
                    raise ValueError(f"{self.folder.name}/{name} fails its checksum")
            self._index = read_index(self.folder)
            # torch would unpickle anything else without any check.
            if set(map(type, self._index.state_dict_metadata.values())) - {dcp.TensorStorageMetadata}:
                raise ConfigError(f"{self.folder} holds Python objects, which are unsafe to load.")

    def fill(self, tensors: dict[str, Tensor]) -> None:
        try:
            with _quiet_in_one_process():
                dcp.load(tensors, storage_reader=_Reader(self.folder, self._index), no_dist=True)
        except dcp.CheckpointException as error:
            raise ConfigError(f"{self._checkpoint} is damaged ({describe_failure(_first_cause(error))}).") from None


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """torch would record the folder's path, as an object that another Python may not unpickle."""


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path, index: dcp.Metadata) -> None:
        super().__init__(folder)
        self._index = index

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index


def _save(tensors: dict[str, Tensor], folder: Path) -> None:
    # Buffers such as a batch norm's may differ between ranks. Rank 0's are kept, as in a checkpoint of one file.
    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    try:
        with _quiet_in_one_process():
            dcp.save(tensors, storage_writer=_Writer(folder), planner=planner, no_dist=ranks.count() == 1)
    except dcp.CheckpointException as error:  # raised on every rank
        cause = _first_cause(error)
        if isinstance(cause, OSError):
            raise ranks.on_every_rank(OSError(cause.errno, cause.strerror, str(folder))) from None
        raise ranks.on_every_rank(OSError(f"Cannot write {folder}: {cause}")) from None


def _first_cause(error: dcp.CheckpointException) -> BaseException:
    cause, _ = next(iter(error.failures.values()))
    return cause.__context__ if isinstance(cause.__context__, OSError) else cause


@contextmanager
def _quiet_in_one_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            value = zlib.crc32(chunk, value)
    return value


def _sync(directory: Path) -> None:
    with suppress(OSError):  # not every file system can
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
