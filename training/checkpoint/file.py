"""Writes a checkpoint so that a crash leaves the previous one, and reads it back with checks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import filelock
import torch

from halfstep.errors import ConfigError
from halfstep.integrations.saving.reading import read_torch_file

#: One file that holds everything.
FORMAT_VERSION = 1
#: The same sections, but the large tensors are in a folder of shards that the file names.
SHARDED_VERSION = 2
LAST_CHECKPOINT = "checkpoint_last.pt"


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
    contents = read_torch_file(path, mmap)
    version = contents.get("format_version") if isinstance(contents, dict) else None
    if not isinstance(version, int):
        raise ConfigError(f"{path} is not a checkpoint of this trainer: it has no format_version.")
    if version not in (FORMAT_VERSION, SHARDED_VERSION):
        raise ConfigError(
            f"The checkpoint {path} has format version {version!s:.20}, and this halfstep reads versions "
            f"{FORMAT_VERSION} and {SHARDED_VERSION}. Upgrade halfstep."
        )
    return contents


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
