"""The files in a checkpoint folder of Accelerate, or of Hugging Face's Trainer, which is built on it."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import torch

from halfstep.errors import ConfigError
from halfstep.integrations.saving.export_request import Tensors
from halfstep.integrations.saving.reading import parse_json, read_json, read_safetensors, read_torch_file, reading

WEIGHTS_FILE = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
_SHARDED_MODEL = "pytorch_model_fsdp_0"
_PICKLED_WEIGHTS = re.compile(r"pytorch_model(_fsdp)?(_\d+)?\.bin")
_SHARD = re.compile(r"(.*)-\d{5}-of-\d{5}\.safetensors")
_OPTIMIZER = re.compile(r"optimizer(\.pt|(_\d+)?\.bin|_\d+)")
_OF_THE_RUN = re.compile(
    r"(optimizer|scheduler|sampler|scaler|dl_state_dict|custom_checkpoint)(_\d+)?(\.\w+)?"
    r"|(rng_state|random_states|pytorch_model|halfstep_|trainer_state).*"
)


def is_sharded(folder: Path) -> bool:
    return (folder / _SHARDED_MODEL).is_dir()


def weight_files(folder: Path) -> list[Path]:
    return [file.relative_to(folder) for file in sorted(folder.rglob("*.safetensors"))]


def read_weights(folder: Path) -> dict[Path, Tensors]:
    """The weights as they were saved, by the path that their file has in an export."""
    if is_sharded(folder):
        name = f"adapter_{WEIGHTS_FILE}" if (folder / ADAPTER_CONFIG).exists() else WEIGHTS_FILE
        return {Path(name): _read_sharded(folder / _SHARDED_MODEL)["model"]}
    files = {path: read_safetensors(folder / path) for path in weight_files(folder)}
    _require_every_shard(folder, files)
    if not files:
        for file in sorted(folder.iterdir()):
            if found := _PICKLED_WEIGHTS.fullmatch(file.name):
                files[Path(f"model{found[2] or ''}.safetensors")] = dict(read_torch_file(file))
    if not any(files.values()):
        raise ConfigError(f"{folder} holds no weights.")
    return files


def read_optimizers(folder: Path) -> list[dict[str, Any]]:
    paths = [path for path in sorted(folder.iterdir()) if _OPTIMIZER.fullmatch(path.name)]
    return [_read_sharded(path)["optimizer"] if path.is_dir() else read_torch_file(path) for path in paths]


def read_other_files(folder: Path, dtype: torch.dtype) -> dict[Path, bytes]:
    """The configs, the tokenizer and whatever else belongs to the model, and not to the run."""
    contents = {}
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        path = file.relative_to(folder)
        if file.suffix == ".safetensors" or _OF_THE_RUN.fullmatch(path.parts[0]):
            continue
        # Exports get published. The Hub's cache keeps every file in its folder `blobs`.
        if not file.resolve().is_relative_to(folder.resolve()) and file.resolve().parent.name != "blobs":
            raise ConfigError(f"{file} links to {file.resolve()}, outside the checkpoint. Replace it with a copy.")
        if file.name == "config.json":  # from_pretrained casts to the dtype that it names
            contents[path] = (json.dumps(_with_dtype(read_json(file), dtype), indent=2) + "\n").encode()
        else:
            contents[path] = file.read_bytes()
            if file.suffix == ".json":
                with reading(file):
                    parse_json(contents[path], object)
    return contents


def merged(files: dict[Path, Tensors]) -> Tensors:
    """One state dict. The weights of a subfolder get its name before theirs."""
    return {".".join((*file.parent.parts, key)): value for file, own in files.items() for key, value in own.items()}


def _read_sharded(folder: Path) -> dict[str, Any]:
    from halfstep.integrations.saving.distributed import read_whole_folder  # it adds half a second to a start

    return read_whole_folder(folder)


def _require_every_shard(folder: Path, files: dict[Path, Tensors]) -> None:
    for index in sorted(folder.rglob("*.safetensors.index.json")):
        with reading(index):
            for key, name in read_json(index)["weight_map"].items():
                if key not in files.get(index.parent.relative_to(folder) / name, ()):
                    raise ConfigError(f"{index.parent / name} is missing, or lacks {key}. Is the copy complete?")
    for path in files:
        if (found := _SHARD.fullmatch(str(path))) and not (folder / f"{found[1]}.safetensors.index.json").exists():
            raise ConfigError(f"{folder / found[1]}.safetensors.index.json is missing. Is the copy complete?")


def _with_dtype(settings: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    changed = {key: _with_dtype(value, dtype) if isinstance(value, dict) else value for key, value in settings.items()}
    for key in "dtype", "torch_dtype":
        if settings.get(key) in ("bfloat16", "float16", "float32"):
            changed[key] = str(dtype).removeprefix("torch.")
    return changed
