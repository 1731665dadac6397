"""Start-up, peak memory and growth with size, on the CPU under Linux: python benchmarks/costs.py"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from typing import Any

import torch
from peaks import peak_bytes
from timing import interleaved, median_ratio
from workloads import gpt2_shapes, parameters

import halfstep
from halfstep.optimizers import state_bytes

CPU = torch.device("cpu")
INT8 = {"moments": "int8", "weights": "split8", "max_grad_norm": 1.0}
FIRST_STEP = f"""
import time, torch, halfstep
params = [torch.zeros(shape, dtype=torch.bfloat16) for shape in ((768, 768), (768,))]
for param in params:
    param.grad = torch.ones_like(param)
optimizer = halfstep.AdamW(params, backend="fused", **{INT8})
start = time.perf_counter()
optimizer.step()
print(time.perf_counter() - start)
"""


def start_up() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for label in "cold", "warm":
            output = subprocess.check_output(
                [sys.executable, "-c", FIRST_STEP], env={**os.environ, "HALFSTEP_CACHE": cache}
            )
            print(f"First step with a {label} cache (int8, split8: three kernels): {float(output):.2f} s")


def peak_memory(cls: type[halfstep.FusedOptimizer], options: dict[str, Any]) -> None:
    optimizer = cls(parameters(gpt2_shapes(), torch.bfloat16, CPU), backend="fused", **options)
    backend = optimizer.backend  # loads the kernels
    peak, _ = peak_bytes(lambda: [optimizer.step() for _ in range(3)], CPU)
    state = state_bytes(optimizer)
    print(f"{cls.__name__} {options} on {backend}: {state / 2**20:.0f} MiB of state, peak {peak / state - 1:+.2%}")


def growth() -> None:
    steps, counts = {}, {}
    for label, shapes in ("small", gpt2_shapes()), ("large", gpt2_shapes(layers=38, width=1600)):
        params = parameters(shapes, torch.bfloat16, CPU)
        steps[label], counts[label] = (
            halfstep.AdamW(params, backend="fused", **INT8).step,
            sum(map(torch.numel, params)),
        )
    times = interleaved(steps, 7, CPU)
    print(
        f"{counts['large']:,} parameters (int8, split8, clipped): {1000 * statistics.median(times['large']):.0f} ms, "
        f"{median_ratio(times['large'], times['small']):.1f} times as long as a model "
        f"{counts['large'] / counts['small']:.1f} times smaller"
    )


if __name__ == "__main__":
    start_up()
    peak_memory(halfstep.AdamW, INT8)
    peak_memory(halfstep.AdamW, {"moments": "fp16"})
    peak_memory(halfstep.LAMB, {})
    growth()
