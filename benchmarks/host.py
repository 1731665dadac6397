"""The host's time in a clipped step over 300 tensors, which limits a GPU that is faster: python benchmarks/host.py

By default it needs no GPU. The tensors are on the CPU, and a stub in place of the driver only counts the launches. That
leaves out the driver's own time and all work with streams, which --device cuda includes. The time of backward itself is
taken off.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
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


def measure(gradients: str, mesh: DeviceMesh | None, stub: StubDriver, options: argparse.Namespace) -> float:
    """The least seconds that a step adds to backward. The stub is left with the launches of one step."""
    params, untrained = ([tensor.requires_grad_() for tensor in tensors(options.device, mesh)] for _ in range(2))
    settings = {"moments": "int8", "weights": "split8", "max_grad_norm": 1.0, "backend": "fused"}
    optimizer = halfstep.AdamW(params, gradients=gradients, **settings)
    places = itertools.cycle([tensors(options.device, mesh) for _ in range(1 + options.moving)])
    whole, bare = [], []
    for grads in itertools.islice(places, options.rounds + 2):
        stub.launches.clear()
        for group, times in (params, whole), (untrained, bare):
            if options.device.type == "cuda":
                torch.cuda.synchronize()
            seconds = seconds_of(Deliver.apply(grads, *group).backward)
            times.append(seconds * (gradients != "native"))
            if group is params:
                times[-1] += seconds_of(optimizer.step)
            for param in group:
                param.grad = None
    return min(whole[2:]) - min(bare[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--moving", action="store_true", help="give the gradients other addresses in each step")
    options, stub = parser.parse_args(), StubDriver()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}; choose from {', '.join(CASES)}")
    if options.rounds < 1:
        parser.error("--rounds must be positive")

    on_gpu = options.device.type == "cuda"
    hardware = torch.cuda.get_device_name(options.device) if on_gpu else "A stub driver"
    print(f"{hardware}, torch {torch.__version__}, {len(SHAPES)} tensors, the best of {options.rounds} rounds")
    print(f"{'case':<18}{'ms':>7}{'' if on_gpu else 'launches':>10}")
    with contextlib.nullcontext() if on_gpu else driven_by(stub):
        for name in options.cases or CASES:
            (gradients, sharded), mesh = CASES[name], None
            if sharded:
                dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
                mesh = init_device_mesh(options.device.type, (2,))
            seconds = measure(gradients, mesh, stub, options)
            kernels = ", ".join(f"{kernel} {count}" for kernel, count in Counter(stub.launches).most_common())
            print(f"{name:<18}{1000 * seconds:>7.2f}{len(stub.launches) or '':>10}  {kernels}", flush=True)
            if sharded:
                dist.destroy_process_group()


if __name__ == "__main__":
    main()
