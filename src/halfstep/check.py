"""halfstep-check: says which backends work on this machine, or compiles the CUDA kernels without a GPU."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from halfstep.errors import ConfigError
from halfstep.ops import backends
from halfstep.ops.errors import KernelError
from halfstep.ops.runtimes import nvrtc
from halfstep.ops.runtimes.cache import cache_folder
from halfstep.ops.runtimes.compiler import find_compiler
from halfstep.ops.runtimes.inspection import inspect_program
from halfstep.ops.runtimes.sources import LISTS, Program, update_program
from halfstep.ops.step.target import Variant
from halfstep.optimizers import LAMB, AdamW, FairseqAdam, JukeboxAdam
from halfstep.optimizers.common.contract import FORMATS, check_optimizer


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="halfstep-check", description="Checks each backend against float64.")
    parser.add_argument(
        "--cuda-arch",
        nargs="+",
        metavar="sm_XX",
        help="instead, compile the CUDA kernels for these GPUs, list their registers, and fail if any spills",
    )
    architectures = parser.parse_args(arguments).cuda_arch
    try:
        results = list(map(_compile_for, architectures)) if architectures else _check_machine()
    except (KernelError, ConfigError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0 if all(results) else 1


def sample_programs() -> Iterator[tuple[str, Program]]:
    """Every rule and every format, with the combinations that need the most registers."""
    yield "norm and copy", LISTS
    native = [(dtype, {"moments": "int8", "weights": "native"}) for dtype in (torch.bfloat16, torch.float16)]
    widest = (torch.float16, {"moments": "fp32", "weights": "master", "amsgrad": True})
    cases: list[tuple[Any, torch.dtype, Any]] = [(AdamW, *case) for case in (*FORMATS, *native, widest)]
    cases += [(FairseqAdam, torch.bfloat16, {"moments": "int8", "weights": "kahan", "amsgrad": True})]
    cases += [(JukeboxAdam, *FORMATS[1]), (LAMB, *FORMATS[0]), (LAMB, *FORMATS[2]), (LAMB, *FORMATS[4])]
    for cls, dtype, options in cases:
        param = torch.empty(128, 128, dtype=dtype)
        optimizer = cls([param], **options)
        recipe = optimizer._recipe(optimizer.param_groups[0])
        settings = " ".join(f"{name}={value}" for name, value in options.items())
        label = f"{cls.__name__} {str(dtype).removeprefix('torch.')} {settings}"
        yield label, update_program(Variant(recipe.rule, recipe.storage_for(param), dtype))


def _compile_for(architecture: str) -> bool:
    print(f"{architecture}, NVRTC {_nvrtc_version()}\n{'kernel':<14}{'registers':>10}{'spilled':>9}{'local':>7}")
    clean = True
    for label, program in sample_programs():
        for report in inspect_program(program, architecture):
            print(f"{report.name:<14}{report.registers:>10}{report.spilled_bytes:>9}{report.local_bytes:>7}  {label}")
            clean = clean and not (report.spilled_bytes or report.local_bytes)
    print("No spills and no local memory." if clean else "FAILED: a kernel spills or uses local memory.")
    return clean


def _check_machine() -> list[bool]:
    print(f"halfstep {importlib.metadata.version('halfstep')}, torch {torch.__version__}")
    print(f"Python {platform.python_version()} on {platform.platform()}, {torch.get_num_threads()} threads")
    print(f"Kernel cache: {cache_folder()}")
    results = [_check("portable", torch.device("cpu")), _check("cpu", torch.device("cpu"))]
    if not torch.cuda.is_available():
        print(
            f"cuda: unavailable. {'No GPU is visible.' if torch.version.cuda else 'This build of torch has no CUDA.'}"
        )
    return results + [_check("cuda", torch.device("cuda", index)) for index in range(torch.cuda.device_count())]


def _check(backend: str, device: torch.device) -> bool:
    """False only for a backend that is there and does not work."""
    try:
        label = backend if backend == "portable" else f"{backend} ({_describe(device)})"
    except KernelError as error:
        print(f"{backend}: unavailable. {error}")
        return True
    try:
        for optimizer in AdamW, LAMB:
            check_optimizer(optimizer, device, backend="portable" if backend == "portable" else "fused")
    except (AssertionError, RuntimeError) as error:
        print(f"{label}: FAILED. {error}")
        return False
    print(f"{label}: ok. AdamW and LAMB match float64 in {len(FORMATS)} sets of formats.")
    return True


def _describe(device: torch.device) -> str:
    kind = backends.runtime_for(device).kind
    if device.type == "cpu":
        return f"{kind}, {' '.join(find_compiler())}"
    major, minor = torch.cuda.get_device_capability(device)
    driver = nvrtc.call("driver", "cuDriverGetVersion")
    versions = f"driver API {driver // 1000}.{driver % 1000 // 10}, NVRTC {_nvrtc_version()}"
    return (
        f"{device}, {kind}, sm_{major}{minor}, {versions}, cuda-bindings {importlib.metadata.version('cuda-bindings')}"
    )


def _nvrtc_version() -> str:
    return ".".join(map(str, nvrtc.version()))


if __name__ == "__main__":
    sys.exit(main())
