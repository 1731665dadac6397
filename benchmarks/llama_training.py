"""Trains a 1B Llama from random weights in each setting, on a GPU: python benchmarks/llama_training.py [setting ...]

Every setting starts from the same weights, sees the same batches, and clips at 1. The loss is the mean over the last
tenth of the steps. It fails if a setting raises an error, or does not lower the loss.
"""

from __future__ import annotations

import argparse
import gc
import sys
import traceback
from typing import NamedTuple

import torch
from llama import SIZES, Size, batches, llama, seconds_for_each, whole_step
from torch import Tensor

import halfstep

INT8 = {"moments": "int8", "weights": "split8"}
RELEASE = {**INT8, "gradients": "release"}
THREE_BYTES = {"moments": "int4", "second_moment": "factored", "weights": "split4", "gradients": "release"}
STOCK = {"torch-fp32": torch.float32, "torch-bf16": torch.bfloat16}  # torch's fused AdamW, by the weights' dtype
OURS = {
    "defaults": {},
    "fp16": {"moments": "fp16"},
    "int8": INT8,
    "int8-release": RELEASE,
    "int4-release": {**RELEASE, "moments": "int4"},
    "int4-native-release": {**RELEASE, "moments": "int4", "weights": "native"},
    "three-bytes": THREE_BYTES,
    "three-bytes-offload": {**THREE_BYTES, "offload": True},
    "int8-release-offload": {**RELEASE, "offload": True},
}
_UNTIMED_STEPS = 3  # they compile the kernels and make the state


class Outcome(NamedTuple):
    first_loss: float
    loss: float
    seconds: float
    peak: int
    elements: int


def train(setting: str, size: Size, data: Tensor, lr: float) -> Outcome:
    model, losses = llama(size).to(STOCK.get(setting, torch.bfloat16)), []
    if setting in STOCK:
        optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)
    else:
        optimizer = halfstep.AdamW(model.parameters(), lr=lr, max_grad_norm=1.0, backend="fused", **OURS[setting])
    tenth = -(-len(data) // 10)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / tenth, 1 - step / len(data)))

    def step(number: int) -> None:
        losses.append(whole_step(model, optimizer, data[number], clip=setting in STOCK))
        schedule.step()

    torch.cuda.reset_peak_memory_stats()
    seconds_for_each(step, range(_UNTIMED_STEPS))
    seconds = seconds_for_each(step, range(_UNTIMED_STEPS, len(data)))
    last, elements = torch.stack(losses[-tenth:]).mean(), sum(map(torch.numel, model.parameters()))
    return Outcome(float(losses[0]), float(last), seconds, torch.cuda.max_memory_allocated(), elements)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="setting", help=f"by default all: {', '.join(STOCK | OURS)}")
    parser.add_argument("--model", choices=SIZES, default="1b")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, nargs=2, default=(4, 1024), metavar=("ROWS", "TOKENS"))
    parser.add_argument("--lr", type=float, default=2e-4)
    options = parser.parse_args()
    if unknown := set(options.settings) - set(STOCK | OURS):
        parser.error(f"unknown setting {unknown.pop()!r}; choose from {', '.join(STOCK | OURS)}")
    if options.steps <= _UNTIMED_STEPS or min(options.batch) < 1:
        parser.error(f"--steps must be above {_UNTIMED_STEPS}, and --batch positive")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")

    size, (rows, length) = SIZES[options.model], options.batch
    data, reference, failed = batches(options.steps, rows, length, size.vocabulary), None, False
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"Llama {options.model}, {options.steps} steps of {rows} x {length} tokens, lr {options.lr}")
    print(f"{'setting':<22}{'first loss':>11}{'loss':>8}{'to first row':>14}{'ms':>9}{'peak GB':>9}{'B/param':>9}")
    for setting in options.settings or STOCK | OURS:
        gc.collect()
        torch.cuda.empty_cache()
        try:
            outcome = train(setting, size, data, options.lr)
        except Exception:  # the other settings may still work
            print(f"{setting} FAILED:\n{traceback.format_exc()}")
            failed = True
            continue
        reference, learnt = reference or outcome.loss, outcome.loss < outcome.first_loss
        failed |= not learnt
        print(
            f"{setting:<22}{outcome.first_loss:>11.3f}{outcome.loss:>8.3f}{outcome.loss / reference - 1:>+14.2%}"
            f"{1000 * outcome.seconds:>9.1f}{outcome.peak / 1e9:>9.2f}{outcome.peak / outcome.elements:>9.2f}",
            "" if learnt else " FAILED to learn",
            flush=True,
        )
    return failed


if __name__ == "__main__":
    sys.exit(main())
