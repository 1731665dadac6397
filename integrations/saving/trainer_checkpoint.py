"""Reads a checkpoint folder of Hugging Face's Trainer, and joins its 16-bit weights with the optimizer's low bits."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.integrations.casting import cast_model
from halfstep.integrations.saving import checkpoint_folder
from halfstep.integrations.saving.checkpoint_folder import ADAPTER_CONFIG, WEIGHTS_FILE, is_sharded
from halfstep.integrations.saving.export_request import NARROW, Exported, Request, Tensors, members_of, narrow_dtype
from halfstep.integrations.saving.progress import with_progress
from halfstep.integrations.saving.reading import read_json, reading
from halfstep.integrations.saving.stored_model import load_stored_model
from halfstep.ops.tensors.samples import is_sample_of, samples_in

NAMES_FILE = "halfstep_parameters.json"
OUTSIDE_FILE = "halfstep_outside_model.pt"  # trained parameters that are not the model's, by their position
_FORMAT_VERSION = 1
_STATE_FILE = "trainer_state.json"  # the Trainer writes it last
_RESUME = "Resume from it with use_halfstep, and call save_model()."


def write_parameter_names(folder: Path, names: Sequence[Sequence[str]]) -> None:
    """For each of the optimizer's parameters, its names in the model: several if it is tied, none if it is outside.

    It also lists the configs and the tensors of the weight files, so that an export can tell if one is lost.
    """
    from safetensors import safe_open

    stored: dict[str, list[str]] = defaultdict(list)
    for path in checkpoint_folder.weight_files(folder):
        with safe_open(folder / path, "pt") as file:
            stored[path.parent.as_posix()] += file.keys()
    contents = {"format_version": _FORMAT_VERSION, "parameters": names, "tensors": stored}
    contents["configs"] = [file.relative_to(folder).as_posix() for file in sorted(folder.rglob("*config.json"))]
    (folder / NAMES_FILE).write_text(json.dumps(contents) + "\n", encoding="utf-8")


def find_trainer_checkpoint(path: Path) -> Path | None:
    """The folder itself, or the last complete checkpoint in it."""
    steps = {file.parent: file.parent.name.partition("-")[2] for file in path.glob(f"checkpoint-*/{_STATE_FILE}")}
    if inside := [folder for folder, step in steps.items() if step.isdecimal()]:
        return max(inside, key=lambda folder: int(steps[folder]))
    return path if (path / _STATE_FILE).is_file() else None


def export_trainer(folder: Path, request: Request) -> Exported:
    with reading(folder / _STATE_FILE):
        step = int(read_json(folder / _STATE_FILE)["global_step"])
    with reading(folder):
        return _TrainerCheckpoint(folder, request).export(step)


class _TrainerCheckpoint:
    """`_files` has the weights, by the path of their file within the folder."""

    def __init__(self, folder: Path, request: Request) -> None:
        self._folder = folder
        self._request = request
        self._record = _read_record(folder)
        self._files = checkpoint_folder.read_weights(folder)
        self._narrow = narrow_dtype(self._files.values())
        self._model: Any = None
        self._ties: list[list[str]] = []

    def export(self, step: int) -> Exported:
        request = self._request
        saved = next(iter(checkpoint_folder.read_optimizers(self._folder)), None)
        request.require_average([saved] if saved else [], self._folder)
        if saved is None and self._narrow and self._record and request.needs_optimizer:
            raise ConfigError(f"{self._folder} lacks the optimizer's file, and the weights' low bits are in it.")
        self._require_recorded_files()
        names = self._saved_names(saved) if saved else None
        is_renamed = any(own and not self._places(own) for own in names or ())
        narrows = request.dtype in NARROW and not self._narrow
        # The model tells what the files should hold, what transformers has renamed in them, and what must stay in fp32.
        if narrows or is_renamed or not self._record or is_sharded(self._folder):
            self._load_model()
        if saved:
            self._join(saved, names)
        request.convert(self._files.values(), self._pinned_names() if narrows else ())

        weights = checkpoint_folder.merged(self._files)
        for tied in self._ties:
            if stored := next((name for name in tied if name in weights), None):
                weights.update(dict.fromkeys(tied, weights[stored]))
        others = checkpoint_folder.read_other_files(self._folder, request.dtype)
        if self._model is None:
            return Exported(weights, step, self._files, others)
        from halfstep.integrations.saving.transformers_files import in_file_format

        others.pop(Path(f"{WEIGHTS_FILE}.index.json"), None)
        return Exported(weights, step, {Path(WEIGHTS_FILE): in_file_format(self._model, weights)}, others)

    def _require_recorded_files(self) -> None:
        for name in self._record.get("configs", ()):
            if not (self._folder / name).is_file():
                raise ConfigError(f"{self._folder} lacks {name}. Is the copy complete?")
        present = {(file.parent.as_posix(), key) for file, tensors in self._files.items() for key in tensors}
        for subfolder, keys in self._record.get("tensors", {}).items():
            if lost := next((key for key in keys if (subfolder, key) not in present), None):
                raise ConfigError(f"{self._folder / subfolder} lacks the weight {lost}. Is the copy complete?")

    def _join(self, saved: dict[str, Any], names: list[list[str]] | None) -> None:
        if self._model is not None:
            names = _with_ties(self._model, names or _default_order(self._model, saved))
        if names is None:
            raise ConfigError(f"{self._folder} does not record the names of its trained parameters. {_RESUME}")
        members = list(members_of(saved))
        if len(members) != len(names):
            raise ValueError(f"its optimizer has {len(members)} parameters, and {NAMES_FILE} lists {len(names)}")
        samples = samples_in(saved["state"])
        for own, (position, entry, group) in zip(with_progress(names, "Joining"), members, strict=True):
            places = self._places(own)
            if own and not places:
                raise ConfigError(f"{self._folder} has optimizer state for {own[0]}, but no such weight. {_RESUME}")
            if places and entry:
                tensors, key = places[0]
                if position in samples and not is_sample_of(samples[position], tensors[key]):
                    raise ConfigError(f"{self._folder} has the weight {key} of another run or step than its optimizer.")
                value = self._request.joined(own[0], tensors[key], entry, group)
                for tensors, key in places:
                    tensors[key] = value
        self._ties = [own for own in names if len(own) > 1]

    def _saved_names(self, saved: dict[str, Any]) -> list[list[str]] | None:
        if self._record:
            return self._record["parameters"]
        names = [name for group in saved["param_groups"] for name in group.get("param_names", group["params"])]
        return [[name] for name in names] if all(isinstance(name, str) for name in names) else None

    def _places(self, names: Sequence[str]) -> list[tuple[Tensors, str]]:
        """Where a parameter of these names is stored."""
        wanted = [place for name in names for place in _stored_names(self._folder, name)]
        return [
            (tensors, key)
            for file, tensors in self._files.items()
            for folder, key in wanted
            if file.parent == folder and key in tensors
        ]

    def _load_model(self) -> None:
        """Takes the weights under the model's own names. transformers renames, splits or fuses some as it saves."""
        stored = {key: tensor for tensors in self._files.values() for key, tensor in tensors.items()}
        dtypes = {key: tensor.dtype for key, tensor in stored.items()}
        self._model = load_stored_model(self._folder, stored)
        if self._model is not None:
            loaded = self._model.state_dict()
            self._files = {Path(WEIGHTS_FILE): {key: self._as_trained(loaded[key], dtypes.get(key)) for key in loaded}}

    def _as_trained(self, weight: Tensor, dtype: torch.dtype | None) -> Tensor:
        """A loaded model is all in fp32. Of a renamed weight, only rounding tells whether it was trained so."""
        if dtype is None and self._narrow and weight.dtype == torch.float32:
            narrowed = weight.to(self._narrow)
            return narrowed if torch.equal(narrowed.float(), weight) else weight
        return weight.to(dtype)

    def _pinned_names(self) -> set[str]:
        """What `cast_model` would leave in fp32."""
        if self._model is None:
            return set()
        cast_model(self._model, self._request.dtype, keep_low_bits=False)
        return {name for name, entry in self._model.state_dict().items() if entry.dtype not in NARROW}


def _read_record(folder: Path) -> dict[str, Any]:
    if not (folder / NAMES_FILE).exists():
        return {}
    contents = read_json(folder / NAMES_FILE)
    with reading(folder / NAMES_FILE):
        if contents["format_version"] != _FORMAT_VERSION:
            raise ConfigError(f"{folder / NAMES_FILE} is of a newer format. Upgrade halfstep.")
        if not all(isinstance(name, str) for own in contents["parameters"] for name in own):
            raise ValueError("its names are not text")
    return contents


def _stored_names(folder: Path, name: str) -> Iterator[tuple[Path, str]]:
    """The subfolders and keys under which sentence-transformers, PEFT or neither may have stored a parameter."""
    places = [(Path(), name.split("."))]
    if (folder / "modules.json").exists():
        first, *rest = name.split(".")
        modules = read_json(folder / "modules.json", list)
        paths = [Path(module["path"]) for module in modules if module["name"] == first]
        places = [(path, parts) for path in paths for parts in (rest, rest[1:])]  # it may wrap a transformers model
    for path, parts in places:
        yield path, ".".join(parts)
        for adapter in set(parts):
            own = path if adapter == "default" or is_sharded(folder) else path / adapter
            if (folder / own / ADAPTER_CONFIG).exists():
                key = ".".join(part for part in parts if part not in (adapter, "modules_to_save"))
                for stored in key, key.removesuffix(".weight"):  # the second is DoRA's magnitude
                    yield from (
                        (own, stored),
                        (own, f"base_model.model.{stored}"),
                        (path, f"base_model.model.{stored}"),
                    )


def _default_order(model: Any, saved: dict[str, Any]) -> list[list[str]] | None:
    """For a checkpoint without the file of names: the Trainer lists the weights that decay, and then the others."""
    from transformers import Trainer

    decays = set(Trainer.get_decay_parameter_names(None, model))  # type: ignore[arg-type]
    groups = [[name for name, _ in model.named_parameters() if (name in decays) == wanted] for wanted in (True, False)]
    fits = [len(group["params"]) for group in saved["param_groups"]] == list(map(len, groups))
    return [[name] for group in groups for name in group] if fits else None


def _with_ties(model: Any, names: list[list[str]] | None) -> list[list[str]] | None:
    params, aliases = dict(model.named_parameters(remove_duplicate=False)), defaultdict(list)
    for name, param in params.items():
        aliases[param].append(name)
    return names and [aliases[params[own[0]]] if own and own[0] in params else own for own in names]
