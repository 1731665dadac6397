"""Counts the machine instructions that one clipped step executes for each element, on the tests' virtual GPU.

The count covers every kernel of the step. It is no timing, but a kernel that needs too many instructions cannot reach
the bandwidth of a GPU's memory.
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import halfstep

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
import virtual_gpu


@dataclass(frozen=True)
class Case:
    options: dict[str, Any] = field(default_factory=dict)
    target: int | None = None  # instructions for each element, on sm_90
    optimizer: str = "AdamW"
    dtype: torch.dtype = torch.bfloat16
    shape: tuple[int, ...] = (256, 768)  # four dimensions mean channels_last


CASES = {
    "fp32": Case(target=42, dtype=torch.float32),
    "split16": Case(target=50),
    "fp16_moments": Case({"moments": "fp16"}, target=78),
    "int8": Case({"moments": "int8", "weights": "split8"}, target=88),
    "int4": Case({"moments": "int4", "weights": "split8"}, target=115),
    "factored": Case({"moments": "int4", "weights": "split4", "second_moment": "factored"}, target=80),
    "adafactor": Case({"weights": "split4"}, optimizer="Adafactor"),
    "kahan": Case({"moments": "bf16", "weights": "kahan"}, target=60),
    "channels_last": Case(target=65, shape=(128, 128, 3, 3)),
    "int8_channels_last": Case({"moments": "int8", "weights": "split8"}, target=130, shape=(128, 128, 3, 3)),
}


def launches_of_a_step(case: Case, device: torch.device) -> list[Any]:
    layout = torch.channels_last if len(case.shape) == 4 else torch.contiguous_format
    torch.manual_seed(0)
    weight, grad = (torch.randn(case.shape).to(device, case.dtype, memory_format=layout) for _ in range(2))
    weight.requires_grad_()
    optimizer = getattr(halfstep, case.optimizer)([weight], backend="fused", max_grad_norm=1.0, **case.options)
    for _ in range(2):  # the first step also checks the kernels and sends the tables
        with virtual_gpu.recording() as launches:
            weight.backward(grad)
            optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return launches


def report(name: str, case: Case, launches: list[Any], arguments: argparse.Namespace) -> None:
    elements = torch.Size(case.shape).numel()
    by_kernel: Counter[str] = Counter()
    for launch in launches:
        by_kernel[launch.kernel.name] += launch.instructions / elements
    longest = max(launches, key=lambda launch: launch.instructions)
    spilled = max(launch.kernel.stack_bytes for launch in launches)
    shares = ", ".join(f"{kernel} {count:.1f}" for kernel, count in by_kernel.most_common() if count >= 0.05)
    target = case.target if case.target and arguments.arch == 90 else ""
    print(f"{name:<20}{by_kernel.total():>12.1f}{target:>8}{longest.kernel.registers:>11}{spilled:>9}  {shares}")
    if arguments.opcodes:
        counts = [(opcode, count / elements) for opcode, count in longest.opcodes().most_common()]
        print("   ", ", ".join(f"{opcode} {count:.1f}" for opcode, count in counts if count >= 0.05))
    if arguments.lines:
        for address, text, count in longest.profile():
            print(f"    {address:05x} {count / elements:7.3f}  {text}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--arch", type=int, choices=(80, 90), default=90)
    parser.add_argument("--opcodes", action="store_true", help="split the longest kernel's count by opcode")
    parser.add_argument("--lines", action="store_true", help="list each line of it that ran, with its count")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}; choose from {', '.join(CASES)}")

    virtual_gpu.install()
    if arguments.arch not in virtual_gpu.architectures:
        parser.error(f"VIRTUAL_GPUS has no sm_{arguments.arch}")
    device = torch.device("cuda", virtual_gpu.architectures.index(arguments.arch))
    print(f"{f'sm_{arguments.arch}':<20}{'instructions':>12}{'target':>8}{'registers':>11}{'spilled':>9}  by kernel")
    for name in arguments.cases or CASES:
        report(name, CASES[name], launches_of_a_step(CASES[name], device), arguments)


if __name__ == "__main__":
    main()
