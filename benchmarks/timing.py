"""Times contenders in turns, so that a change in the machine's speed hits them all alike."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

Step = Callable[[], object]


def seconds_of(step: Step, device: torch.device) -> float:
    if device.type != "cuda":
        start = time.perf_counter()
        step()
        return time.perf_counter() - start
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize(device)
    # In training the host runs ahead of the GPU. Several steps in a row let it do so here.
    begin.record()
    for _ in range(10):
        step()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 10_000


def interleaved(steps: Mapping[str, Step], rounds: int, device: torch.device) -> dict[str, list[float]]:
    """Each contender's seconds in each round, after one round to warm up."""
    times = [{name: seconds_of(step, device) for name, step in steps.items()} for _ in range(rounds + 1)]
    return {name: [row[name] for row in times[1:]] for name in steps}


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


class Stopwatch:
    """Marks moments in a device's work without making the host wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[Any] = []

    def mark(self) -> None:
        self._marks.append(torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter())
        if self._on_gpu:
            self._marks[-1].record()

    def laps(self) -> list[float]:
        """The seconds from each mark to the next."""
        if not self._on_gpu:
            return [end - start for start, end in itertools.pairwise(self._marks)]
        self._marks[-1].synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(self._marks)]
