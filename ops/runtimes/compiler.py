"""Builds a shared library with ninja and the system's C++ compiler."""

from __future__ import annotations

import errno
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import ninja

from halfstep.ops.errors import KernelError
from halfstep.ops.runtimes.cache import cached

# No -ffast-math: the kernels rely on NaN, infinities and the order of their sums.
_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-math-errno")
_INSTALL = "Install g++ or clang++ (Debian and Ubuntu: apt install g++), or name yours in CXX"


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name, *arguments in [chosen] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if path := shutil.which(name):
            return [os.path.abspath(path), *arguments]
    raise KernelError(f"No C++ compiler was found{f' at CXX={chosen[0]}' if chosen else ''}. {_INSTALL}.")


def build_library(name: str, files: Mapping[str, str], units: Sequence[str], flags: Sequence[str]) -> Path:
    """Compiles the `units` among `files`, unless the cache has the result."""
    compiler = find_compiler()
    extra = shlex.split(os.environ.get("HALFSTEP_CXXFLAGS", ""))
    command = [*compiler, *_FLAGS, *flags, *extra, "-I.", *units, "-o", "library.so"]
    installed = os.stat(compiler[0])
    inputs = (files, command, installed.st_size, installed.st_mtime_ns, platform.machine(), platform.libc_ver())
    return cached(name, inputs, ".so", lambda folder: _run_ninja(folder, files, command))


def _run_ninja(folder: Path, files: Mapping[str, str], command: list[str]) -> bytes:
    script = f"rule compile\n  command = {shlex.join(command).replace('$', '$$')}\nbuild library.so: compile\n"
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
