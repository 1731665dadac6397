"""Fine-tunes a pretrained model in each setting, with paired seeds: run.py TEXT_FILE RESULTS_FILE

Each run adds a line to the results, and one that is already there is not repeated. report.py reads them.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from settings import CLIP_NORM, SETTINGS
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from halfstep.training.model.precision import Precision
from halfstep.training.settings.config import PrecisionConfig

VALID_SEQUENCES = 48
# Runs can be compared only if they agree in these.
STUDY = ("model", "layers", "lr", "steps", "batch_size", "context")


def load_model(name: str, layers: int | None, device: torch.device) -> nn.Module:
    # Without dropout, runs of one seed differ in nothing but their setting.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()
    if layers:
        model.requires_grad_(False)
        blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
        blocks[-layers:].requires_grad_(True)
    return model


def loss_of(model: nn.Module, tokens: Tensor, autocast: bool) -> Tensor:
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
        logits = model(tokens[:, :-1], use_cache=False).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def stored_bytes(value: Any) -> int:
    if hasattr(value, "__tensor_flatten__"):  # torchao's codes and scales pose as one wide tensor
        return sum(stored_bytes(getattr(value, name)) for name in value.__tensor_flatten__()[0])
    return value.nbytes if isinstance(value, Tensor) else 0


def bytes_per_param(optimizer: torch.optim.Optimizer) -> float:
    if hasattr(optimizer, "bytes_per_param"):
        return optimizer.bytes_per_param()
    params = list(optimizer.state)
    state = sum(stored_bytes(value) for own in optimizer.state.values() for value in own.values())
    return (2 * sum(param.nbytes for param in params) + state) / sum(map(torch.numel, params))


def fine_tune(name: str, seed: int, train: Tensor, valid: Tensor, arguments: argparse.Namespace) -> dict[str, Any]:
    setting, model = SETTINGS[name], load_model(arguments.model, arguments.layers, train.device)
    torch.manual_seed(seed)  # torchao rounds with the global generator
    optimizer, autocast = setting.build(model, arguments.lr, seed), setting.model == "autocast"
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))
    with Precision(PrecisionConfig(weights="bfloat16"), train.device).matmuls():
        for batch in order.split(arguments.batch_size)[: arguments.steps]:
            loss_of(model, train[batch], autocast).backward()
            if not setting.ours:
                nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            loss = torch.stack([loss_of(model, batch, autocast) for batch in valid.split(8)]).mean().item()
    return {"setting": name, "seed": seed, "loss": loss, "bytes": bytes_per_param(optimizer), "ours": setting.ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--layers", type=int, help="train only this many of the last layers")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    for name, default in ("steps", 100), ("batch-size", 2), ("context", 64):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()

    study = {key: getattr(arguments, key) for key in STUDY}
    arguments.results.touch()
    earlier = [json.loads(line) for line in arguments.results.read_text().splitlines()]
    if any(run.get("study") != study for run in earlier):
        parser.error(f"{arguments.results} holds runs with other arguments than {study}; name a new file")
    ids = AutoTokenizer.from_pretrained(arguments.model)(arguments.text.read_text("utf-8"), verbose=False).input_ids
    sequences = torch.tensor(ids, device=arguments.device).unfold(0, arguments.context + 1, arguments.context)
    held_out = len(sequences) // 20
    if held_out < VALID_SEQUENCES or len(sequences) - held_out < arguments.steps * arguments.batch_size:
        parser.error(f"{arguments.text} has {len(ids):,} tokens, which is too few")
    train, valid = sequences[:-held_out], sequences[-held_out :: held_out // VALID_SEQUENCES][:VALID_SEQUENCES]
    done = {(run["setting"], run["seed"]) for run in earlier}
    for seed in arguments.seeds:
        for name in arguments.settings:
            if (name, seed) not in done:
                line = json.dumps({**fine_tune(name, seed, train, valid, arguments), "study": study})
                print(line, flush=True)
                with arguments.results.open("a") as results:
                    results.write(line + "\n")


if __name__ == "__main__":
    main()
