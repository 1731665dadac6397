"""The speed of offload=True, on a GPU: python benchmarks/offload.py [part ...]

capped    whole steps of Llama 3 8B's shapes, with the GPU's memory limited to 24 GB
copies    the rate at which step() moves a 1B Llama's state, against plain pinned copies
whole     whole steps of the 8B shapes with and without offloading, and with torchao if it is installed

halfstep has int8 moments and split8 weights, clips, and in whole steps releases its gradients. torchao does not clip.
The 8B shapes need 80 GB of GPU memory without the limit, and torchao needs about as much on the host.
Paged optimizers are left out: asking for more managed memory than the GPU has free can hang it.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch
from llama import SIZES, batches, llama, seconds_for_each, whole_step

import halfstep

SETTINGS = {"lr": 1e-5, "moments": "int8", "weights": "split8", "max_grad_norm": 1.0, "backend": "fused"}
PEERS = {"torchao": "torchao CPUOffloadOptimizer"}


def optimizer_for(contender: str, params: list[torch.Tensor]) -> Any:
    if contender == "torchao":
        from torchao.optim import CPUOffloadOptimizer

        return CPUOffloadOptimizer(params, torch.optim.AdamW, offload_gradients=True, lr=SETTINGS["lr"])
    return halfstep.AdamW(params, gradients="release", offload=contender != "resident", **SETTINGS)


def time_whole_steps(contender: str, options: argparse.Namespace) -> dict[str, float]:
    if contender == "capped":
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, options.cap_gb * 1e9 / total))
    size = SIZES[options.model or "8b"]
    model, data = llama(size, recompute=True), batches(options.steps + 2, *options.batch, size.vocabulary)
    optimizer = optimizer_for(contender, list(model.parameters()))
    losses = []

    def step(number: int) -> None:
        losses.append(whole_step(model, optimizer, data[number]))

    seconds_for_each(step, range(2))
    seconds = seconds_for_each(step, range(2, len(data)))
    if not torch.stack(losses).isfinite().all():
        raise RuntimeError("The loss is not finite.")
    return {"seconds": seconds, "peak": torch.cuda.max_memory_allocated()}


def time_copies(options: argparse.Namespace) -> dict[str, float]:
    """Bytes a second in each direction."""
    params = list(llama(SIZES[options.model or "1b"]).parameters())
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer, rounds = halfstep.AdamW(params, offload=True, **SETTINGS), range(options.steps)
    optimizer.step()
    state = optimizer.memory_use().host
    on_host = [torch.zeros(min(state, 1 << 30), dtype=torch.uint8, pin_memory=True) for _ in range(2)]
    on_gpu = [tensor.cuda() for tensor in on_host]
    inwards, outwards = (on_gpu[0], on_host[0], torch.cuda.Stream()), (on_host[1], on_gpu[1], torch.cuda.Stream())

    def plain_rate(*copies: tuple[torch.Tensor, torch.Tensor, torch.cuda.Stream]) -> float:
        def copy(_: int) -> None:
            for destination, source, stream in copies:
                with torch.cuda.stream(stream):
                    destination.copy_(source, non_blocking=True)

        return on_host[0].nbytes / seconds_for_each(copy, rounds)

    return {
        "plain copy to the GPU": plain_rate(inwards),
        "plain copy to the host": plain_rate(outwards),
        "both at once": plain_rate(inwards, outwards),
        "halfstep": state / seconds_for_each(lambda _: optimizer.step(), rounds),
    }


def in_new_process(job: str) -> dict[str, float] | None:
    """Pinned memory outlives its optimizer, and would crowd the next one."""
    done = subprocess.run([sys.executable, *sys.orig_argv[1:], "--job", job], capture_output=True, text=True)
    if done.returncode == 0:
        return json.loads(done.stdout.splitlines()[-1])
    if job in PEERS:
        print(f"{PEERS[job]} is left out: {done.stderr.strip().rpartition(chr(10))[2][:200] or done.returncode}")
        return None
    raise RuntimeError(f"FAILED with status {done.returncode}:\n{done.stderr}")


def report_capped(options: argparse.Namespace) -> None:
    result = in_new_process("capped")
    print(f"Under {options.cap_gb:g} GB: {1000 * result['seconds']:.0f} ms a step, peak {result['peak'] / 1e9:.2f} GB")


def report_copies(_: argparse.Namespace) -> None:
    rates = in_new_process("copies")
    print(f"{'':<32}{'GB/s each way':>14}")
    for label, rate in rates.items():
        print(f"{label:<32}{rate / 1e9:>14.1f}")
    print(f"halfstep reaches {rates['halfstep'] / rates['both at once']:.0%} of both at once. The target is 85%.")


def report_whole(_: argparse.Namespace) -> None:
    print(f"{'whole step':<32}{'ms':>9}{'time':>8}{'peak GB':>9}")
    resident = None
    for job, label in {"resident": "halfstep", "offloaded": "halfstep, offload=True", **PEERS}.items():
        if result := in_new_process(job):
            seconds, resident = result["seconds"], resident or result["seconds"]
            print(f"{label:<32}{1000 * seconds:>9.0f}{seconds / resident:>7.2f}x{result['peak'] / 1e9:>9.2f}")
    print("The target for offload=True is at most 1.15x, and less than torchao.")


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "capped": report_capped,
    "copies": report_copies,
    "whole": report_whole,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help="by default all")
    parser.add_argument("--model", choices=SIZES, help="for every part")
    parser.add_argument("--steps", type=int, default=4, help="that are timed")
    parser.add_argument("--batch", type=int, nargs=2, default=(4, 2048), metavar=("ROWS", "TOKENS"))
    parser.add_argument("--cap-gb", type=float, default=24.0)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    if min(options.steps, *options.batch) < 1:
        parser.error("--steps and --batch must be positive")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    if options.job:
        print(json.dumps(time_copies(options) if options.job == "copies" else time_whole_steps(options.job, options)))
        return 0

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.batch[0]} x {options.batch[1]} tokens")
    failed = False
    for name in options.parts or PARTS:
        print(f"\n{name}", flush=True)
        try:
            PARTS[name](options)
        except RuntimeError as error:  # the other parts may still work
            print(error)
            failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main())
