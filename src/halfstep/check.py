"""halfstep-check: says which backends work on this machine, compiles the CUDA kernels, or prints a rule's C++."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.ops import backends
from halfstep.ops.errors import KernelError
from halfstep.ops.formats.gradients import CODED_GRADIENT, plain_gradient
from halfstep.ops.runtimes import nvrtc
from halfstep.ops.runtimes.cache import cache_folder
from halfstep.ops.runtimes.compiler import find_compiler
from halfstep.ops.runtimes.inspection import inspect_program
from halfstep.ops.runtimes.sources import LISTS, Program, update_program
from halfstep.ops.step.slot import stages_of
from halfstep.optimizers import LAMB, SGD, Adafactor, AdamW, FairseqAdam, JukeboxAdam, Lion, Muon
from halfstep.optimizers.contract import FORMATS, check_optimizer
from halfstep.optimizers.gradients.accumulate import adding_stage
from halfstep.optimizers.sources import sources_of
from halfstep.plugins import load_plugins
from halfstep.version import __version__

_CPU = torch.device("cpu")
_DEVICE_FILES = Path("/dev")

Case = tuple[Any, torch.dtype, dict[str, Any]]  # an optimizer's class, the weights' dtype, and its options


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="halfstep-check",
        description="Checks each backend against float64. Fails if one is wrong, or if a GPU is there but unusable.",
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument(
        "--cuda-arch",
        nargs="+",
        type=_architecture,
        metavar="sm_XX",
        help="instead, compile the CUDA kernels for these GPUs, list their registers, and fail if any spills",
    )
    modes.add_argument(
        "--kernels-only",
        action="store_true",
        help="run only the CUDA kernels, briefly and on each of their code paths, as for compute-sanitizer",
    )
    modes.add_argument(
        "--print-source",
        nargs="+",
        metavar=("OPTIMIZER", "KEY=VALUE"),
        help="instead, print the C++ of a registered optimizer's rules, with these of the trainer's optimizer keys",
    )
    parser.add_argument("--user-dir", metavar="PATH", help="the code that registers it, as for common.user_dir")
    parser.add_argument("--version", action="version", version=f"halfstep {__version__}")
    given = parser.parse_args(arguments)
    try:
        if given.print_source:
            load_plugins(given.user_dir)
            print(sources_of(*given.print_source))
            return 0
        results = list(map(_compile_for, given.cuda_arch)) if given.cuda_arch else _check_machine(given.kernels_only)
    except (KernelError, ConfigError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0 if all(results) else 1


def _architecture(name: str) -> str:
    if not re.fullmatch(r"(sm|compute)_[0-9]{2,3}[a-z]?", name):
        raise argparse.ArgumentTypeError(f"{name[:40]!r} is not an architecture such as sm_90")
    return name


def _sample_cases() -> list[Case]:
    """Every rule and every format, with the defaults and the combinations that need the most registers."""
    native = [(dtype, {"moments": "int8", "weights": "native"}) for dtype in (torch.bfloat16, torch.float16)]
    widest = (torch.float16, {"moments": "fp32", "weights": "master", "amsgrad": True})
    defaults: list[tuple[torch.dtype, Any]] = [(torch.bfloat16, {}), (torch.float16, {})]
    cases: list[Any] = [(AdamW, *case) for case in (*FORMATS, *native, widest, *defaults)]
    cases += [(FairseqAdam, torch.bfloat16, {"moments": "int8", "weights": "kahan", "amsgrad": True})]
    cases += [(JukeboxAdam, *FORMATS[1]), (LAMB, *FORMATS[0]), (LAMB, *FORMATS[2]), (LAMB, *FORMATS[4])]
    lean = {"moments": "int4", "weights": "split8"}
    others: list[dict[str, Any]] = [{}, {"gradients": "int8"}, {"gradients": "release"}, {"ema_decay": 0.9}]
    cases += [(AdamW, torch.bfloat16, {**lean, **options}) for options in others]
    three_bytes = {"moments": "int4", "weights": "split4", "second_moment": "factored"}
    cases += [(AdamW, torch.bfloat16, {**three_bytes, **options}) for options in others[:2]]
    cases += [(AdamW, torch.bfloat16, {"second_moment": "factored", "ema_decay": 0.9, "ema_storage": "offset"})]
    manual = {"relative_step": False}
    cases += [
        (Adafactor, torch.bfloat16, {**manual, "weights": "split4"}),
        (Adafactor, torch.float32, {**manual, "beta1": 0.9}),
    ]
    cases += [(SGD, torch.float32, {}), (SGD, torch.bfloat16, {"momentum": 0.9, **FORMATS[2][1]}), (Lion, *FORMATS[1])]
    cases += [(Muon, torch.float32, {"matmul_dtype": "fp32"})]
    cases += [(Muon, torch.bfloat16, {"matmul_dtype": "bf16", **FORMATS[2][1]})]
    cases += [(AdamW, torch.bfloat16, {**three_bytes, "cautious_decay": True})]
    return cases


def _label(case: Case) -> str:
    cls, dtype, options = case
    settings = " ".join(f"{name}={value}" for name, value in options.items())
    return f"{cls.__name__} {str(dtype).removeprefix('torch.')} {settings or 'defaults'}"


def sample_programs() -> Iterator[tuple[str, Program]]:
    yield "norm and copy", LISTS
    for case in _sample_cases():
        cls, dtype, options = case
        param = torch.empty(128, 128, dtype=dtype)
        optimizer = cls([param], lr=1.0, **options)
        recipe, coded = optimizer.recipe_for(optimizer.param_groups[0]), options.get("gradients") == "int8"
        storage = recipe.storage_for(param, CODED_GRADIENT if coded else None)
        for number, stage in enumerate(stages_of(recipe.rule, storage, _CPU)):
            yield _label(case) + ", second stage" * number, update_program(*stage)
    for dtype in torch.bfloat16, torch.float32:
        stage = adding_stage(plain_gradient(dtype))
        yield f"adding {str(dtype).removeprefix('torch.')} to int8 gradients", update_program(*stage)


def _compile_for(architecture: str) -> bool:
    print(f"{architecture}, NVRTC {_nvrtc_version()}\n{'kernel':<14}{'registers':>10}{'spilled':>9}{'local':>7}")
    clean = True
    for label, program in sample_programs():
        for report in inspect_program(program, architecture):
            print(f"{report.name:<14}{report.registers:>10}{report.spilled_bytes:>9}{report.local_bytes:>7}  {label}")
            clean = clean and not (report.spilled_bytes or report.local_bytes)
    print("No spills and no local memory." if clean else "FAILED: a kernel spills or uses local memory.")
    return clean


def _check_machine(kernels_only: bool) -> list[bool]:
    print(f"halfstep {__version__}, torch {torch.__version__}")
    print(f"Python {platform.python_version()} on {platform.platform()}, {torch.get_num_threads()} threads")
    print(f"Kernel cache: {cache_folder()}")
    results = []
    if not kernels_only:
        results += [_report("portable", _keeps_contract, _CPU, "portable"), _check_kernels(_CPU, _keeps_contract)]
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    if not gpus:
        results.append(_explain_missing_cuda(required=kernels_only))
    for gpu in gpus:
        if kernels_only:
            results.append(_check_kernels(gpu, _takes_every_layout, required=True))
        else:
            # AMD's GPUs are also called cuda, and the portable backend is all that they are promised.
            results.append(_check_kernels(gpu, _keeps_contract, _takes_every_layout, required=not torch.version.hip))
            results.append(_report(f"portable ({gpu})", _keeps_contract, gpu, "portable"))
    other = None if kernels_only else torch.accelerator.current_accelerator(check_available=True)
    if other is not None and other.type != "cuda":  # it may lack float64, which the contract needs
        results.append(_report(f"portable ({other})", _takes_every_layout, other, "portable"))
    return results


def _explain_missing_cuda(required: bool) -> bool:
    """False if there is a GPU that torch cannot use, or if there must be one."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not (torch.cuda.device_count() or any(_DEVICE_FILES.glob("nvidia[0-9]*"))):
        reason = "No GPU is visible." if torch.version.cuda else "This build of torch has no CUDA."
        print(f"cuda: {'FAILED' if required else 'unavailable'}. {reason}")
        return not required
    if torch.version.cuda:
        reason = f"torch cannot use it. Check that nvidia-smi works and reports CUDA {torch.version.cuda} or later"
    else:
        reason = "this build of torch has no CUDA. Install one that has"
    print(f"cuda: FAILED. This machine has a GPU, but {reason}. To do without the GPU, set CUDA_VISIBLE_DEVICES=-1.")
    return False


def _check_kernels(device: torch.device, *checks: Callable[[torch.device, str], str], required: bool = False) -> bool:
    try:
        label = f"{device.type} ({_describe(device)})"
    except RuntimeError as error:  # ours, or torch's when a GPU does not start
        print(f"{device}: {'FAILED' if required else 'unavailable'}. {error}")
        return not required
    return _report(label, lambda *arguments: " ".join(check(*arguments) for check in checks), device, "fused")


def _report(label: str, check: Callable[[torch.device, str], str], device: torch.device, backend: str) -> bool:
    try:
        print(f"{label}: ok. {check(device, backend)}")
    except (AssertionError, RuntimeError) as error:
        print(f"{label}: FAILED. {error}")
        return False
    return True


def _keeps_contract(device: torch.device, backend: str) -> str:
    for optimizer in AdamW, LAMB:
        check_optimizer(optimizer, device, backend=backend)
    return f"AdamW and LAMB match float64 in {len(FORMATS)} sets of formats."


def _takes_every_layout(device: torch.device, backend: str) -> str:
    """The bound on the update is wide enough for any format. Each kernel's self-check, which runs too, is tighter."""
    cases = _sample_cases()
    for case in cases:
        cls, dtype, options = case
        starts = _layouts(0, _CPU, dtype)
        common = {"lr": 0.25, "max_grad_norm": 1.0}
        params, references = _layouts(0, device, dtype), [start.double() for start in starts]
        optimizer = cls(_groups(cls, params), backend=backend, **common, **options)
        exact = cls(_groups(cls, references), backend="portable", **common, **_without_formats(options))
        for seed in 1, 2:
            for param, reference, grad in zip(params, references, _layouts(seed, device, dtype), strict=True):
                param.grad, reference.grad = grad, grad.cpu().double()
            optimizer.step()
            exact.step()
            norm, expected = float(optimizer.last_step.grad_norm), float(exact.last_step.grad_norm)
            if not abs(norm / expected - 1) < (1e-3 if options.get("gradients") == "int8" else 2e-6):
                raise AssertionError(f"With {_label(case)}, the gradient norm is {norm}, not {expected}.")
        for param, reference, start in zip(params, references, starts, strict=True):
            error = (optimizer.full_precision(param).cpu() - reference).abs().sum() / (reference - start).abs().sum()
            if not error < 0.1:
                tensor = f"a tensor of shape {tuple(param.shape)} and strides {param.stride()}"
                raise AssertionError(f"With {_label(case)}, the update of {tensor} is off by {error:.0%}.")
    return f"{len(cases)} kinds of step match float64 on whole packs, tails, odd addresses and strides."


def _without_formats(options: dict[str, Any]) -> dict[str, Any]:
    """The options that change a step by more than its rounding."""
    formats = {"moments", "weights", "rounding", *(["gradients"] if options.get("gradients") == "int8" else [])}
    return {name: value for name, value in options.items() if name not in formats}


def _groups(cls: Any, params: list[Tensor]) -> list[dict[str, Any]]:
    """Muon's own kernels take only matrices."""
    if cls is Muon:
        return [{"params": [param], "algorithm": "muon" if param.dim() > 1 else "adamw"} for param in params]
    return [{"params": params}]


def _layouts(seed: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """One tensor for each way in which a kernel walks memory. Each ends where its allocation does."""
    generator = torch.Generator().manual_seed(seed)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    dense = [random(66, 512), random(33, 131), random(77), random(4226)[1:]]
    return [*dense, random(8, 3, 3, 64).permute(0, 3, 1, 2), random(131, 33).t(), random(33, 262)[:, 1::2]]


def _describe(device: torch.device) -> str:
    kind = backends.runtime_for(device).kind
    if device.type == "cpu":
        try:
            return f"{kind}, {' '.join(find_compiler())}"
        except KernelError:
            backends.runtime_for(device).kernel(LISTS, "measure")  # raises unless the cache has it
            return f"{kind}, from the cache"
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
