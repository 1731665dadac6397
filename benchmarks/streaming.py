"""The speed of stream_weights: python benchmarks/streaming.py (cpu | gpu)

cpu   the CPU's whole step over GPT-2 small's tensors, against DeepSpeed's CPUAdam with its copies and clipping
gpu   whole steps of Llama 3 8B's shapes at 16,384 tokens, with streamed weights and with resident ones. It needs
      40 GB on the GPU and 32 GB on the host

Both fail if they miss their target. benchmarks/streaming_counts.py counts the memory.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import sys

import torch
from llama import SIZES, batches, llama, seconds_for_each, whole_step
from timing import Step, interleaved, median_ratio
from torch import Tensor
from workloads import gpt2_shapes, parameters

import halfstep

THREE_BYTES = {"moments": "int4", "second_moment": "factored", "weights": "split4", "gradients": "release"}
LEAST_SPEEDUP = 2.0
MOST_SLOWDOWN = 1.3


def ours(params: list[Tensor], **options: str) -> Step:
    """The gradients are there already, so a step under release takes them all at once."""
    optimizer = halfstep.AdamW(params, max_grad_norm=1.0, backend="fused", **options)
    grads = [param.grad for param in params]

    def step() -> None:
        optimizer.step()
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad

    return step


def deepspeed(params: list[Tensor]) -> Step:
    """ZeRO-Offload's work on the host: widen the gradients, clip them, step fp32 weights, and narrow those."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    masters = [torch.nn.Parameter(param.detach().float()) for param in params]
    for master in masters:
        master.grad = torch.empty_like(master)
    optimizer = DeepSpeedCPUAdam(masters, weight_decay=0.01)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_([master.grad for master in masters], [param.grad for param in params])
        torch.nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_copy_(params, masters)

    return step


def race_on_cpu(options: argparse.Namespace) -> bool:
    cpu = torch.device("cpu")

    def fresh() -> list[Tensor]:
        return parameters(gpt2_shapes(), torch.bfloat16, cpu)

    steps = {"DeepSpeed CPUAdam": deepspeed(fresh()), "halfstep": ours(fresh())}
    steps["halfstep, three bytes"] = ours(fresh(), **THREE_BYTES)
    times = interleaved(steps, options.steps or 9, cpu)
    speedups = {name: median_ratio(times["DeepSpeed CPUAdam"], seconds) for name, seconds in times.items()}
    print(f"{f'{torch.get_num_threads()} threads':<24}{'ms':>8}{'speed':>8}")
    for name, seconds in times.items():
        print(f"{name:<24}{1000 * statistics.median(seconds):>8.0f}{speedups[name]:>7.2f}x")
    print(f"The target for three bytes is at least {LEAST_SPEEDUP}x.")
    return speedups["halfstep, three bytes"] >= LEAST_SPEEDUP


def time_whole_steps(streams: bool, options: argparse.Namespace) -> tuple[float, float]:
    """Returns the seconds of a step, and the last loss."""
    size = SIZES[options.model]
    model = llama(size, recompute=True)
    if streams:
        halfstep.stream_weights(model)
    optimizer = halfstep.AdamW(model.parameters(), lr=1e-5, max_grad_norm=1.0, backend="fused", **THREE_BYTES)
    data = batches(2 + (options.steps or 4), *options.batch, size.vocabulary)
    losses = []

    def step(number: int) -> None:
        losses.append(whole_step(model, optimizer, data[number]))

    torch.cuda.reset_peak_memory_stats()
    seconds_for_each(step, range(2))
    seconds = seconds_for_each(step, range(2, len(data)))
    peak = torch.cuda.max_memory_allocated() / 1e9
    print(
        f"{'streamed' if streams else 'resident':<12}{1000 * seconds:>9.0f}{peak:>9.2f}{losses[-1]:>9.4f}", flush=True
    )
    return seconds, losses[-1].item()


def race_on_gpu(options: argparse.Namespace) -> bool:
    name = torch.cuda.get_device_name()
    print(f"{name}, {torch.get_num_threads()} threads, {options.batch[0]} x {options.batch[1]} tokens")
    print(f"{'':<12}{'ms':>9}{'peak GB':>9}{'loss':>9}")
    resident, resident_loss = time_whole_steps(False, options)
    gc.collect()
    torch.cuda.empty_cache()
    streamed, streamed_loss = time_whole_steps(True, options)
    print(f"Streaming takes {streamed / resident:.2f} times as long. The target is at most {MOST_SLOWDOWN}.")
    is_fast = streamed <= MOST_SLOWDOWN * resident or name.startswith("virtual")  # whose times mean nothing
    return is_fast and abs(streamed_loss - resident_loss) <= 0.02 * resident_loss


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("race", choices=["cpu", "gpu"])
    parser.add_argument("--model", choices=SIZES, default="8b", help="on the GPU")
    parser.add_argument("--batch", type=int, nargs=2, default=(4, 4096), metavar=("ROWS", "TOKENS"))
    parser.add_argument("--steps", type=int, help="that are timed")
    options = parser.parse_args()
    if options.race == "gpu" and not torch.cuda.is_available():
        parser.error("it needs a GPU")
    return not (race_on_gpu if options.race == "gpu" else race_on_cpu)(options)


if __name__ == "__main__":
    sys.exit(main())
