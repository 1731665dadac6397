"""The host's time in a clipped step over 300 tensors, which limits a GPU that is faster: python benchmarks/host.py

By default it needs no GPU. The tensors are on the CPU, and a stub in place of the driver only counts the launches. That
leaves out the driver's own time and all work with streams, which --device cuda includes. The time of backward itself is
taken off.

--beside CHECKOUT also times the halfstep of another checkout, in a process of its own, in alternate rounds.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import halfstep
from halfstep.ops import backends
from halfstep.ops.kernels import self_check
from halfstep.ops.runtimes.cuda import CudaRuntime

# A narrow Llama of 33 layers, so that a GPU keeps up with the host, yet its tensors fill as many buckets as a wide one.
_LAYER = [(256,), (256, 256), (64, 256), (64, 256), (256, 256), (256,), (896, 256), (896, 256), (256, 896)]
SHAPES = [(8016, 256), *33 * _LAYER, (256,), (8016, 256)]

CASES = {  # the gradients' mode, and whether the tensors are sharded
    "ordinary": ("native", False),
    "release": ("release", False),
    "int8": ("int8", False),
    "dtensors": ("native", True),
    "dtensors-release": ("release", True),
}


class StubDriver:
    device, kind = torch.device("cpu"), "stub"

    def __init__(self) -> None:
        self.launches: list[str] = []

    def load(self, program: object, name: str) -> str:
        return name

    def launch(self, kernel: str, *_: object) -> None:
        self.launches.append(kernel)

    def is_capturing(self) -> bool:
        return False

    def current_stream(self) -> int:
        return 0

    def record_stream(self, buffers: object) -> None:
        """There are no streams."""


@contextlib.contextmanager
def driven_by(stub: StubDriver) -> Iterator[None]:
    """The stub computes nothing, so it would fail the self-checks."""
    runtime = CudaRuntime(stub)
    checks = {name: mock.DEFAULT for name in vars(self_check) if name.startswith("check_")}
    with mock.patch.object(backends, "runtime_for", lambda device: runtime), mock.patch.multiple(self_check, **checks):
        yield


class Deliver(torch.autograd.Function):
    """A backward pass that hands over gradients which are already there."""

    @staticmethod
    def forward(context: Any, grads: list[Tensor], *params: Tensor) -> Tensor:
        context.grads = grads
        return torch.empty((), device=grads[0].device)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(grad.detach() for grad in context.grads)


def tensors(device: torch.device, mesh: DeviceMesh | None) -> list[Tensor]:
    parts = [torch.full(shape, 0.01, dtype=torch.bfloat16, device=device) for shape in SHAPES]
    return parts if mesh is None else [DTensor.from_local(part, mesh, [Shard(0)]) for part in parts]


def seconds_of(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


def rounds_of(case: str, stub: StubDriver, options: argparse.Namespace) -> Iterator[tuple[float, float]]:
    """The seconds of backward with a step, and of backward alone. The stub is left with the launches of that step."""
    gradients, sharded = CASES[case]
    mesh = None
    if dist.is_initialized():
        dist.destroy_process_group()
    if sharded:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        mesh = init_device_mesh(options.device.type, (2,))
    params, untrained = ([tensor.requires_grad_() for tensor in tensors(options.device, mesh)] for _ in range(2))
    settings = {"moments": "int8", "weights": "split8", "max_grad_norm": 1.0, "backend": "fused"}
    optimizer = halfstep.AdamW(params, gradients=gradients, **settings)

    def step() -> None:
        with contextlib.suppress(FloatingPointError):  # the stub leaves the skip flag unwritten
            optimizer.step()

    for grads in itertools.cycle([tensors(options.device, mesh) for _ in range(1 + options.moving)]):
        stub.launches.clear()
        times = []
        for group in params, untrained:
            if options.device.type == "cuda":
                torch.cuda.synchronize()
            times.append(seconds_of(Deliver.apply(grads, *group).backward) * (gradients != "native"))
            if group is params:
                times[-1] += seconds_of(step)
            for param in group:
                param.grad = None
        yield times[0], times[1]


def rounds_beside(case: str, other: subprocess.Popen[str]) -> Iterator[tuple[float, float]]:
    assert other.stdin and other.stdout
    while True:
        print(case, file=other.stdin, flush=True)
        whole, bare = map(float, other.stdout.readline().split())
        yield whole, bare


def serve(stub: StubDriver, options: argparse.Namespace) -> None:
    """Runs one round of each case that the standard input names."""
    for case, requests in itertools.groupby(map(str.strip, sys.stdin)):
        for _, times in zip(requests, rounds_of(case, stub, options), strict=False):
            print(*times, flush=True)


def milliseconds(rounds: list[tuple[float, float]]) -> float:
    """The least that a step adds to backward, after two rounds of warming up."""
    whole, bare = zip(*rounds[2:], strict=True)
    return 1000 * (min(whole) - min(bare))


def report(stub: StubDriver, options: argparse.Namespace) -> None:
    on_gpu = options.device.type == "cuda"
    hardware = torch.cuda.get_device_name(options.device) if on_gpu else "A stub driver"
    print(f"{hardware}, torch {torch.__version__}, {len(SHAPES)} tensors, the best of {options.rounds} rounds")
    print(f"{'case':<18}{'ms':>7}{'  beside  ratio' * bool(options.beside)}{'' if on_gpu else 'launches':>10}")
    with contextlib.ExitStack() as stack:
        other = None
        if options.beside:
            command = [
                sys.executable,
                __file__,
                "--serve",
                f"--device={options.device}",
                *["--moving"] * options.moving,
            ]
            environment = {**os.environ, "PYTHONPATH": str(options.beside / "src")}
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            other = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
        for case in options.cases or CASES:
            sides = [rounds_of(case, stub, options), *([rounds_beside(case, other)] if other else [])]
            rounds = list(itertools.islice(zip(*sides, strict=False), options.rounds + 2))
            ours, *theirs = (milliseconds(list(side)) for side in zip(*rounds, strict=True))
            beside = "".join(f"{figure:>8.2f}{ours / figure:>7.2f}" for figure in theirs)
            kernels = ", ".join(f"{kernel} {count}" for kernel, count in Counter(stub.launches).most_common())
            print(f"{case:<18}{ours:>7.2f}{beside}{len(stub.launches) or '':>10}  {kernels}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--moving", action="store_true", help="give the gradients other addresses in each step")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="another checkout of halfstep to compare with")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options, stub = parser.parse_args(), StubDriver()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}; choose from {', '.join(CASES)}")
    if options.rounds < 1:
        parser.error("--rounds must be positive")
    if options.beside and not (options.beside / "src" / "halfstep").is_dir():
        parser.error(f"{options.beside} is no checkout of halfstep")

    with contextlib.nullcontext() if options.device.type == "cuda" else driven_by(stub):
        (serve if options.serve else report)(stub, options)


if __name__ == "__main__":
    main()
