"""Times GradReducer.reduce() against concatenate, divide, all-reduce and copy back, on gloo ranks over loopback.

python benchmarks/reduction.py
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

import halfstep

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# The gradients' dtype, then the wire's.
CASES = [("fp32", "fp32"), ("fp32", "fp16"), ("fp32", "bf16"), ("fp16", "fp16"), ("bf16", "bf16"), ("bf16", "fp32")]


def transformer_shapes(layers: int, width: int) -> list[tuple[int, ...]]:
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return [*matrices, *(shape[:1] for shape in matrices), *[(width,)] * 4] * layers


def concatenating_reduce(params: list[Tensor], wire: torch.dtype) -> None:
    grads = [param.grad for param in params]
    flat = torch.cat([grad.view(-1) for grad in grads]).div_(dist.get_world_size()).to(wire)
    dist.all_reduce(flat)
    torch._foreach_copy_(grads, halfstep.unflatten(flat, grads))


def seconds_by_round(
    reductions: dict[str, Callable[[], None]], params: list[Tensor], rounds: int
) -> dict[str, list[float]]:
    """The slowest rank's time. The reductions take turns, and each starts from gradients outside any bucket."""
    grads = [torch.empty_like(param) for param in params]
    seconds: dict[str, list[float]] = {name: [] for name in reductions}
    for _ in range(2 + rounds):
        for name, reduce in reductions.items():
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.copy_(param.detach())
            dist.barrier()
            start = time.perf_counter()
            reduce()
            elapsed = torch.tensor(time.perf_counter() - start)
            dist.all_reduce(elapsed, dist.ReduceOp.MAX)
            seconds[name].append(elapsed.item())
    return {name: times[2:] for name, times in seconds.items()}


def largest_allocation(reduce: Callable[[], None]) -> int:
    with torch.profiler.profile(profile_memory=True) as recorded:
        reduce()
    return max([0, *(event.cpu_memory_usage for event in recorded.events())])


def measure(shapes: list[tuple[int, ...]], dtype: torch.dtype, wire: torch.dtype, rounds: int) -> list[str]:
    params = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    reductions = {
        "baseline": lambda: concatenating_reduce(params, wire),
        "reducer": halfstep.GradReducer(params, wire, backend="fused").reduce,
    }
    if dtype == wire:
        reductions["views"] = halfstep.GradReducer(params, wire, gradient_as_bucket_view=True, backend="fused").reduce
    seconds = seconds_by_round(reductions, params, rounds)
    speedups = {"views": "-"}
    for name, times in seconds.items():
        low, median, high = statistics.quantiles([a / b for a, b in zip(seconds["baseline"], times, strict=True)])
        speedups[name] = f"{median:.2f}x ({low:.2f} to {high:.2f})"
    milliseconds = [f"{1e3 * statistics.median(seconds[name]):.0f}" for name in ("baseline", "reducer")]
    return [*milliseconds, speedups["reducer"], speedups["views"], str(largest_allocation(reductions["reducer"]))]


def run_rank(rank: int, options: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", store, timedelta(minutes=5), options.ranks, rank)
    report = print if rank == 0 else lambda *_: None
    shapes = transformer_shapes(options.layers, options.width)
    count = sum(torch.Size(shape).numel() for shape in shapes)
    report(f"{options.ranks} ranks, {count / 1e6:.1f}M parameters in {len(shapes)} tensors, torch {torch.__version__}")
    report(f"Median speed-up of {options.rounds} interleaved rounds, with its quartiles.\n")
    report("| Gradients | Wire | Baseline, ms | reduce(), ms | Speed-up | With views | Bytes allocated |")
    report("|---" * 7 + "|")
    for dtype, wire in CASES:
        report("|", " | ".join([dtype, wire, *measure(shapes, DTYPES[dtype], DTYPES[wire], options.rounds)]), "|")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("ranks", 2), ("layers", 12), ("width", 512), ("rounds", 15):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("quartiles need at least 2 rounds")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints between the rows
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (options, (Path(folder) / "store").as_uri()), options.ranks)


if __name__ == "__main__":
    main()
