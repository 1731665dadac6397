"""The time of every call beside the step, in multiples of cloning the weights in fp32: python benchmarks/calls.py

    calls      casting, the first step, saving, loading, converting and exporting, for each model and format
    growth     the same with ten times the tensors, as a multiple of the time with the usual number
    saving     save_pretrained on GPT-2 small, as a multiple of transformers' own in fp32
    commands   each command's start, in seconds

Each call is timed in turns with the clone, and the median of the ratios is shown.
"""

from __future__ import annotations

import argparse
import copy
import functools
import io
import mmap
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import nn
from workloads import Shapes, gpt2_shapes, parameters, resnet50_shapes

import halfstep
from halfstep.ops.tensors.memory import return_freed_memory

CPU = torch.device("cpu")
MODELS = {
    "small": gpt2_shapes(layers=4, width=128)[1:],
    "gpt2": gpt2_shapes(),
    "resnet50": resnet50_shapes(),
    "odd": [(4_000_037,), (37, 100_003), (100_003, 37), (8, 515, 1027), *50 * [(131, 259)]],
}
FORMATS: dict[str, dict[str, str]] = {
    "fp32": {},
    "bf16": {"moments": "bf16", "weights": "kahan"},
    "fp16": {"moments": "fp16", "weights": "master"},
    "int8": {"moments": "int8", "weights": "split8"},
    "int4": {"moments": "int4", "weights": "split4", "second_moment": "factored"},
}

Call = Callable[[], object]


class Job:
    """A cast model after one step with an average. Each public method prepares a call, and returns it to be timed."""

    def __init__(self, shapes: Shapes, options: dict[str, Any]) -> None:
        self._options = {**options, "ema_decay": 0.999}
        self._wide = nn.ParameterList(parameters(shapes, torch.float32, CPU))
        self._model = halfstep.cast_model(copy.deepcopy(self._wide))
        for param, wide in zip(self._model, self._wide, strict=True):
            param.grad = wide.grad.bfloat16()
            wide.grad = None
        self._optimizer = self._build()
        self._optimizer.step()

    def clone(self) -> Call:
        """Into new pages. Those that malloc recycles make it up to four times as fast, depending on earlier calls."""
        pages = [torch.frombuffer(mmap.mmap(-1, p.nbytes, mmap.MAP_PRIVATE), dtype=p.dtype) for p in self._wide]
        return lambda: [new.copy_(param.detach().flatten()) for new, param in zip(pages, self._wide, strict=True)]

    def step(self) -> Call:
        self._optimizer.step()  # which takes the low bits back from any other optimizer
        return self._optimizer.step

    def cast_model(self) -> Call:
        model = copy.deepcopy(self._wide)
        return lambda: halfstep.cast_model(model)

    def first_step(self) -> Call:
        return halfstep.AdamW(self._fresh_model().parameters(), **self._options).step

    def save(self) -> Call:
        return lambda: torch.save(self._optimizer.state_dict(), io.BytesIO())

    def load_own(self) -> Call:
        return self._loading(self._optimizer.state_dict())

    def load_torchs(self) -> Call:
        return self._loading(self._optimizer.export_state_dict())

    def convert_to_fp32(self) -> Call:
        return self._loading(self._optimizer.state_dict(), moments="fp32", weights="split16", second_moment="full")

    def export_state_dict(self) -> Call:
        return self._optimizer.export_state_dict

    def averaged_weights(self) -> Call:
        def enter_and_leave() -> None:
            with self._optimizer.averaged_weights(self._model):
                pass

        return enter_and_leave

    def full_precision_state_dict(self) -> Call:
        return lambda: halfstep.full_precision_state_dict(self._model, self._optimizer)

    def load_full_precision(self) -> Call:
        return lambda: halfstep.load_full_precision(self._model, self._optimizer, self._wide.state_dict())

    def master_weights_step(self) -> Call:
        optimizer = halfstep.MasterWeights(torch.optim.AdamW(self._fresh_model().parameters(), fused=True))
        optimizer.step()
        return optimizer.step

    def scaler_step(self) -> Call:
        scaler = halfstep.build_scaler("dynamic")
        scaler.step(self._optimizer)
        scaler.update()
        return lambda: (scaler.step(self._optimizer), scaler.update())

    def _build(self, **changes: str) -> halfstep.AdamW:
        return halfstep.AdamW(self._model.parameters(), **(self._options | changes))

    def _loading(self, state_dict: dict[str, Any], **changes: str) -> Call:
        optimizer = self._build(**changes)
        return lambda: optimizer.load_state_dict(state_dict)

    def _fresh_model(self) -> nn.Module:
        model = halfstep.cast_model(copy.deepcopy(self._wide))
        for param, trained in zip(model, self._model, strict=True):
            param.grad = trained.grad
        return model


CALLS = [name for name in vars(Job) if not name.startswith("_") and name != "clone"]


def seconds(prepare: Callable[[], Call], clock: Callable[[], float]) -> float:
    call = prepare()
    return_freed_memory()  # so that this call, too, gets new pages
    start = clock()
    result = call()  # it is freed after the clock has stopped
    elapsed = clock() - start
    del result
    return elapsed


def ratio(ours: Callable[[], Call], unit: Callable[[], Call], options: argparse.Namespace) -> float:
    clock = time.process_time if options.cpu_time else time.perf_counter
    return statistics.median(seconds(ours, clock) / seconds(unit, clock) for _ in range(options.rounds))


def print_row(label: str, cells: list[Any]) -> None:
    print(f"{label:<28}" + "".join(f"{cell:>8}" for cell in cells), flush=True)


def calls(options: argparse.Namespace) -> None:
    for model in options.models:
        columns = []
        for name in options.formats:
            job = Job(MODELS[model], FORMATS[name])
            columns.append([ratio(getattr(job, call), job.clone, options) for call in options.calls])
            del job
        print_row(model, options.formats)
        for call, row in zip(options.calls, zip(*columns, strict=True), strict=True):
            print_row(f"  {call}", [f"{cell:.1f}" for cell in row])


def growth(options: argparse.Namespace) -> None:
    usual, many = (Job(count * [(64, 64)], FORMATS["int8"]) for count in (300, 3000))
    for call in options.calls:
        print_row(call, [f"{ratio(getattr(many, call), getattr(usual, call), options):.1f}"])


def saving(options: argparse.Namespace) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    wide = GPT2LMHeadModel(GPT2Config())
    model = halfstep.cast_model(copy.deepcopy(wide))
    for name in options.formats:
        optimizer = halfstep.AdamW(model.parameters(), **FORMATS[name])
        halfstep.load_full_precision(model, optimizer, wide.state_dict())
        with tempfile.TemporaryDirectory() as folder:
            ours = functools.partial(halfstep.save_pretrained, model, optimizer, folder)
            theirs = functools.partial(wide.save_pretrained, folder)
            print_row(name, [f"{ratio(lambda call=ours: call, lambda call=theirs: call, options):.1f}"])


def commands(options: argparse.Namespace) -> None:
    programs = {"import torch": "import torch", "import halfstep": "import halfstep"}
    for script in entry_points(group="console_scripts"):
        if script.name.startswith("halfstep-"):
            programs[f"{script.name} --help"] = f"from {script.module} import {script.attr}; {script.attr}()"
    for label, program in programs.items():
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", program, "--help"], check=True, capture_output=True)
        print_row(label, [f"{time.perf_counter() - start:.1f}"])


def main() -> None:
    parts = {part.__name__: part for part in (calls, growth, saving, commands)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=parts, default="calls")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=CALLS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
