"""A virtual GPU: `cuda` tensors in host memory, and an interpreter for the machine code that NVRTC makes.

Run anything on it with tests/virtual_gpu/python in place of python:

    tests/virtual_gpu/python script.py
    tests/virtual_gpu/python -m halfstep.check --kernels-only
    tests/virtual_gpu/python -m pytest -m cuda -k NAME    # the tests for a real GPU; those that need one are skipped
    python benchmarks/instructions.py --help              # instructions for each element, by opcode or by line
    pytest -m virtual_gpu                                 # the tests of the machine code, which start it themselves

The wrapper is `python -m virtual_gpu` with tests/ on PYTHONPATH. Or a program can call `install()` itself, before its
first backward pass. cuda:0 is an sm_90 and cuda:1 an sm_80; VIRTUAL_GPUS=80 or VIRTUAL_GPUS=90,90 chooses others.

    with virtual_gpu.recording() as launches:
        optimizer.step()
    [(launch.kernel.name, launch.kernel.registers, launch.instructions) for launch in launches]

    with virtual_gpu.counting() as counts:
        optimizer.step()
    counts.to_device, counts.to_host, counts.syncs, counts.peak

An access that is not ordered after a conflicting one on another stream raises a RuntimeError that begins with "Race".
A misaligned access, one outside its allocation, or an address of another device raises KernelFault. An instruction
that opcodes.py lacks raises UnknownInstruction. docs/contributing/testing.md says what it can and cannot show.

It needs Linux, g++, a build of torch without CUDA, and the extra `virtual-gpu`. The first start compiles for a minute.
"""

import contextlib
import importlib.metadata
import os

from virtual_gpu.counters import counting, pinned_bytes, pinning_limit
from virtual_gpu.errors import KernelFault, NeedsRealGpu, UnknownInstruction

__all__ = [
    "KernelFault",
    "NeedsRealGpu",
    "UnknownInstruction",
    "architectures",
    "counting",
    "install",
    "obstacle",
    "pinned_bytes",
    "pinning_limit",
    "recording",
]

architectures = []  # of cuda:0, cuda:1 and so on; empty until `install`
_records = []


def obstacle():
    """Why the virtual GPU cannot run here, or None."""
    import torch

    if torch.version.cuda or torch.version.hip:
        return "it needs a build of torch without CUDA"
    for package in "cuda-bindings", "nvidia-cuda-cuobjdump", "nvidia-cuda-nvdisasm":
        try:
            importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            return f"it needs {package}, from the extra virtual-gpu"
    return None


def install():
    """Gives this process its GPUs, for good."""
    if architectures:
        return
    if reason := obstacle():
        raise RuntimeError(f"The virtual GPU cannot start: {reason}.")
    chosen = os.environ.get("VIRTUAL_GPUS", "90,80")
    if not set(chosen.split(",")) <= {"80", "90"}:
        raise ValueError(f"VIRTUAL_GPUS must list 80 or 90 for each GPU, with commas between, but it is {chosen!r}.")

    from virtual_gpu import device, driver, native

    os.environ["USE_HUB_KERNELS"] = "NO"  # or transformers would download kernels that only hardware can run
    native.core()
    architectures.extend(map(int, chosen.split(",")))
    device.install(architectures)
    driver.install(architectures, _records)


@contextlib.contextmanager
def recording():
    """A list that receives an `interpreter.Launch` for each kernel that runs."""
    _records.append([])
    try:
        yield _records[-1]
    finally:
        _records.pop()
