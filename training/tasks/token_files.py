"""Samples from files of token ids: raw arrays, NumPy's .npy, and the shards that llm.c writes."""

from __future__ import annotations

import bisect
import itertools
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

from halfstep.errors import ConfigError
from halfstep.training.tasks.text import list_files

ID_TYPES: dict[str, np.dtype] = {"uint16": np.dtype("<u2"), "uint32": np.dtype("<u4")}
# llm.c starts a shard with 256 int32: a magic number, a version and the count of tokens.
_LLMC_MAGIC = {20240520: ID_TYPES["uint16"], 20240801: ID_TYPES["uint32"]}
_LLMC_HEADER_BYTES = 1024
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype
    header_bytes: int
    tokens: int

    def read(self, start: int, count: int, vocab_size: int) -> torch.Tensor:
        # Only these ids are mapped, and only for now. A lasting map would keep every page that was read resident.
        window = np.memmap(self.path, self.dtype, "r", self.header_bytes + start * self.dtype.itemsize, (count,))
        ids = np.array(window, dtype=np.int64)
        if (outside := (ids < 0) | (ids >= vocab_size)).any():
            at = outside.argmax()
            raise ConfigError(
                f"{self.path}, read as {self.dtype.name}, has the id {ids[at]} at position {start + at}, and "
                f"task.vocab_size is {vocab_size}. Raise task.vocab_size, or correct task.dtype."
            )
        return torch.from_numpy(ids)


class TokenSamples(Dataset[torch.Tensor]):
    """Runs of `context + 1` ids, from a file or from the files of a folder in name order. None spans two files."""

    def __init__(self, path: str, context: int, vocab_size: int, dtype: str | None) -> None:
        try:
            self._files = [
                _open(file, vocab_size, dtype) for file in list_files(Path(os.path.expanduser(path)).absolute())
            ]
        except OSError as error:
            raise ConfigError(
                f"Cannot read the token file {os.path.abspath(error.filename or path)}: {error.strerror}."
            ) from None
        self.paths = {file.path.resolve() for file in self._files}
        counts = (max(file.tokens - 1, 0) // context for file in self._files)
        self._starts = list(itertools.accumulate(counts, initial=0))
        self._context = context
        self._vocab_size = vocab_size

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> torch.Tensor:
        number = bisect.bisect_right(self._starts, index) - 1
        start = (index - self._starts[number]) * self._context
        return self._files[number].read(start, self._context + 1, self._vocab_size)


def _open(path: Path, vocab_size: int, dtype: str | None) -> TokenFile:
    if path.exists() and not path.is_file():
        raise ConfigError(f"The token file {path} is a pipe or a device, which cannot be read out of order.")
    with path.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        file = _open_npy(path)
    elif int.from_bytes(head[:4], "little") in _LLMC_MAGIC:
        file = _open_llmc(path, head)
    else:
        file = _open_raw(path, head, ID_TYPES[dtype or ("uint16" if vocab_size <= 2**16 else "uint32")])
        if dtype is None:
            _refuse_another_width(file, head)
    if file.tokens:
        file.read(0, min(file.tokens, _HEAD_BYTES), vocab_size)  # most mistakes show at once
    return file


def _open_npy(path: Path) -> TokenFile:
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise ConfigError(f"The token file {path} is not a whole NumPy array of numbers: {error}") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        order = "" if array.flags.c_contiguous else " in Fortran order"
        raise ConfigError(f"The token file {path} holds {array.dtype}{order}. It must hold integers, row by row.")
    return TokenFile(path, array.dtype, array.offset, array.size)


def _open_llmc(path: Path, head: bytes) -> TokenFile:
    dtype, tokens = _LLMC_MAGIC[int.from_bytes(head[:4], "little")], int.from_bytes(head[8:12], "little")
    size = path.stat().st_size
    if size != _LLMC_HEADER_BYTES + tokens * dtype.itemsize:
        raise ConfigError(f"The token file {path} has {size} bytes, but its header promises {tokens} ids. Is it whole?")
    return TokenFile(path, dtype, _LLMC_HEADER_BYTES, tokens)


def _open_raw(path: Path, head: bytes, dtype: np.dtype) -> TokenFile:
    if head and not any(byte < 32 and byte not in b"\t\n\r\f" for byte in head):
        raise ConfigError(f"{path} holds text, not token ids. Tokenise it first, or train on it with task=byte_lm.")
    tokens, spare = divmod(path.stat().st_size, dtype.itemsize)
    if spare:
        raise ConfigError(f"The token file {path} ends in the middle of a {dtype.name} id. Is task.dtype right?")
    return TokenFile(path, dtype, 0, tokens)


def _refuse_another_width(file: TokenFile, head: bytes) -> None:
    """Wide ids read as narrow ones are all in range, with zeros between them, so nothing else would notice."""
    ids = np.frombuffer(head, file.dtype)
    if ids.size >= 16 and ids[0::2].any() and not ids[1::2].any():
        raise ConfigError(
            f"Every second id in {file.path} is 0 when it is read as {file.dtype.name}, so its ids look wider. "
            "Say which it holds, with task.dtype=uint16 or task.dtype=uint32. Wider ids need a .npy file."
        )
