"""A small language model whose gradient is 300 times too large at every 50th step: python benchmarks/spikes.py [TEXT]

It compares global clipping, the clipping by shares of gradients="release", and no clipping.
"""

from __future__ import annotations

import argparse
import inspect
import statistics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import halfstep
from halfstep.training.tasks.transformer import ByteTransformer

SETTINGS: dict[str, dict[str, Any]] = {
    "global clipping": {"max_grad_norm": 1.0},
    "release, clipped by shares": {"max_grad_norm": 1.0, "gradients": "release"},
    "release, not clipped": {"gradients": "release"},
}
_CONTEXT, _BATCH = 32, 16


def validation_loss(options: dict[str, Any], text: bytes | None = None, seed: int = 0, steps: int = 400) -> float:
    """Without a text it learns some of Python's own source code."""
    text = text or inspect.getsource(argparse).encode()
    windows = torch.tensor(list(text)).unfold(0, _CONTEXT + 1, _CONTEXT + 1)
    torch.manual_seed(seed)
    windows = windows[torch.randperm(len(windows))]
    held_out, training = windows[:256], windows[256:]
    model = ByteTransformer(layers=2, dim=48, heads=3, context=_CONTEXT, dropout=0.0)
    optimizer = halfstep.AdamW(model.parameters(), lr=3e-3, backend="fused", **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((1 + step) / 20, 1 - step / steps))

    def loss_on(batch: Tensor) -> Tensor:
        return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    for step in range(1, steps + 1):
        loss = loss_on(training[torch.randint(len(training), (_BATCH,))])
        (loss * (1 if step % 50 else 300)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return float(loss_on(held_out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a text file of at least 20 kB")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.text and not (arguments.text.is_file() and arguments.text.stat().st_size >= 20_000):
        parser.error(f"{arguments.text} is not a file of at least 20 kB")
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    text, baseline = arguments.text and arguments.text.read_bytes(), None
    for name, options in SETTINGS.items():
        losses = [validation_loss(options, text, seed) for seed in range(arguments.seeds)]
        baseline, each = baseline or statistics.mean(losses), " ".join(f"{loss:.3f}" for loss in losses)
        print(f"{name:<28}{statistics.mean(losses):.3f} {statistics.mean(losses) / baseline - 1:+7.2%}  ({each})")


if __name__ == "__main__":
    main()
