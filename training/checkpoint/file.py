"""Writes a checkpoint so that a crash leaves the previous one, and reads it back with checks."""

from __future__ import annotations

import os
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import filelock
import torch

from halfstep.errors import ConfigError

#: One file that holds everything.
FORMAT_VERSION = 1
#: The same sections, but the large tensors are in a folder of shards that the file names.
SHARDED_VERSION = 2
LAST_CHECKPOINT = "checkpoint_last.pt"
_FOLDER_ATTRIBUTE = 0x10


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as stream:
            write(stream)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError of its own, raised while handling the real one.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink(missing_ok=True)


def write_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    write_atomically(path, lambda stream: torch.save({"format_version": FORMAT_VERSION, **contents}, stream))


def read_checkpoint(path: Path, mmap: bool = False) -> dict[str, Any]:
    try:
        _check_archive(path)
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (FileNotFoundError, PermissionError) as error:
        raise ConfigError(f"Cannot read the checkpoint {path}: {error.strerror}.") from None
    except pickle.UnpicklingError:
        raise ConfigError(f"The checkpoint {path} holds Python objects, which are unsafe to load.") from None
    except Exception as error:  # a damaged archive fails in a dozen ways
        raise ConfigError(
            f"The checkpoint {path} is damaged ({error}). Restore a copy, or move it away to start anew."
        ) from None
    version = contents.get("format_version") if isinstance(contents, dict) else None
    if not isinstance(version, int):
        raise ConfigError(f"{path} is not a checkpoint of this trainer: it has no format_version.")
    if version not in (FORMAT_VERSION, SHARDED_VERSION):
        raise ConfigError(
            f"The checkpoint {path} has format version {version}, and this halfstep reads versions "
            f"{FORMAT_VERSION} and {SHARDED_VERSION}. Upgrade halfstep."
        )
    return contents


def _check_archive(path: Path) -> None:
    """torch.load ignores the checksums, and trusts the archive's directory, which no checksum covers."""
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            # torch reads nothing from what it takes for a folder, and hands back uninitialised memory.
            is_folder = entry.external_attr & _FOLDER_ATTRIBUTE and not entry.is_dir()
            if is_folder or (entry.compress_type == zipfile.ZIP_STORED and entry.compress_size != entry.file_size):
                raise zipfile.BadZipFile(f"the directory's entry for {entry.filename} is wrong")
        if (damaged := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")


@contextmanager
def claim_directory(directory: Path) -> Iterator[None]:
    """Keeps a second run from saving there. The system frees the lock if this process is killed."""
    lock = filelock.FileLock(directory / ".lock")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise ConfigError(f"Another run is saving to {directory}. Stop it, or change checkpoint.save_dir.") from None
    except NotImplementedError:
        pass  # some cluster file systems have no locks
    except OSError as error:
        raise ConfigError(f"Cannot use {directory} as checkpoint.save_dir: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()
