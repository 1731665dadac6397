"""Builds a shared library with ninja and the system's C++ compiler."""

from __future__ import annotations

import errno
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import ninja

from halfstep.ops.errors import KernelError
from halfstep.ops.runtimes.cache import built_by_any, cached

# No -ffast-math: the kernels rely on NaN, infinities and the order of their sums.
_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-math-errno")
_INSTALL = "Install g++ or clang++ (Debian and Ubuntu: apt install g++), or name yours in CXX"


def split_words(text: str) -> list[str]:
    """As this system's shell would. On Windows a backslash is part of a path, and only double quotes quote."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if sys.platform == "win32":
        words.escape, words.quotes = "", '"'
    return list(words)


def join_words(words: Sequence[str]) -> str:
    """A command for ninja, which gives it to sh, or on Windows straight to CreateProcess."""
    return (subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)).replace("$", "$$")


def find_compiler() -> list[str]:
    named = os.environ.get("CXX", "").strip()
    chosen = [named] if named and shutil.which(named) else _words_of("CXX")  # a path with spaces needs no quotes
    for name, *arguments in [chosen] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if path := shutil.which(name):
            return [os.path.abspath(path), *arguments]
    raise KernelError(f"No C++ compiler was found{f' at CXX={named}' if chosen else ''}. {_INSTALL}.")


def build_library(name: str, files: Mapping[str, str], units: Sequence[str], flags: Sequence[str]) -> Path:
    """Compiles the `units` among `files`, unless the cache has the result. Without a compiler, any one's will do."""
    arguments = [*_FLAGS, *flags, *_words_of("HALFSTEP_CXXFLAGS"), "-I.", *units, "-o", "library.so"]
    libc, libc_version = platform.libc_ver()
    inputs = (files, arguments, sys.platform, platform.machine(), libc)
    try:
        compiler = find_compiler()
    except KernelError:
        if found := built_by_any(name, inputs, ".so"):
            return found
        raise
    installed = os.stat(compiler[0])
    builder = (compiler, installed.st_size, installed.st_mtime_ns, libc_version)
    return cached(name, inputs, ".so", lambda folder: _run_ninja(folder, files, [*compiler, *arguments]), builder)


def _words_of(variable: str) -> list[str]:
    try:
        return split_words(os.environ.get(variable, ""))
    except ValueError as error:
        raise KernelError(f"{variable}={os.environ[variable]} cannot be read: {error}.") from None


def _run_ninja(folder: Path, files: Mapping[str, str], command: list[str]) -> bytes:
    script = f"rule compile\n  command = {join_words(command)}\nbuild library.so: compile\n"
    for name, text in {**files, "build.ninja": script}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    executable = shutil.which("ninja", path=ninja.BIN_DIR) or shutil.which("ninja")
    if executable is None:
        raise KernelError("ninja was not found. Install it with: pip install ninja")
    # A session of its own, so that Ctrl-C reaches only the program, which may want to save first.
    result = subprocess.run(
        [executable, "--quiet"], cwd=folder, capture_output=True, text=True, errors="replace", start_new_session=True
    )
    if result.returncode == 0:
        return (folder / "library.so").read_bytes()
    output = result.stdout + result.stderr
    if os.strerror(errno.ENOSPC) in output:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    errors = [line for line in output.splitlines() if "error" in line] or output.splitlines()[2:]
    details = "".join(f"\n  {line}" for line in errors[:8])
    raise KernelError(f"{command[0]} could not compile the kernels. {_INSTALL}, if it lacks C++17.{details}")
