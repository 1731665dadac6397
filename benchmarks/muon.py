"""Muon and SGD against torch, on GPT-2 small's tensors: python benchmarks/muon.py [--device cuda] [part ...]"""

from __future__ import annotations

import argparse
import collections
import functools
import math
import platform
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch
from peers import torch_best
from timing import Step, interleaved, median_ratio
from torch import Tensor
from workloads import Shapes, gpt2_shapes, parameters

import halfstep
from halfstep.optimizers import state_bytes
from halfstep.optimizers.muon.rule import fastest_dtype

LEAN = {"moments": "int8", "weights": "split8"}
A, B, C, STEPS = 3.4445, -4.775, 2.0315, 5


def divided(params: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Muon's parameters and AdamW's. The first two are the embeddings."""
    return [p for p in params[2:] if p.dim() == 2], params[:2] + [p for p in params if p.dim() < 2]


def our_muon(params: list[Tensor], **options: Any) -> halfstep.Muon:
    groups = [
        {"params": part, "algorithm": name} for name, part in zip(("muon", "adamw"), divided(params), strict=True)
    ]
    return halfstep.Muon(groups, backend="fused", **options)


def bare_products(matrices: list[Tensor], dtype: torch.dtype) -> Step:
    """The ordinary iteration's three products for each of five steps, batched by shape, into existing buffers."""
    batches = []
    for (rows, columns), count in collections.Counter(tuple(sorted(p.shape)) for p in matrices).items():
        x = torch.randn(count, rows, columns, device=matrices[0].device).div(math.sqrt(columns)).to(dtype)
        batches.append((x, x.new_empty(count, rows, rows), x.new_empty(count, rows, rows), torch.empty_like(x)))

    def step() -> None:
        for x, gram, square, result in batches:
            for _ in range(STEPS):
                torch.bmm(x, x.mT, out=gram)
                torch.bmm(gram, gram, out=square)
                torch.bmm(square, x, out=result)

    return step


def torch_muon(params: list[Tensor], dtype: torch.dtype) -> Step:
    """torch.optim.Muon and fused AdamW. torch always multiplies in bf16, so for fp32 its iteration is replaced."""
    matrices, others = divided(params)
    muon, adamw = torch.optim.Muon(matrices), torch.optim.AdamW(others, fused=True)
    if dtype != torch.bfloat16:
        torch.optim._muon._zeropower_via_newtonschulz = iteration_in_fp32
    return lambda: (muon.step(), adamw.step())


def iteration_in_fp32(update: Tensor, *_: Any) -> Tensor:
    tall = update.shape[0] > update.shape[1]
    x = (update.T if tall else update) / update.norm().clamp(min=1e-7)
    for _ in range(STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=B, alpha=C), x, beta=A)
    return x.T if tall else x


def show(title: str, steps: Mapping[str, Step], baselines: int, device: torch.device, rounds: int) -> None:
    """Each contender's time, and that as a multiple of each of the first few."""
    times = interleaved(steps, rounds, device)
    against = list(times)[:baselines]
    print(f"\n{title:<52}{'ms':>10}" + "".join(f"{f'time / {name}':>34}" for name in against))
    for label, seconds in times.items():
        ratios = "".join(f"{median_ratio(seconds, times[name]):>34.2f}" for name in against)
        print(f"{label:<52}{1000 * statistics.median(seconds):>10.2f}{ratios}", flush=True)


def time_muon(shapes: Shapes, device: torch.device, rounds: int) -> None:
    dtype, make = fastest_dtype(device), functools.partial(parameters, shapes, device=device)
    steps = {
        "bare products": bare_products(divided(make(torch.float32))[0], dtype),
        "torch Muon + fused AdamW": torch_muon(make(torch.float32), dtype),
        "halfstep fp32": our_muon(make(torch.float32)).step,
        "halfstep bf16, split16, clipped": our_muon(make(torch.bfloat16), max_grad_norm=1.0).step,
        "halfstep bf16, int8 momentum, split8, clipped": our_muon(make(torch.bfloat16), max_grad_norm=1.0, **LEAN).step,
    }
    show(f"Muon, products in {dtype}", steps, 2, device, rounds)


def time_gram(shapes: Shapes, device: torch.device, rounds: int) -> None:
    """The whole step on the matrices of 4 to 1, which take the Gram iteration."""
    wide = [shape for shape in shapes if len(shape) == 2 and max(shape) == 4 * min(shape)]
    make = functools.partial(parameters, wide, torch.float32, device)
    for dtype in dict.fromkeys([fastest_dtype(device), torch.float32]):
        steps = {
            "halfstep's step": halfstep.Muon(make(), matmul_dtype=dtype, backend="fused").step,
            "ordinary iteration's bare products": bare_products(make(), dtype),
        }
        show(f"Muon on matrices of 4 to 1, in {dtype}", steps, 1, device, rounds)


def time_sgd(shapes: Shapes, device: torch.device, rounds: int) -> None:
    for dtype in torch.float32, torch.bfloat16:
        ours = halfstep.SGD(parameters(shapes, dtype, device), momentum=0.9, max_grad_norm=1.0, backend="fused")
        theirs = torch_best(parameters(shapes, dtype, device), functools.partial(torch.optim.SGD, momentum=0.9))
        show(f"SGD with momentum, clipped, {dtype}", {"torch's best": theirs, "halfstep": ours.step}, 1, device, rounds)


def measure_memory(shapes: Shapes, device: torch.device, rounds: int) -> None:
    """Of the tensors that exist after a real backward pass and step."""
    matrices = divided(parameters(shapes, torch.bfloat16, device))[0]
    for param in matrices:
        param.grad = None
    optimizer = halfstep.Muon(matrices, gradients="release", backend="fused", **LEAN)
    sum(param.sum() for param in matrices).backward()
    optimizer.step()
    held = state_bytes(optimizer) + sum(t.nbytes for p in matrices for t in (p, p.grad) if t is not None)
    each = held / sum(map(torch.numel, matrices))
    print(f"\nMuon, int8 momentum, split8, release: {each:.3f} bytes for each matrix parameter")
    if device.type == "cuda":
        optimizer.gradients = "native"
        sum(param.sum() for param in matrices).backward()
        torch.cuda.reset_peak_memory_stats(device)
        optimizer.step()
        scratch = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        print(f"Scratch memory during a step over all matrices: {scratch / 2**20:.0f} MiB")


PARTS: dict[str, Callable[[Shapes, torch.device, int], None]] = {
    "muon": time_muon,
    "gram": time_gram,
    "sgd": time_sgd,
    "memory": measure_memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    device, shapes = torch.empty(0, device=arguments.device).device, gpt2_shapes(arguments.layers, arguments.width)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    count = sum(map(math.prod, shapes))
    print(f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}, {count:,} parameters")
    for part in arguments.parts or PARTS:
        PARTS[part](shapes, device, arguments.rounds)


if __name__ == "__main__":
    main()
