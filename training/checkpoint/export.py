"""`halfstep-export`: the weights of a checkpoint of our trainer, Hugging Face's, Lightning or Accelerate."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.integrations.saving.export_request import NARROW, Exported, Request
from halfstep.integrations.saving.framework_checkpoints import (
    export_accelerate,
    export_lightning,
    is_accelerate_checkpoint,
)
from halfstep.integrations.saving.progress import counting_writes
from halfstep.integrations.saving.reading import reading
from halfstep.integrations.saving.replacing import clean_up, replacing_files
from halfstep.integrations.saving.safetensors_file import write_safetensors
from halfstep.integrations.saving.trainer_checkpoint import export_trainer, find_trainer_checkpoint
from halfstep.optimizers.common.options import FLOAT_NAMES
from halfstep.training.checkpoint.file import LAST_CHECKPOINT, write_atomically
from halfstep.training.checkpoint.store import Checkpoint
from halfstep.version import __version__

_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    request = Request(arguments.averaged, FLOAT_NAMES[arguments.dtype])
    try:
        output = arguments.output.expanduser()
        exported = _export(arguments.checkpoint.expanduser(), output, request)
    except (ConfigError, OSError, ImportError, RuntimeError) as error:
        raise SystemExit(f"halfstep-export: {' '.join(str(error).split())}") from None
    count = len(exported.state_dict or ()) or sum(map(len, exported.weight_files.values()))
    update = "" if exported.step is None else f" of update {exported.step}"
    print(f"Wrote {count} tensors{update} to {output}")


def weights_of(checkpoint: Checkpoint, averaged: bool = False, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    """The state dict of a checkpoint of our trainer."""
    contents, request = checkpoint.contents, Request(averaged, dtype)
    if averaged and not contents.get("averaged"):
        raise ConfigError(f"{checkpoint.path} holds no moving average. Train with optimizer.ema_decay to keep one.")
    tied = contents["tied"] if "tied" in contents else _tied_by_value(contents)
    weights = checkpoint.weights({}, tied, averaged)
    if dtype in NARROW:
        narrow = {name: value for name, value in contents["model"].items() if _is_narrow(value)}
        for name, value in checkpoint.fetch("model", narrow, {}).items():
            weights[name] = request.chosen(name, value, weights[name])
    request.convert([weights])
    return weights


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="halfstep-export", description="Write a checkpoint's model: by default in fp32, low bits included."
    )
    parser.add_argument("--version", action="version", version=f"halfstep {__version__}")
    parser.add_argument(
        "checkpoint",
        type=Path,
        help=f"{LAST_CHECKPOINT} or a checkpoint of Hugging Face's Trainer, or the folder that holds either; "
        "a .ckpt file of Lightning; or a folder of Accelerate's save_state",
    )
    parser.add_argument(
        "output",
        type=Path,
        help="a file for torch.load, or one that ends in .safetensors. From the Trainer or Accelerate, any name that "
        f"ends in none of {', '.join(_FILE_SUFFIXES)} is a folder, which also gets the model's configs",
    )
    parser.add_argument("--averaged", action="store_true", help="the moving average that ema_decay keeps")
    parser.add_argument(
        "--dtype",
        choices=FLOAT_NAMES,
        default="fp32",
        help="of the weights (default: fp32). What a 16-bit model kept in fp32 stays so",
    )
    return parser


def _export(source: Path, output: Path, request: Request) -> Exported:
    folder = None if (source / LAST_CHECKPOINT).exists() else find_trainer_checkpoint(source)
    is_folder = folder is not None or is_accelerate_checkpoint(source)
    _refuse_overwriting(folder or source, output, is_folder)
    writes_folder = is_folder and output.suffix not in _FILE_SUFFIXES
    if writes_folder:
        _require_empty(output)
    elif output.is_dir():
        raise ConfigError(f"{output} is a folder. Name a file, such as {output / 'weights.pt'}.")

    if folder is not None:
        exported = export_trainer(folder, request)
    elif is_folder:
        exported = export_accelerate(source, request)
    elif source.suffix == ".ckpt":
        exported = export_lightning(source, request)
    else:
        exported = _export_ours(source, request)

    if writes_folder:
        _write_folder(exported, output)
    elif exported.state_dict is None:
        raise ConfigError(f"{source} holds several models. Export them to a folder, which gets a file for each.")
    else:
        _write_file(exported.state_dict, output)
    return exported


def _refuse_overwriting(source: Path, output: Path, is_folder: bool) -> None:
    if is_folder and output.resolve().is_relative_to(source.resolve()):
        raise ConfigError(f"{output} would change the checkpoint {source}. Choose another name.")
    if output.name == LAST_CHECKPOINT or output.resolve() in (source.resolve(), (source / LAST_CHECKPOINT).resolve()):
        raise ConfigError(f"{output} would take the place of a checkpoint. Choose another name.")


def _require_empty(output: Path) -> None:
    if output.is_dir():
        clean_up(output)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ConfigError(f"{output} exists. Choose a new or empty folder.")


def _export_ours(source: Path, request: Request) -> Exported:
    if source.is_dir() and not (source / LAST_CHECKPOINT).exists():
        raise ConfigError(
            f"{source} holds no checkpoint: no {LAST_CHECKPOINT}, no trainer_state.json of Hugging Face's Trainer, "
            "and no random_states_0.pkl of Accelerate. For Lightning, name the .ckpt file."
        )
    checkpoint = Checkpoint(source)
    with reading(checkpoint.path):
        weights = weights_of(checkpoint, request.averaged, request.dtype)
        return Exported(weights, int(checkpoint.contents["progress"]["updates"]))


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in NARROW


def _tied_by_value(contents: dict[str, Any]) -> dict[str, str]:
    """The first release did not record ties. A trained matrix that equals another in every bit is that one."""
    model, exact = contents["model"], contents["full_precision"]
    unmatched = [name for name, value in model.items() if name not in exact and _is_narrow(value) and value.dim() > 1]
    return {name: first for name in unmatched for first in exact if torch.equal(model[name], model[first])}


def _write_file(weights: dict[str, Any], path: Path) -> None:
    is_safetensors = path.suffix == ".safetensors"
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    if is_safetensors and (others := weights.keys() - tensors.keys()):
        raise ConfigError(f"The model's {min(others)} is not a tensor, which safetensors needs. Write a .pt file.")

    def write(stream: IO[bytes]) -> None:
        with counting_writes(stream, f"Writing {path.name}", sum(each.nbytes for each in tensors.values())) as counted:
            if is_safetensors:
                write_safetensors(counted, weights)
            else:
                torch.save(weights, counted)

    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, write)


def _write_folder(exported: Exported, output: Path) -> None:
    with replacing_files(output) as staging:
        for path, weights in exported.weight_files.items():
            _write_file(weights, staging / path)
        for path, contents in exported.other_files.items():
            (staging / path).parent.mkdir(parents=True, exist_ok=True)
            (staging / path).write_bytes(contents)
