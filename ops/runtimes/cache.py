"""Compiled kernels on disk, shared between processes and safe against kills, damage and other users."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from halfstep.ops.errors import KernelError, warn_once

Build = Callable[[Path], bytes]


def cache_folder() -> Path:
    if os.environ.get("HALFSTEP_CACHE"):
        return Path(os.path.expanduser(os.environ["HALFSTEP_CACHE"]))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "halfstep"


def cached(name: str, inputs: object, suffix: str, build: Build, builder: object = None) -> Path:
    """The file that `builder` made from `inputs`. If there is none, `build(empty folder)` returns its bytes."""
    key = f"{_key(name, inputs)}-{_digest(repr(builder).encode())[:8]}"
    try:
        return _fetch(cache_folder(), key, suffix, build)
    except OSError as error:
        warn_once(
            f"halfstep cannot use its kernel cache {cache_folder()} ({error.strerror or error}), so each process "
            "compiles again. Set HALFSTEP_CACHE to a folder that only you can write."
        )
    try:
        return _fetch(_temporary_folder(), key, suffix, build)
    except OSError as error:
        raise KernelError(f"There is no folder to compile the kernels in: {error}.") from None


def built_by_any(name: str, inputs: object, suffix: str) -> Path | None:
    """A file that is in the cache already, whoever built it from `inputs`. Nothing is written."""
    try:
        folder = _trusted(cache_folder())
        os.listdir(folder)  # glob would hide that it cannot be read
        return _intact(folder, _key(name, inputs), suffix)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        warn_once(f"halfstep cannot use its kernel cache {cache_folder()} ({error.strerror or error}).")
        return None


def _key(name: str, inputs: object) -> str:
    return f"{name}-{_digest(repr(inputs).encode())}"


def _trusted(folder: Path) -> Path:
    folder = folder.resolve()
    for path in (folder, *folder.parents):
        # In a sticky parent such as /tmp, others cannot replace what is ours.
        if _others_can_write(path, sticky_is_safe=path != folder):
            raise PermissionError(f"another user can write to {path}")
    return folder


def _fetch(folder: Path, key: str, suffix: str, build: Build) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = _trusted(folder)
    if found := _intact(folder, key, suffix):
        return found
    # The lock only saves work. What makes a file trustworthy is that its name holds its checksum.
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(NotImplementedError):  # a file system without locks
            stack.enter_context(FileLock(folder / f"{key}.lock"))
            for abandoned in folder.glob(f"{key}.build-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        if found := _intact(folder, key, suffix):
            return found
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=f"{key}.build-", dir=folder)))
        contents = build(scratch)
        finished = scratch / "finished"
        finished.write_bytes(contents)
        finished.chmod(0o755)
        return finished.replace(folder / f"{key}-{_digest(contents)}{suffix}")


def _intact(folder: Path, key: str, suffix: str) -> Path | None:
    for path in sorted(folder.glob(f"{key}-*{suffix}")):
        if path.name.endswith(f"-{_digest(path.read_bytes())}{suffix}") and not _others_can_write(path):
            return path
    return None


def _others_can_write(path: Path, sticky_is_safe: bool = False) -> bool:
    if sys.platform == "win32":
        return False
    status = path.stat()
    if status.st_uid not in (0, os.geteuid()):
        return True
    if sticky_is_safe and status.st_mode & stat.S_ISVTX:
        return False
    return bool(status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)))


def _is_own_group(group_id: int) -> bool:
    """Many systems give each user a group of their own, and make every folder writable by it."""
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()).pw_name, grp.getgrgid(group_id)
    except KeyError:
        return False
    return group.gr_name == user and set(group.gr_mem) <= {user}


@functools.cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="halfstep-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:24]
