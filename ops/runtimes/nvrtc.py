"""Compiles the CUDA kernels with NVRTC, which needs neither a toolkit nor a GPU."""

from __future__ import annotations

import functools
import importlib
from dataclasses import dataclass
from typing import Any

from halfstep.ops.errors import KernelError
from halfstep.ops.runtimes.cache import cached
from halfstep.ops.runtimes.sources import Program

# Quotients and roots good to 2 ulps take a third of the instructions, which the narrow formats cannot spare.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--prec-div=false", "--prec-sqrt=false")
_INSTALL = "Install halfstep[cuda12] or halfstep[cuda13], whichever matches torch.version.cuda."


@dataclass(frozen=True)
class Compiled:
    cubin: bytes  # empty for a virtual architecture
    ptx: bytes
    log: str


@functools.cache
def bindings(module: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{module}")
    except ImportError:
        raise KernelError(f"The package cuda-bindings is missing. {_INSTALL}") from None


def call(module: str, function: str, *arguments: Any) -> Any:
    """Calls the driver or NVRTC, checks the status, and returns the results."""
    status, *results = getattr(bindings(module), function)(*arguments)
    if status != 0:
        raise KernelError(f"{function} failed with {status.name}.")
    return results[0] if len(results) == 1 else tuple(results)


def version() -> tuple[int, int]:
    try:
        return call("nvrtc", "nvrtcVersion")
    except KernelError:
        raise
    except (RuntimeError, OSError) as error:
        raise KernelError(f"NVRTC cannot be loaded ({str(error).splitlines()[0]}). {_INSTALL}") from None


def architecture_for(capability: int) -> str:
    """Machine code if NVRTC knows the GPU; else PTX for the newest it knows, which the driver finishes."""
    known = ".".join(map(str, version()))
    older = [number for number in call("nvrtc", "nvrtcGetSupportedArchs") if 70 <= number <= capability]
    if not older:
        raise KernelError(f"The kernels cannot be compiled for sm_{capability} with NVRTC {known}.")
    return f"sm_{capability}" if capability in older else f"compute_{max(older)}"


def compile_program(program: Program, architecture: str, options: tuple[str, ...] = ()) -> Compiled:
    version()
    files, main = program.files(), f"cuda/{program.name}.cu"
    source = files.pop(main).encode()
    texts, names = [text.encode() for text in files.values()], [name.encode() for name in files]
    handle = call("nvrtc", "nvrtcCreateProgram", source, f"{program.name}.cu".encode(), len(files), texts, names)
    try:
        flags = [flag.encode() for flag in (*_OPTIONS, f"--gpu-architecture={architecture}", *options)]
        (status,) = bindings("nvrtc").nvrtcCompileProgram(handle, len(flags), flags)
        log = _output(handle, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != 0:
            raise KernelError(f"NVRTC could not compile {main} for {architecture} ({status.name}):\n{log.strip()}")
        return Compiled(_output(handle, "CUBIN"), _output(handle, "PTX"), log)
    finally:
        call("nvrtc", "nvrtcDestroyProgram", handle)


def cached_image(program: Program, architecture: str) -> bytes:
    """What `cuModuleLoadData` takes."""

    def build(_: object) -> bytes:
        compiled = compile_program(program, architecture)
        return compiled.cubin or compiled.ptx

    inputs = (program.files(), _OPTIONS, version())
    return cached(f"{program.name}-{architecture}", inputs, ".bin", build).read_bytes()


def _output(handle: Any, kind: str) -> bytes:
    buffer = bytearray(call("nvrtc", f"nvrtcGet{kind}Size", handle))
    if buffer:
        call("nvrtc", f"nvrtcGet{kind}", handle, buffer)
    return bytes(buffer)
