"""Peak memory and time of whole training steps: python benchmarks/memory.py [--device cuda] [part ...]

bytes     each setting's peak beside bytes_per_param(), on 202M parameters with hardly any activations
whole     time and peak of forward, backward and step on GPT-2 small, beside torch's AdamW
release   backward plus step on GPT-2 small, with and without gradients="release"
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from language_model import GPT2_SMALL, Size, language_model
from peaks import peak_bytes
from timing import Stopwatch, median_ratio

import halfstep
from halfstep.training.model.precision import Precision
from halfstep.training.settings.config import PrecisionConfig

# No tensor is a large share of it. The gradient that backward is making always exists, whatever the setting.
EVEN_LAYERS = Size(layers=16, width=1024, vocabulary=256)
TINY = Size(layers=1, width=128, vocabulary=256)


@dataclass(frozen=True)
class Setting:
    """All clip at 1. Without options it is torch's fused AdamW, with fp32 weights under bf16 autocast."""

    options: dict[str, Any] = field(default_factory=dict)
    target: float | None = None  # bytes for each parameter, to which buckets may add 0.2
    optimizer: str = "AdamW"

    def __str__(self) -> str:
        if not self.options:
            return "torch AdamW, fp32 and autocast"
        return " ".join([self.optimizer, *self.options.values()])


def narrow(moments: str, weights: str, gradients: str, target: float | None = None) -> Setting:
    return Setting({"moments": moments, "weights": weights, "gradients": gradients}, target)


STOCK, DEFAULT = Setting(), narrow("fp32", "split16", "native")
INT8, INT8_RELEASED = narrow("int8", "split8", "native", 7.1), narrow("int8", "split8", "release", 5.1)
INT4, INT4_RELEASED = narrow("int4", "split8", "native", 6.1), narrow("int4", "split8", "release", 4.1)
FACTORED = {"moments": "int4", "second_moment": "factored", "weights": "split4"}
TABLE = [
    DEFAULT,
    narrow("fp16", "split16", "native"),
    INT8,
    INT8_RELEASED,
    narrow("int4", "split8", "int8", 5.1),
    INT4_RELEASED,
    Setting({**FACTORED, "gradients": "int8"}, 4.1),
    Setting({**FACTORED, "gradients": "release"}, 3.1),
    Setting({"weights": "split4", "gradients": "release"}, 2.6, "Adafactor"),
]


class Training:
    def __init__(self, setting: Setting, size: Size, batch: tuple[int, int], device: torch.device) -> None:
        config = PrecisionConfig(weights="bfloat16") if setting.options else PrecisionConfig(autocast="bfloat16")
        self.precision, self.stock = Precision(config, device), not setting.options
        self.model = language_model(size, self.precision.weights, device)
        self.tokens = torch.randint(size.vocabulary, (batch[0], batch[1] + 1), device=device)
        params = self.model.parameters()
        if self.stock:
            self.optimizer = torch.optim.AdamW(params, lr=1e-5, fused=True)
        else:
            build = getattr(halfstep, setting.optimizer)
            rate = {} if setting.optimizer == "Adafactor" else {"lr": 1e-5}  # Adafactor finds its own
            self.optimizer = build(params, max_grad_norm=1.0, backend="fused", **rate, **setting.options)

    def forward(self) -> torch.Tensor:
        with self.precision.matmuls(), self.precision.autocast():
            return self.model(self.tokens)

    def finish(self, loss: torch.Tensor) -> None:
        with self.precision.matmuls():
            loss.backward()
        if self.stock:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, steps: int) -> Training:
        for _ in range(steps):
            self.finish(self.forward())
        return self


def peak_of(setting: Setting, size: Size, batch: tuple[int, int], device: torch.device) -> tuple[int, Training]:
    """Over building the model and two steps, since only the second begins with all the state."""

    def train(size: Size) -> Training:
        training = Training(setting, size, batch, device)
        if size is not GPT2_SMALL:
            training.precision.widens_matmuls = False  # its fp32 copies would count
        return training.train(2)

    Training(setting, TINY, (1, 2), device).train(2)  # loads the kernels and torch's libraries
    return peak_bytes(lambda: train(size), device)


def count_of(training: Training) -> int:
    return sum(map(torch.numel, training.model.parameters()))


def seconds_of(
    settings: list[Setting], options: argparse.Namespace
) -> tuple[list[list[float]], list[list[float]], int]:
    """Each setting's forward, and its backward plus step, in each round. The settings take turns."""
    trainings = [Training(setting, GPT2_SMALL, options.batch, options.device).train(2) for setting in settings]
    watches = [[Stopwatch(options.device) for _ in range(options.rounds)] for _ in settings]
    for number in range(options.rounds):
        for training, rounds in zip(trainings, watches, strict=True):
            rounds[number].mark()
            loss = training.forward()
            rounds[number].mark()
            training.finish(loss)
            rounds[number].mark()
    forward, rest = ([[watch.laps()[lap] for watch in rounds] for rounds in watches] for lap in range(2))
    return forward, rest, count_of(trainings[0])


def report_bytes(options: argparse.Namespace) -> None:
    print(f"\n{'bytes for each parameter':<52}{'peak':>8}{'bytes_per_param':>17}{'target':>11}")
    for setting in TABLE:
        peak, training = peak_of(setting, EVEN_LAYERS, (1, 2), options.device)
        measured, stated = peak / count_of(training), training.optimizer.bytes_per_param()
        target = f"{setting.target} + 0.2" if setting.target else ""
        print(f"{setting!s:<52}{measured:>8.2f}{stated:>17.2f}{target:>11}", flush=True)
        del training


def report_release(options: argparse.Namespace) -> None:
    settings = [INT8, INT8_RELEASED, INT4, INT4_RELEASED]
    _, seconds, _ = seconds_of(settings, options)
    print(f"\n{'backward plus step':<52}{'ms':>9}{'against native':>16}")
    for number, (setting, times) in enumerate(zip(settings, seconds, strict=True)):
        change = f"{median_ratio(times, seconds[number - 1]) - 1:+.1%}" if number % 2 else ""
        print(f"{setting!s:<52}{1000 * statistics.median(times):>9.1f}{change:>16}", flush=True)


def report_whole(options: argparse.Namespace) -> None:
    settings = [STOCK, DEFAULT, INT8, INT4_RELEASED]
    peaks = [peak_of(setting, GPT2_SMALL, options.batch, options.device)[0] for setting in settings]
    forward, rest, count = seconds_of(settings, options)
    seconds = [[a + b for a, b in zip(*halves, strict=True)] for halves in zip(forward, rest, strict=True)]
    print(f"\n{'whole step':<52}{'ms':>9}{'speed':>8}{'peak MiB':>10}{'B/param':>9}")
    for setting, times, peak in zip(settings, seconds, peaks, strict=True):
        line = f"{setting!s:<52}{1000 * statistics.median(times):>9.1f}{median_ratio(seconds[0], times):>7.2f}x"
        print(f"{line}{peak / 2**20:>10.0f}{peak / count:>9.1f}", flush=True)


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "bytes": report_bytes,
    "whole": report_whole,
    "release": report_release,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help="by default all")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, help="by default 15 on a GPU and 5 on a CPU")
    parser.add_argument(
        "--batch", type=int, nargs=2, metavar=("ROWS", "TOKENS"), help="by default 8 1024 on a GPU and 1 64 on a CPU"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    options.device = torch.empty(0, device=options.device).device
    on_gpu = options.device.type == "cuda"
    options.batch = options.batch or ((8, 1024) if on_gpu else (1, 64))
    options.rounds = (15 if on_gpu else 5) if options.rounds is None else options.rounds
    if min(options.rounds, *options.batch) < 1 or options.batch[1] > GPT2_SMALL.context:
        parser.error(f"--rounds and --batch must be positive, with at most {GPT2_SMALL.context} tokens in a row")
    if on_gpu:
        torch.cuda.set_device(options.device)
    hardware = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    print(f"{hardware}, torch {torch.__version__}; GPT-2 small takes {options.batch[0]} x {options.batch[1]} tokens")
    for name, report in PARTS.items():  # in this order, because on the CPU the peaks must come before the times
        if name in (options.parts or PARTS):
            report(options)


if __name__ == "__main__":
    main()
