"""Counts what stream_weights needs, on the tests' virtual GPU: python benchmarks/streaming_counts.py [part ...]

gpu       the GPU's peak, and the waits for the GPU on backward's thread
host      the host's peak, from loading a Llama of 550 million parameters to saving it (3 GB of memory, 4 GB of disk)
planned   what halfstep-plan says of the largest models that the manual lists

Each job takes three bytes a parameter, releases its gradients and clips. The script fails if one misses its target.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import io
import json
import multiprocessing
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from offload_counts import Row, report, virtual_gpu
from peaks import off_the_heap
from torch import Tensor

import halfstep
from halfstep.integrations.planning import cli

SETTINGS = {"moments": "int4", "second_moment": "factored", "weights": "split4", "gradients": "release"}
SHAPE = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
#: The kind of model, its shape, and the memory of the GPU and of the host in GB.
PLANNED = {
    "Llama 3 8B": ("llama", (32, 4096, 14336, 32, 128256), 12, 32),
    "Qwen3-14B": ("qwen3", (40, 5120, 17408, 40, 151936), 16, 64),
    "Qwen3-32B": ("qwen3", (64, 5120, 25600, 64, 151936), 24, 128),
}


def llama(*shape: int) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig  # only once the virtual GPU has started

    return AutoModelForCausalLM.from_config(LlamaConfig(**dict(zip(SHAPE, shape, strict=True))), dtype=torch.bfloat16)


def loss_of(model: Any, length: int = 16) -> Tensor:
    model.activation_checkpointing_enable({"use_reentrant": False})
    tokens = torch.arange(length)[None]
    return model.train()(tokens, labels=tokens, use_cache=False).loss


def optimizer_for(model: Any) -> halfstep.AdamW:
    return halfstep.AdamW(model.parameters(), lr=1e-5, max_grad_norm=1.0, backend="fused", **SETTINGS)


def size_of(module: Any) -> int:
    return sum(2 * param.numel() for param in module.parameters())


@contextlib.contextmanager
def waits_of_the_worker() -> Iterator[list[str]]:
    """The virtual GPU counts the waits of all threads together."""
    waits = []
    synchronize = torch.cuda.Event.synchronize

    def counted(event: Any) -> None:
        if (name := threading.current_thread().name).startswith("halfstep"):
            waits.append(name)
        synchronize(event)

    with mock.patch.object(torch.cuda.Event, "synchronize", counted):
        yield waits


def count_gpu() -> list[Row]:
    model = llama(12, 256, 768, 4, 2048)
    row = halfstep.plan_memory(model, loss_of, memory="1TB", reserve=0)[-1]
    layer = size_of(model.model.layers[0])
    root = size_of(model) - size_of(model.model.layers)
    before = torch.cuda.memory_allocated()
    optimizer = optimizer_for(halfstep.stream_weights(model))
    for _ in range(3):
        with virtual_gpu.counting() as forward:
            loss = loss_of(model)
        with virtual_gpu.counting() as backward, waits_of_the_worker() as elsewhere:
            loss.backward()
            optimizer.step()
        optimizer.zero_grad()
    peak = max(forward.peak, backward.peak) - before
    elements = size_of(model) / 2
    return [
        Row(
            "GPU's peak, MB", peak / 1e6, (4 * layer + 2 * root + row.parts["activations"] + row.parts["logits"]) / 1e6
        ),
        Row("  planned", row.device_bytes / 1e6),
        Row("Waits in backward, and in step()", backward.syncs - len(elsewhere), 0),
        Row("  on the worker's thread", len(elsewhere)),
        Row("Bytes a parameter to the GPU", (forward.to_device + backward.to_device) / elements),
        Row("  and to the host", backward.to_host / elements),
        Row("  of both, without pinning", (forward.unpinned + backward.unpinned) / elements),
    ]


def own_memory() -> int:
    """The process's pages without those of mapped files, which the system takes back, and without the GPU's."""
    on_gpu = torch.cuda.memory_allocated()
    sizes = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * sum(map(int, sizes)) - max(on_gpu, torch.cuda.memory_allocated())


def peak_of(work: Callable[[], object]) -> int:
    """Samples `own_memory` every millisecond."""
    samples = [own_memory()]
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(own_memory())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return max(samples)


def save_llama(folder: str, *shape: int) -> None:
    llama(*shape).save_pretrained(folder)


def whole_job(folder: str) -> dict[str, int]:
    """Returns the peak of each stage, and the size of a layer and of the model."""
    from transformers import AutoModelForCausalLM

    job: dict[str, Any] = {}

    def load() -> None:
        job["model"] = halfstep.stream_weights(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16))
        job["optimizer"] = optimizer_for(job["model"])
        job["optimizer"].prepare()

    @off_the_heap()  # the virtual GPU takes its memory from the heap, and would leave holes that no real one does
    def train() -> None:
        for _ in range(2):
            loss_of(job["model"]).backward()
            job["optimizer"].step()
            job["optimizer"].zero_grad()

    def save() -> None:
        torch.save(job["optimizer"].state_dict(), Path(folder, "optimizer.pt"))
        halfstep.save_pretrained(job["model"], job["optimizer"], Path(folder, "tuned"))

    peaks = {stage.__name__: peak_of(stage) for stage in (load, train, save)}
    return {**peaks, "layer": size_of(job["model"].model.layers[0]), "model": size_of(job["model"])}


def count_host() -> list[Row]:
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        save_llama(small, 1, 256, 512, 4, 512)
        whole_job(small)  # which imports the libraries, and loads the kernels
        writer = multiprocessing.get_context("spawn").Process(target=save_llama, args=(large, 32, 1024, 4096, 16, 8192))
        writer.start()
        writer.join()
        gc.collect()
        interpreter = own_memory()
        sizes = whole_job(large)
    elements = sizes["model"] / 2
    buffers = 2 * sizes["layer"]  # its weights and its gradients
    peaks = {stage: (sizes[stage] - interpreter) / elements for stage in ("load", "train", "save")}
    return [
        Row("Millions of parameters", elements / 1e6),
        *(Row(f"Host, bytes a parameter: {stage}", peak) for stage, peak in peaks.items()),
        Row("  most, less one layer's buffers", max(peaks.values()) - buffers / elements, 3.4),
    ]


def count_planned() -> list[Row]:
    rows = []
    for name, (kind, shape, gpu, host) in PLANNED.items():
        config = {"model_type": kind, "head_dim": 128, "num_key_value_heads": 8, **dict(zip(SHAPE, shape, strict=True))}
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
            Path(folder, "config.json").write_text(json.dumps(config))
            cli.main([folder, f"--memory={gpu}GB", f"--host-memory={host}GB", "--checkpointing", "--json"])
        row = json.loads(output.getvalue())["rows"][-1]
        rows += [Row(f"{name}, GB on the GPU", row["device_bytes"] / 1e9, gpu)]
        rows += [Row("  and on the host", row["host_bytes"] / 1e9, host)]
    return rows


PARTS = {"gpu": count_gpu, "host": count_host, "planned": count_planned}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help="by default all")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    virtual_gpu.install()
    return sum(report(name, PARTS[name]()) for name in parts)


if __name__ == "__main__":
    sys.exit(main())
