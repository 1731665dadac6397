"""Counts the memory and the copies of offload=True, on the tests' virtual GPU: python benchmarks/offload_counts.py

The model is a stack of equal bf16 layers with hardly any activations. It has int8 moments and split8 weights, and
clips. The copies and syncs are those of the third step. It fails if one misses its target.
"""

from __future__ import annotations

import argparse
import gc
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import halfstep

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
import virtual_gpu

SETTINGS = {"moments": "int8", "weights": "split8", "max_grad_norm": 1.0, "backend": "fused", "offload": True}
_STATE = 1 + 2 * (1 + 4 / 128)  # bytes: the low bits, and two moments with an fp32 scale for each block


class Row(NamedTuple):
    label: str
    count: float
    limit: float | None = None


def count(gradients: str, options: argparse.Namespace) -> list[Row]:
    gc.collect()
    device_before, host_before = torch.cuda.memory_allocated(), virtual_gpu.pinned_bytes()
    layer = {"bias": False, "device": "cuda", "dtype": torch.bfloat16}
    model = nn.Sequential(*(nn.Linear(options.width, options.width, **layer) for _ in range(options.layers)))
    optimizer = halfstep.AdamW(model.parameters(), gradients=gradients, offload_buffer_mb=options.buffer_mb, **SETTINGS)
    batch, peak = torch.ones(1, options.width, device="cuda", dtype=torch.bfloat16), 0
    for _ in range(3):
        with virtual_gpu.counting() as counts:
            for _ in range(2 if gradients == "int8" else 1):
                model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        peak = max(peak, counts.peak - device_before)

    elements = options.layers * options.width**2
    in_flight = optimizer.memory_use().bucket + model[0].weight.nbytes  # with the gradient that fills the bucket
    allowed = 2.1 + (in_flight + options.buffer_mb * 2**20) / elements
    bus_limit = 1.02 * _STATE if gradients == "release" else None
    return [
        Row("GPU, peak of all three steps", peak / elements, allowed),
        Row("  allowed for gradients in flight", in_flight / elements),
        Row("  allowed for staging", options.buffer_mb * 2**20 / elements),
        Row(
            "Host, pinned", (virtual_gpu.pinned_bytes() - host_before) / elements, 4.2 if gradients == "int8" else None
        ),
        Row("Copied to the GPU", counts.to_device / elements, bus_limit),
        Row("Copied to the host", counts.to_host / elements, bus_limit),
        Row("Copied without pinning", counts.unpinned / elements),
        Row("Syncs (a count)", counts.syncs, 0),
    ]


def report(title: str, rows: list[Row]) -> bool:
    """Prints the rows, and returns whether any has missed its target."""
    print(f"\n{title:<36}{'count':>8}{'at most':>9}")
    missed = False
    for label, value, limit in rows:
        over = limit is not None and value > limit
        print(f"{label:<36}{value:>8.3f}{'' if limit is None else f'{limit:9.3f}'}{'  MISSED' * over}", flush=True)
        missed |= over
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=40)
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--buffer-mb", type=int, default=1)
    options, missed = parser.parse_args(), False
    virtual_gpu.install()
    print(f"Bytes for each of {options.layers * options.width**2:,} parameters, counted on the virtual GPU")
    for gradients, title in ("release", "gradients=release"), ("int8", "gradients=int8, two batches"):
        missed |= report(title, count(gradients, options))
    return missed


if __name__ == "__main__":
    sys.exit(main())
