"""`halfstep-export`: one file of fp32 weights from a checkpoint of either layout."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.training.checkpoint.file import LAST_CHECKPOINT, write_atomically
from halfstep.training.checkpoint.store import Checkpoint


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="halfstep-export", description="Write a checkpoint's model as a state dict in fp32, low bits included."
    )
    parser.add_argument("checkpoint", type=Path, help=f"{LAST_CHECKPOINT}, or the folder that holds it")
    parser.add_argument("output", type=Path, help="a file for torch.load, or one that ends in .safetensors")
    parser.add_argument("--averaged", action="store_true", help="the moving average that optimizer.ema_decay keeps")
    arguments = parser.parse_args(argv)
    output = arguments.output.expanduser()
    try:
        checkpoint = Checkpoint(arguments.checkpoint.expanduser())
        if output.name == LAST_CHECKPOINT or output.resolve() == checkpoint.path.resolve():
            raise ConfigError(f"{output} would take the place of a checkpoint. Choose another name.")
        weights = weights_of(checkpoint, arguments.averaged)
        _write(weights, output)
    except (ConfigError, OSError) as error:
        raise SystemExit(f"halfstep-export: {error}") from None
    print(f"Wrote {len(weights)} tensors of update {checkpoint.contents['progress']['updates']} to {output}")


def weights_of(checkpoint: Checkpoint, averaged: bool = False) -> dict[str, Any]:
    contents = checkpoint.contents
    if averaged and not contents.get("averaged"):
        raise ConfigError(f"{checkpoint.path} holds no moving average. Train with optimizer.ema_decay to keep one.")
    tied = contents["tied"] if "tied" in contents else _tied_by_value(contents)
    weights = checkpoint.weights({}, tied, averaged)
    return {name: value.float() if _is_narrow(value) else value for name, value in weights.items()}


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)


def _tied_by_value(contents: dict[str, Any]) -> dict[str, str]:
    """The first release did not record ties. A trained matrix that equals another in every bit is that one."""
    model, exact = contents["model"], contents["full_precision"]
    unmatched = [name for name, value in model.items() if name not in exact and _is_narrow(value) and value.dim() > 1]
    return {name: first for name in unmatched for first in exact if torch.equal(model[name], model[first])}


def _write(weights: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != ".safetensors":
        write_atomically(path, lambda stream: torch.save(weights, stream))
        return
    try:
        from safetensors.torch import save_file
    except ImportError:
        raise ConfigError("A .safetensors file needs that library: pip install safetensors") from None
    for name in [name for name, value in weights.items() if not isinstance(value, Tensor)]:
        raise ConfigError(f"The model's {name} is not a tensor, so safetensors cannot hold it. Write a .pt file.")
    seen = set()
    for name, value in weights.items():  # the format has no shared tensors
        address = value.untyped_storage().data_ptr()
        weights[name] = (value.clone() if address in seen else value).contiguous()
        seen.add(address)
    save_file(weights, path, metadata={"format": "pt"})
