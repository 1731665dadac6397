"""Counts the machine instructions that one clipped step executes for each element, on the tests' virtual GPU.

The count covers every kernel of the step. It is no timing, but a kernel that needs too many instructions cannot reach
the bandwidth of a GPU's memory. --survey counts every optimizer and format over the tensors of real models.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

import halfstep

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
import virtual_gpu

FP64_OPCODES = ("DADD", "DMUL", "DFMA", "DSETP", "F2F")  # GeForce cards run them at 1/64 of fp32's rate
INT8 = {"moments": "int8", "weights": "split8"}
THREE_BYTES = {"moments": "int4", "weights": "split4", "second_moment": "factored"}


@dataclass(frozen=True)
class Case:
    options: dict[str, Any] = field(default_factory=dict)
    target: int | None = None  # instructions for each element, on sm_90
    optimizer: str = "AdamW"
    dtype: torch.dtype = torch.bfloat16
    shape: tuple[int, ...] = (256, 768)
    channels_last: bool = False


CONVOLUTION = (128, 128, 3, 3)
CASES = {
    "fp32": Case(target=42, dtype=torch.float32),
    "split16": Case(target=50),
    "fp16_moments": Case({"moments": "fp16"}, target=78),
    "int8": Case(INT8, target=88),
    "int4": Case({"moments": "int4", "weights": "split8"}, target=115),
    "factored": Case(THREE_BYTES, target=80),
    "adafactor": Case({"weights": "split4"}, target=88, optimizer="Adafactor"),
    "kahan": Case({"moments": "bf16", "weights": "kahan"}, target=60),
    "channels_last": Case(target=65, shape=CONVOLUTION, channels_last=True),
    "int8_channels_last": Case(INT8, target=130, shape=CONVOLUTION, channels_last=True),
    "int8_576": Case(INT8, target=105, shape=(256, 576)),
    "factored_576": Case(THREE_BYTES, target=100, shape=(256, 576)),
    "adafactor_3x3": Case({"weights": "split4"}, target=220, optimizer="Adafactor", shape=CONVOLUTION),
}

SURVEYED_SETTINGS = {
    **{name: case for name, case in CASES.items() if case.shape == Case.shape},
    "factored_fp32": Case({"second_moment": "factored"}),
    "int8_gradients": Case({**THREE_BYTES, "gradients": "int8"}),
    "int8_average": Case({**INT8, "ema_decay": 0.999}),
    "lamb": Case(INT8, optimizer="LAMB"),
    "lion": Case(INT8, optimizer="Lion"),
    "sgd": Case({"momentum": 0.9}, optimizer="SGD"),
    "muon": Case(INT8, optimizer="Muon"),
}
# Rows have their real lengths, but there are fewer of them.
SURVEYED_TENSORS = {
    "1024": Case(shape=(256, 1024)),
    "576": Case(shape=(256, 576)),  # SmolLM2-135M, a Llama
    "960": Case(shape=(256, 960)),  # SmolLM2-360M
    "2880": Case(shape=(128, 2880)),  # gpt-oss
    "experts": Case(shape=(2, 64, 2880)),  # its stacked experts
    "3x3": Case(shape=(64, 320, 3, 3)),  # Stable Diffusion's UNet
    "3x3 last": Case(shape=(64, 320, 3, 3), channels_last=True),
    "1x1": Case(shape=(256, 320, 1, 1)),
    "LoRA A": Case(shape=(16, 4096)),
    "LoRA B": Case(shape=(4096, 16)),
}


def launches_of_a_step(case: Case, device: torch.device) -> list[Any]:
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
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


def fp64_count(launches: list[Any]) -> int:
    opcodes = sum((launch.opcodes() for launch in launches), Counter())
    return sum(opcodes[name] for name in FP64_OPCODES)


def survey(names: list[str], device: torch.device) -> None:
    print(f"{'':<16}" + "".join(f"{tensor:>9}" for tensor in SURVEYED_TENSORS) + f"{'most fp64':>11}")
    for name in names:
        line = f"{name:<16}"
        most_fp64 = 0.0
        for tensor in SURVEYED_TENSORS.values():
            case = replace(SURVEYED_SETTINGS[name], shape=tensor.shape, channels_last=tensor.channels_last)
            launches = launches_of_a_step(case, device)
            elements = math.prod(case.shape)
            line += f"{sum(launch.instructions for launch in launches) / elements:>9.0f}"
            most_fp64 = max(most_fp64, fp64_count(launches) / elements)
        print(f"{line}{most_fp64:>11.1f}", flush=True)


def report(name: str, case: Case, launches: list[Any], arguments: argparse.Namespace) -> None:
    elements = math.prod(case.shape)
    by_kernel: Counter[str] = Counter()
    for launch in launches:
        by_kernel[launch.kernel.name] += launch.instructions / elements
    longest = max(launches, key=lambda launch: launch.instructions)
    spilled = max(launch.kernel.stack_bytes for launch in launches)
    shares = ", ".join(f"{kernel} {count:.1f}" for kernel, count in by_kernel.most_common() if count >= 0.05)
    target = case.target if case.target and arguments.arch == 90 else ""
    line = f"{name:<20}{by_kernel.total():>12.1f}{target:>8}{longest.kernel.registers:>11}{spilled:>9}"
    print(f"{line}{fp64_count(launches) / elements:>6.1f}  {shares}")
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
    parser.add_argument("--survey", action="store_true", help=f"its cases are: {', '.join(SURVEYED_SETTINGS)}")
    arguments = parser.parse_args()
    known = SURVEYED_SETTINGS if arguments.survey else CASES
    if unknown := [name for name in arguments.cases if name not in known]:
        parser.error(f"there is no case {unknown[0]}; choose from {', '.join(known)}")

    virtual_gpu.install()
    if arguments.arch not in virtual_gpu.architectures:
        parser.error(f"VIRTUAL_GPUS has no sm_{arguments.arch}")
    device = torch.device("cuda", virtual_gpu.architectures.index(arguments.arch))
    if arguments.survey:
        return survey(arguments.cases or list(SURVEYED_SETTINGS), device)
    head = f"{f'sm_{arguments.arch}':<20}{'instructions':>12}{'target':>8}{'registers':>11}{'spilled':>9}"
    print(f"{head}{'fp64':>6}  by kernel")
    for name in arguments.cases or CASES:
        report(name, CASES[name], launches_of_a_step(CASES[name], device), arguments)


if __name__ == "__main__":
    main()
