"""Fine-tunes a pretrained model in each setting, with paired seeds: run.py TEXT_FILE RESULTS_FILE

Each run adds a line to the results, and one that is already there is not repeated. report.py reads them.
"""

from __future__ import annotations

import argparse
import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import halfstep
from halfstep.optimizers import state_bytes
from halfstep.training.precision import WidenedMatmuls

_SPLIT8 = {"weights": "split8"}
# Options of halfstep.AdamW on a bf16 model, or the name of another optimizer.
SETTINGS: dict[str, Any] = {
    "stock fp32": "torch",
    "int4, release": {"moments": "int4", "gradients": "release", **_SPLIT8},
    "stock bf16": "torch",
    "int4, release, native": {"moments": "int4", "gradients": "release", "weights": "native"},
    "int8, release": {"moments": "int8", "gradients": "release", **_SPLIT8},
    "int8": {"moments": "int8", **_SPLIT8},
    "int4, int8 gradients": {"moments": "int4", "gradients": "int8", **_SPLIT8},
    "fp16 moments": {"moments": "fp16"},
    "defaults": {},
    "bitsandbytes 8-bit": "bitsandbytes",
}
LR, CLIP_NORM, VALID_SEQUENCES = 5e-5, 1.0, 48


def build(setting: str, name: str, device: torch.device, seed: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    # Without dropout, runs of one seed differ in nothing but their setting.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()
    options = SETTINGS[setting]
    if isinstance(options, dict):
        halfstep.cast_model(model, torch.bfloat16)
        return model, halfstep.AdamW(
            model.parameters(), LR, max_grad_norm=CLIP_NORM, seed=seed, backend="fused", **options
        )
    if setting != "stock fp32":
        model.bfloat16()
    if options == "torch":
        return model, torch.optim.AdamW(model.parameters(), LR, fused=True)
    from bitsandbytes.optim import AdamW8bit

    return model, AdamW8bit(model.parameters(), LR)


def loss_of(model: nn.Module, tokens: Tensor) -> Tensor:
    logits = model(tokens[:, :-1]).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def fine_tune(setting: str, seed: int, train: Tensor, valid: Tensor, arguments: argparse.Namespace) -> dict[str, Any]:
    model, optimizer = build(setting, arguments.model, train.device, seed)
    ours = isinstance(optimizer, halfstep.FusedOptimizer)
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))
    # The same products as 16-bit hardware makes, at a speed that a CPU can bear.
    with WidenedMatmuls(torch.bfloat16) if train.is_cpu else nullcontext():
        for batch in order.split(arguments.batch_size)[: arguments.steps]:
            loss_of(model, train[batch]).backward()
            if not ours:
                nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            loss = torch.stack([loss_of(model, batch) for batch in valid.split(8)]).mean().item()
    params = list(model.parameters())
    plain = (2 * sum(param.nbytes for param in params) + state_bytes(optimizer)) / sum(map(torch.numel, params))
    return {"setting": setting, "seed": seed, "loss": loss, "bytes": optimizer.bytes_per_param() if ours else plain}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    for name, default in ("steps", 150), ("batch-size", 2), ("context", 64):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()

    ids = AutoTokenizer.from_pretrained(arguments.model)(arguments.text.read_text("utf-8"), verbose=False).input_ids
    sequences = torch.tensor(ids, device=arguments.device).unfold(0, arguments.context + 1, arguments.context)
    held_out = len(sequences) // 20
    if held_out < VALID_SEQUENCES or len(sequences) - held_out < arguments.steps * arguments.batch_size:
        parser.error(f"{arguments.text} has {len(ids):,} tokens, which is too few")
    train, valid = sequences[:-held_out], sequences[-held_out :: held_out // VALID_SEQUENCES][:VALID_SEQUENCES]
    arguments.results.touch()
    for seed in arguments.seeds:
        for setting in arguments.settings:
            done = {
                (row["setting"], row["seed"]) for row in map(json.loads, arguments.results.read_text().splitlines())
            }
            if (setting, seed) not in done:
                line = json.dumps(fine_tune(setting, seed, train, valid, arguments))
                print(line, flush=True)
                with arguments.results.open("a") as results:
                    results.write(line + "\n")


if __name__ == "__main__":
    main()
