"""`halfstep-export`: fp32 weights from a checkpoint of our trainer, in either layout, or of Hugging Face's."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.integrations.saving.safetensors_file import write_safetensors
from halfstep.integrations.saving.trainer_checkpoint import TrainerCheckpoint, find_trainer_checkpoint
from halfstep.training.checkpoint.file import LAST_CHECKPOINT, write_atomically
from halfstep.training.checkpoint.store import Checkpoint
from halfstep.version import __version__

_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="halfstep-export", description="Write a checkpoint's model in fp32, low bits included."
    )
    parser.add_argument("--version", action="version", version=f"halfstep {__version__}")
    parser.add_argument(
        "checkpoint",
        type=Path,
        help=f"{LAST_CHECKPOINT}, a checkpoint of Hugging Face's Trainer, or the folder that holds either",
    )
    parser.add_argument(
        "output",
        type=Path,
        help="a file for torch.load, or one that ends in .safetensors. From a Hugging Face checkpoint, any name that "
        f"ends in none of {', '.join(_FILE_SUFFIXES)} is a folder for from_pretrained",
    )
    parser.add_argument("--averaged", action="store_true", help="the moving average that ema_decay keeps")
    arguments = parser.parse_args(argv)
    source, output = arguments.checkpoint.expanduser(), arguments.output.expanduser()
    try:
        folder = None if (source / LAST_CHECKPOINT).exists() else find_trainer_checkpoint(source)
        if folder is None:
            count, update = _export(source, output, arguments.averaged)
        else:
            count, update = _export_from_trainer(folder, output, arguments.averaged)
    except (ConfigError, OSError, ImportError) as error:
        raise SystemExit(f"halfstep-export: {error}") from None
    print(f"Wrote {count} tensors of update {update} to {output}")


def _export(source: Path, output: Path, averaged: bool) -> tuple[int, int]:
    checkpoint = Checkpoint(source)
    if output.name == LAST_CHECKPOINT or output.resolve() == checkpoint.path.resolve():
        raise ConfigError(f"{output} would take the place of a checkpoint. Choose another name.")
    weights = weights_of(checkpoint, averaged)
    _write(weights, output)
    return len(weights), checkpoint.contents["progress"]["updates"]


def _export_from_trainer(folder: Path, output: Path, averaged: bool) -> tuple[int, int]:
    if output.resolve().is_relative_to(folder.resolve()):
        raise ConfigError(f"{output} would change the checkpoint {folder}. Choose another name.")
    is_file = output.suffix in _FILE_SUFFIXES
    if not is_file and output.exists() and (output.is_file() or any(output.iterdir())):
        raise ConfigError(f"{output} exists. Choose a new or empty folder.")
    checkpoint = TrainerCheckpoint(folder, averaged)
    weights = checkpoint.state_dict()
    if is_file:
        _write(weights, output)
    else:
        _write_folder(checkpoint, output.resolve())
    return len(weights), checkpoint.step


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
    others = [name for name, value in weights.items() if not isinstance(value, Tensor)]
    if others and path.suffix == ".safetensors":
        raise ConfigError(f"The model's {others[0]} is not a tensor, so safetensors cannot hold it. Write a .pt file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        write_atomically(path, lambda stream: write_safetensors(stream, weights))
    else:
        write_atomically(path, lambda stream: torch.save(weights, stream))


def _write_folder(checkpoint: TrainerCheckpoint, output: Path) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.partial-", dir=output.parent) as temporary:
        staging = Path(temporary, output.name)
        others = dict(checkpoint.other_files())
        try:
            for path, weights in checkpoint.library_files().items():
                _write(weights, staging / path)
            for path, contents in others.items():
                (staging / path).parent.mkdir(parents=True, exist_ok=True)
                (staging / path).write_bytes(contents)
            staging.replace(output)
        except OSError as error:  # it would name the staging folder, which is about to go
            raise OSError(error.errno, error.strerror, str(output)) from None
