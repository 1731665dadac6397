"""Reads files that may be damaged or hostile. None of their code runs, and any failure is a `ConfigError` of one line.

distributed.py does the same for the folders of `torch.distributed.checkpoint`.
"""

from __future__ import annotations

import json
import pickle
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.integrations.saving.progress import with_progress

_FOLDER_ATTRIBUTE = 0x10
_DEEPEST_NESTING = 50
_LONGEST_CAUSE = 200
_CHUNK_BYTES = 1 << 20


class UnreadObject:
    """Stands in for an object of a class that a file names, where the caller has no use for it."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _UnreadContainer:
    """The same for a kind of dict. torch's safe reader adds items only to the plain kinds."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def _stand_in(name: str) -> Any:
    if name == "collections.deque":
        return list
    return _UnreadContainer if name.lower().endswith("dict") else UnreadObject


@contextmanager
def reading(path: Path, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Blames this file for whatever fails inside, except errors of the kinds in `passing`.

    A damaged file fails in a dozen ways, and so does the code that then finds something else than it expects.
    """
    unchanged: tuple[type[Exception], ...] = (ConfigError, ImportError, *passing)
    try:
        yield
    except unchanged:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise ConfigError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    except Exception as error:
        raise ConfigError(f"{path} is damaged ({describe_failure(error)}).") from None


def describe_failure(error: BaseException) -> str:
    """One short line, however much of a file the error quotes."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, KeyError):
        return f"it lacks {str(error)[:_LONGEST_CAUSE]}"
    return str(error).strip().partition("\n")[0][:_LONGEST_CAUSE] or type(error).__name__


def parse_json(data: bytes, kind: type = dict) -> Any:
    """A JSON object or list, of a depth and with numbers that later code can handle. Else it raises `ValueError`."""
    try:
        contents = json.loads(data)
    except RecursionError as error:
        raise ValueError(describe_failure(error)) from None
    if not isinstance(contents, kind):
        raise ValueError(f"it is not a JSON {'object' if kind is dict else 'list'}")
    check_values(contents)
    return contents


def check_values(value: Any, depth: int = 0) -> None:
    """Raises `ValueError` for absurd nesting, or for a whole number that no float can hold."""
    if depth > _DEEPEST_NESTING:
        raise ValueError("it is nested too deeply")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError("it has a number of over 300 digits")
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            check_values(item, depth + 1)


def read_json(path: Path, kind: type = dict) -> Any:
    with reading(path):
        return parse_json(regular_file(path).read_bytes(), kind)


def read_safetensors(path: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    with reading(path):
        return load_file(regular_file(path))


def read_torch_file(path: Path, mmap: bool = True, skip_objects: bool = False) -> Any:
    """What `torch.save` wrote, on the CPU, once its checksums have passed.

    A file with objects of other classes than torch's is refused. With `skip_objects`, each becomes an `UnreadObject`.
    """
    with reading(path):
        _check_archive(regular_file(path))
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if skip_objects else []
        with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
            return load_plain(path, path, mmap)


def load_plain(source: Path | IO[bytes], path: Path, mmap: bool = False) -> Any:
    """`torch.load` of tensors and plain values alone. `path` is for the message."""
    try:
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:
        raise ConfigError(f"{path} is damaged or holds Python objects, which are unsafe to load.") from None


def regular_file(path: Path) -> Path:
    """Reading a pipe or a device might never end."""
    if path.exists() and not path.is_file():
        raise ConfigError(f"{path} is not a regular file.")
    return path


def _check_archive(path: Path) -> None:
    """torch.load ignores the checksums, and trusts the archive's directory, which no checksum covers."""
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        for entry in entries:
            # torch reads nothing from what it takes for a folder, and hands back uninitialised memory.
            is_folder = entry.external_attr & _FOLDER_ATTRIBUTE and not entry.is_dir()
            if is_folder or (entry.compress_type == zipfile.ZIP_STORED and entry.compress_size != entry.file_size):
                raise zipfile.BadZipFile(f"the directory's entry for {entry.filename} is wrong")
        if not any(entry.CRC for entry in entries):  # torch can be told to write none
            return
        for entry in with_progress(entries, f"Checking {path.name}"):
            try:
                with archive.open(entry) as stream:
                    while stream.read(_CHUNK_BYTES):
                        pass
            except zipfile.BadZipFile:
                raise zipfile.BadZipFile(f"{entry.filename} fails its checksum") from None
