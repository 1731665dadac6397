"""A first look at a GPU: the time of a step over a billion parameters, on the GPU and on the host apart.

The GPU is kept busy while the host queues a step, so neither time includes the other. A row needs up to 25 GB, and is
left out if that is not free. The last keeps 4 GB of state on the host, and its time lacks the first and last copies.
"""

from __future__ import annotations

import argparse
import gc
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from llama import SIZES, Llama
from peers import torch_best, torch_fused
from step import CLIP, FACTORED, INT4, INT8, Race, our_step, peer_step
from stream import streaming_loop
from timing import Step
from workloads import Shapes, gpt2_shapes

_MOST_CYCLES_A_SECOND = 3e9


class Times(NamedTuple):
    gpu: float
    host: float
    gpu_waited: bool  # for the host, so that its time is too long


def time_once(step: Step, head_start: float) -> Times:
    """The GPU idles for at least `head_start` seconds before it begins."""
    begin = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    torch.cuda._sleep(int(head_start * _MOST_CYCLES_A_SECOND))
    begin.record()
    start = time.perf_counter()
    step()
    host = time.perf_counter() - start
    gpu_waited = begin.query()
    end.record()
    end.synchronize()
    return Times(begin.elapsed_time(end) / 1000, host, gpu_waited)


def median_times(step: Step, rounds: int) -> Times:
    step()
    head_start = 2 * time_once(step, 0).host + 0.01
    gpu, host, gpu_waited = zip(*(time_once(step, head_start) for _ in range(rounds)), strict=True)
    return Times(statistics.median(gpu), statistics.median(host), any(gpu_waited))


def rows(shapes: Shapes, odd_shapes: Shapes, device: torch.device) -> dict[str, Callable[[], tuple[Step, int]]]:
    """Each makes a step, and gives the bytes that it moves in the GPU's memory, or 0."""
    fp32 = Race(torch.float32, {}, {}, shapes=shapes)
    bf16 = Race(torch.bfloat16, {}, {}, shapes=shapes)
    odd = Race(torch.bfloat16, {}, {}, shapes=odd_shapes)
    return {
        "copy": partial(streaming_loop, device),
        "fp32: torch's fused AdamW": lambda: (peer_step(fp32, torch_fused, device), 0),
        "fp32": partial(our_step, fp32, {}, device),
        "bf16, clipped: torch's best": lambda: (peer_step(bf16, torch_best, device), 0),
        "split16": partial(our_step, bf16, CLIP, device),
        "fp16 moments": partial(our_step, bf16, {**CLIP, "moments": "fp16"}, device),
        "int8, split8": partial(our_step, bf16, {**CLIP, **INT8}, device),
        "int4, split8": partial(our_step, bf16, {**CLIP, **INT4}, device),
        "int4, factored, split4": partial(our_step, bf16, {**CLIP, **FACTORED}, device),
        "the same, 1,600 wide": partial(our_step, odd, {**CLIP, **FACTORED}, device),
        "int8, split8, offload=True": lambda: (our_step(bf16, {**CLIP, **INT8, "offload": True}, device)[0], 0),
    }


def measure(make: Callable[[], tuple[Step, int]], rounds: int) -> str:
    step, moved = make()
    times = median_times(step, rounds)
    rate = f"{moved / times.gpu / 1e9:.0f}" if moved else ""
    remark = "  the GPU may have waited for the host" if times.gpu_waited else ""
    return f"{1000 * times.gpu:>9.2f}{1000 * times.host:>9.2f}{rate:>8}{remark}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--tiny", action="store_true", help="cut the tensors down, to compile the kernels or to rehearse"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be positive")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    with torch.device("meta"):
        model = Llama(SIZES["tiny" if arguments.tiny else "1b"], recompute=False)
    shapes = [tuple(param.shape) for param in model.parameters()]
    odd_shapes = [(64, 1600), (1600,)] if arguments.tiny else gpt2_shapes(layers=37, width=1600)

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {sum(map(math.prod, shapes)):,} parameters")
    print(f"{'':<32}{'GPU, ms':>9}{'host, ms':>9}{'GB/s':>8}")
    for label, make in rows(shapes, odd_shapes, torch.device("cuda", 0)).items():
        try:
            result = measure(make, arguments.rounds)
        except torch.OutOfMemoryError:
            result = "  is left out: it does not fit"
        print(f"{label:<32}{result}", flush=True)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
