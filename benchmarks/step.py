"""The whole optimizer step against its peers: python benchmarks/step.py [--device cuda] [race ...]"""

from __future__ import annotations

import argparse
import math
import platform
import re
import statistics
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from peers import Contender, installed, torch_best, torch_fused
from stream import streaming_loop
from timing import Step, interleaved, median_ratio
from workloads import MANY_SMALL, Shapes, gpt2_shapes, parameters, resnet50_shapes, with_idle_tenth

import halfstep
from halfstep.ops import backends
from halfstep.optimizers import state_bytes

CLIP = {"max_grad_norm": 1.0}
INT8 = {"moments": "int8", "weights": "split8"}
INT4 = {"moments": "int4", "weights": "split8"}
FACTORED = {"moments": "int4", "weights": "split4", "second_moment": "factored"}
ADAFACTOR = {"lr": 1e-3, "relative_step": False, "scale_parameter": False}
TORCHAO: dict[str, Any] = {"clip": True, "bf16_stochastic_round": True}
CONVNET_SETTINGS = {"split16, clipped": CLIP, "int8 moments, split8, clipped": {**CLIP, **INT8}}


@dataclass
class Race:
    """Speeds are given against the first peer, or without one against our first setting."""

    dtype: torch.dtype
    peers: dict[str, Contender]
    ours: dict[str, dict[str, Any]]
    optimizer: type[halfstep.FusedOptimizer] = halfstep.AdamW
    shapes: Shapes = field(default_factory=gpt2_shapes)
    channels_last: bool = False
    idle_tenth: bool = False

    def parameters(self, device: torch.device) -> list[torch.Tensor]:
        return parameters(self.shapes, self.dtype, device, self.channels_last)

    def timed(self, step: Step, params: list[torch.Tensor]) -> Step:
        return with_idle_tenth(step, params) if self.idle_tenth else step


RACES = {
    "fp32": Race(
        torch.float32,
        {
            "torch fused AdamW": torch_fused,
            "DeepSpeed CPUAdam": installed("deepspeed.ops.adam.DeepSpeedCPUAdam", weight_decay=0.01),
            "apex FusedAdam": installed("apex.optimizers.FusedAdam", weight_decay=0.01),
        },
        {"fp32": {}},
    ),
    "clipped": Race(torch.float32, {"torch's best": torch_best}, {"fp32, clipped": CLIP}),
    "bf16": Race(
        torch.bfloat16,
        {"torch's best": torch_best},
        {
            "master, clipped": {**CLIP, "weights": "master"},
            "split16, clipped": CLIP,
            "split16, scaled and clipped": {**CLIP, "scale": 4.0},
            "fp16 moments, split16, clipped": {**CLIP, "moments": "fp16"},
            "int8 moments, split8, clipped": {**CLIP, **INT8},
            "int4 moments, split8, clipped": {**CLIP, **INT4},
            "int4, factored, split4, clipped": {**CLIP, **FACTORED},
            "int8 moments, native, clipped": {**CLIP, "moments": "int8", "weights": "native"},
        },
    ),
    "int4": Race(torch.bfloat16, {}, {"int8 moments, split8": INT8, "int4 moments, split8": INT4}),
    "average": Race(
        torch.bfloat16,
        {},
        {
            "split16": {},
            "split16, ema_decay": {"ema_decay": 0.999},
            "the same, as an offset": {"ema_decay": 0.999, "ema_storage": "offset"},
        },
    ),
    "adafactor": Race(
        torch.bfloat16,
        {"transformers Adafactor": installed("transformers.optimization.Adafactor", **ADAFACTOR)},
        {"Adafactor, split16": ADAFACTOR, "Adafactor, split4": {**ADAFACTOR, "weights": "split4"}},
        halfstep.Adafactor,
    ),
    "portable": Race(
        torch.bfloat16, {"torch's best": torch_best}, {"portable, split16, clipped": {**CLIP, "backend": "portable"}}
    ),
    "8bit": Race(
        torch.bfloat16,
        {
            "bitsandbytes AdamW8bit, fp32 weights": installed("bitsandbytes.optim.AdamW8bit", clip=True, fp32=True),
            "bitsandbytes AdamW8bit": installed("bitsandbytes.optim.AdamW8bit", clip=True),
            "torchao AdamW8bit, stochastic": installed("torchao.optim.AdamW8bit", **TORCHAO),
            "flashoptim FlashAdamW": installed("flashoptim.FlashAdamW", clip=True),
        },
        {
            "int8 moments, split8, clipped": {**CLIP, **INT8},
            "int8 moments, native, clipped": {**CLIP, "moments": "int8", "weights": "native"},
        },
    ),
    "4bit": Race(
        torch.bfloat16,
        {"torchao AdamW4bit, stochastic": installed("torchao.optim.AdamW4bit", **TORCHAO)},
        {
            "int4 moments, native, clipped": {**CLIP, "moments": "int4", "weights": "native"},
            "int4, factored, split4, clipped": {**CLIP, **FACTORED},
        },
    ),
    "kahan": Race(
        torch.bfloat16,
        {"optimi Kahan AdamW": installed("optimi.AdamW", kahan_sum=True)},
        {"AnyPrecision, Kahan": {"use_kahan_summation": True, "weight_decay": 0.01}},
        halfstep.AnyPrecisionAdamW,
    ),
    "lamb": Race(
        torch.float32,
        {
            "pytorch-optimizer Lamb": installed("pytorch_optimizer.Lamb", weight_decay=0.01),
            "apex FusedLAMB": installed("apex.optimizers.FusedLAMB"),
        },
        {"LAMB, clipped": {}},
        halfstep.LAMB,
    ),
    "small": Race(torch.float32, {"torch fused AdamW": torch_fused}, {"2,000 x 256": {}}, shapes=MANY_SMALL),
    "idle": Race(
        torch.float32,
        {"torch fused AdamW": torch_fused},
        {"2,000 x 256, a tenth idle": {}},
        shapes=MANY_SMALL,
        idle_tenth=True,
    ),
    "convnet": Race(torch.bfloat16, {"torch's best": torch_best}, CONVNET_SETTINGS, shapes=resnet50_shapes()),
    "channels_last": Race(
        torch.bfloat16, {"torch's best": torch_best}, CONVNET_SETTINGS, shapes=resnet50_shapes(), channels_last=True
    ),
}


def peer_step(race: Race, build: Contender, device: torch.device) -> Step:
    params = race.parameters(device)
    step = build(params)
    step()
    return race.timed(step, params)


def our_step(race: Race, options: dict[str, Any], device: torch.device) -> tuple[Step, int]:
    """The step, and the bytes that it reads and writes."""
    options, params = dict(options), race.parameters(device)
    scale = torch.tensor(options.pop("scale"), device=device) if "scale" in options else None
    options.setdefault("backend", "fused" if device.type in ("cpu", "cuda") else "portable")
    optimizer = race.optimizer(params, **options)
    optimizer.prepare()
    grads = sum(param.nbytes for param in params)
    updated = grads + state_bytes(optimizer)
    rule = optimizer.rule(optimizer.param_groups[0])
    moved = grads + 2 * updated + grads * bool(optimizer.max_grad_norm or rule.factoring)
    moved += (grads + updated) * rule.layerwise
    return race.timed(lambda: optimizer.step(scale=scale), params), moved * 9 // 10 if race.idle_tenth else moved


def run(name: str, race: Race, device: torch.device, rounds: int) -> None:
    steps, moved = {}, {}
    for label, build in race.peers.items():
        try:
            steps[label] = peer_step(race, build, device)
        except Exception as error:  # a peer may be missing, or may not run on this device
            print(f"{label} is left out: {type(error).__name__}: {str(error).splitlines()[0][:100]}")
    for label, options in race.ours.items():
        steps[f"halfstep {label}"], moved[f"halfstep {label}"] = our_step(race, options, device)
    steps["streaming loop"], moved["streaming loop"] = streaming_loop(device)

    times = interleaved(steps, rounds, device)
    baseline, count = next(iter(times)), sum(map(math.prod, race.shapes))
    print(f"\n{f'{name}: {count:,} parameters':<44}{'ms':>9}{'speed':>8}{'B/param':>9}{'GB/s':>8}{'of loop':>9}")
    for label, seconds in times.items():
        line = f"{label:<44}{1000 * statistics.median(seconds):>9.2f}"
        if label == "streaming loop":
            line += f"{moved[label] / statistics.median(seconds) / 1e9:>25.1f}"
        else:
            line += f"{median_ratio(times[baseline], seconds):>7.2f}x"
        if label.startswith("halfstep"):
            share = median_ratio(times["streaming loop"], seconds) * moved[label] / moved["streaming loop"]
            line += f"{moved[label] / count:>9.1f}{moved[label] / statistics.median(seconds) / 1e9:>8.1f}{share:>9.0%}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", metavar="race", help=f"of {', '.join(RACES)}; by default all")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for the labels of our settings to race")
    parser.add_argument("--tiny", action="store_true", help="cut the tensors down, to try the benchmark itself")
    arguments = parser.parse_args()
    if unknown := set(arguments.races) - set(RACES):
        parser.error(f"unknown race {unknown.pop()!r}; choose from {', '.join(RACES)}")
    device = torch.empty(0, device=arguments.device).device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    kind = backends.runtime_for(device).kind if device.type in ("cpu", "cuda") else "portable"
    print(f"{device} ({kind}), {platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name in arguments.races or RACES:
        race = RACES[name]
        race = replace(race, ours={label: race.ours[label] for label in filter(arguments.only.search, race.ours)})
        if not race.ours:
            parser.error(f"--only matches none of the settings of {name}: {'; '.join(RACES[name].ours)}")
        if arguments.tiny:
            race = replace(race, shapes=[tuple(min(size, 128) for size in shape) for shape in race.shapes[:6]])
        run(name, race, device, arguments.rounds)


if __name__ == "__main__":
    main()
