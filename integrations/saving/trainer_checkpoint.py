"""Reads a checkpoint folder of Hugging Face's Trainer, and joins its 16-bit weights with the optimizer's low bits."""

from __future__ import annotations

import json
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.integrations.saving.saved_weights import saved_weight

NAMES_FILE = "halfstep_parameters.json"
OUTSIDE_FILE = "halfstep_outside_model.pt"  # trained parameters that are not the model's, by their position
_FORMAT_VERSION = 1
_STATE_FILE = "trainer_state.json"  # the Trainer writes it last
_WEIGHTS_FILE = "model.safetensors"
_ADAPTER_CONFIG = "adapter_config.json"
_OF_THE_RUN = ("optimizer", "scheduler.pt", "scaler.pt", "rng_state", "pytorch_model_fsdp", "halfstep_", _STATE_FILE)
_RESUME = "Resume from it with use_halfstep, and call save_model()."
_NARROW = (torch.bfloat16, torch.float16)

Tensors = dict[str, Tensor]


def write_parameter_names(folder: Path, names: Sequence[Sequence[str]]) -> None:
    """For each of the optimizer's parameters, its names in the model: several if it is tied, none if it is outside."""
    contents = {"format_version": _FORMAT_VERSION, "parameters": names}
    (folder / NAMES_FILE).write_text(json.dumps(contents) + "\n", encoding="utf-8")


def find_trainer_checkpoint(path: Path) -> Path | None:
    """The folder itself, or the last complete checkpoint in it."""
    inside = [file.parent for file in path.glob(f"checkpoint-*/{_STATE_FILE}") if file.parent.name[11:].isdigit()]
    if inside:
        return max(inside, key=lambda folder: int(folder.name[11:]))
    return path if (path / _STATE_FILE).is_file() else None


class TrainerCheckpoint:
    """`files` has the weights in fp32, by the path of their file within the folder."""

    def __init__(self, folder: Path, averaged: bool = False) -> None:
        self.folder = folder
        self.step = _read_json(folder / _STATE_FILE)["global_step"]
        self.files = _read_weights(folder)
        self._model: Any = None  # only loaded if its names are not those in the files
        self._ties: list[list[str]] = []
        stored = {tensor.dtype for tensors in self.files.values() for tensor in tensors.values()}
        self._narrow = next((dtype for dtype in _NARROW if dtype in stored), None)
        saved = _read_optimizer(folder)
        if averaged and not (saved and any(group.get("ema_decay") for group in saved["param_groups"])):
            raise ConfigError(f"{folder} holds no moving average. Train with ema_decay, and without save_only_model.")
        if saved is not None:
            self._join(saved, averaged)
        elif self._narrow and (folder / NAMES_FILE).exists():
            raise ConfigError(f"The optimizer's file is missing from {folder}, and the weights' low bits are in it.")
        for tensors in self.files.values():
            tensors.update({key: tensor.float() for key, tensor in tensors.items() if tensor.dtype in _NARROW})

    def state_dict(self) -> Tensors:
        """All the weights, tied ones under each of their names."""
        merged = {
            ".".join((*file.parent.parts, key)): t for file, tensors in self.files.items() for key, t in tensors.items()
        }
        for names in self._ties:
            if stored := next((name for name in names if name in merged), None):
                merged.update(dict.fromkeys(names, merged[stored]))
        return merged

    def library_files(self) -> dict[Path, Tensors]:
        """The weights as the model's library saves them."""
        if self._model is None:
            return self.files
        from halfstep.integrations.saving.transformers_files import in_file_format

        return {Path(_WEIGHTS_FILE): in_file_format(self._model, self.files[Path(_WEIGHTS_FILE)])}

    def other_files(self) -> Iterator[tuple[Path, bytes]]:
        """The configs, the tokenizer and whatever else belongs to the model, and not to the run."""
        for file in sorted(filter(Path.is_file, self.folder.rglob("*"))):
            path = file.relative_to(self.folder)
            stale_index = self._model is not None and path == Path(f"{_WEIGHTS_FILE}.index.json")
            if file.suffix == ".safetensors" or path.parts[0].startswith(_OF_THE_RUN) or stale_index:
                continue
            if file.name == "config.json":  # from_pretrained casts to the dtype that it names
                yield path, (json.dumps(_read_json(file, object_hook=_in_fp32), indent=2) + "\n").encode()
            else:
                yield path, file.read_bytes()

    def _join(self, saved: dict[str, Any], averaged: bool) -> None:
        names = self._saved_names(saved)
        lost = next((own[0] for own in names or () if own and not self._places(own)), None)
        if lost or _is_sharded(self.folder) or not (self.folder / NAMES_FILE).exists():
            self._load_model()
        if self._model is not None:
            names = _with_ties(self._model, names or _default_order(self._model, saved))
        if names is None:
            raise ConfigError(f"{self.folder} does not record the names of its trained parameters. {_RESUME}")
        members = [(key, group) for group in saved["param_groups"] for key in group["params"]]
        for own, (key, group) in zip(names, members, strict=True):
            places = self._places(own)
            if own and not places:
                raise ConfigError(f"{self.folder} has optimizer state for {own[0]}, but no such weight. {_RESUME}")
            if places and (entry := saved["state"].get(key)):
                weight = self._as_trained(places[0][0][places[0][1]])
                value = saved_weight(weight, entry, group, averaged and bool(group.get("ema_decay")))
                for tensors, name in places:
                    tensors[name] = value
        self._ties = [own for own in names if len(own) > 1]

    def _saved_names(self, saved: dict[str, Any]) -> list[list[str]] | None:
        if (self.folder / NAMES_FILE).exists():
            contents = _read_json(self.folder / NAMES_FILE)
            if contents.get("format_version") != _FORMAT_VERSION:
                raise ConfigError(f"{self.folder / NAMES_FILE} is of a newer format. Upgrade halfstep.")
            return contents["parameters"]
        names = [name for group in saved["param_groups"] for name in group.get("param_names", group["params"])]
        return [[name] for name in names] if all(isinstance(name, str) for name in names) else None

    def _places(self, names: Sequence[str]) -> list[tuple[Tensors, str]]:
        """Where a parameter of these names is stored."""
        wanted = [place for name in names for place in _stored_names(self.folder, name)]
        return [
            (tensors, key)
            for file, tensors in self.files.items()
            for folder, key in wanted
            if file.parent == folder and key in tensors
        ]

    def _load_model(self) -> None:
        """transformers renames, splits or fuses some weights as it saves, and undoes that as it loads."""
        config = self.folder / "config.json"
        if config.exists() and not (self.folder / "modules.json").exists():
            import transformers

            if cls := getattr(transformers, (_read_json(config).get("architectures") or [""])[0], None):
                weights = {key: tensor for tensors in self.files.values() for key, tensor in tensors.items()}
                settings = cls.config_class.from_pretrained(self.folder)
                self._model = cls.from_pretrained(None, config=settings, state_dict=weights, dtype=torch.float32)
                self.files = {Path(_WEIGHTS_FILE): self._model.state_dict()}

    def _as_trained(self, weight: Tensor) -> Tensor:
        """A loaded model is all in fp32. A weight that was trained in fp32 does not survive rounding."""
        if self._model is not None and self._narrow and torch.equal(weight.to(self._narrow).float(), weight):
            return weight.to(self._narrow)
        return weight


def _stored_names(folder: Path, name: str) -> Iterator[tuple[Path, str]]:
    """The subfolders and keys under which sentence-transformers, PEFT or neither may have stored a parameter."""
    places = [(Path(), name.split("."))]
    if (folder / "modules.json").exists():
        first, *rest = name.split(".")
        paths = [Path(module["path"]) for module in _read_json(folder / "modules.json") if module["name"] == first]
        places = [(path, parts) for path in paths for parts in (rest, rest[1:])]  # it may wrap a transformers model
    for path, parts in places:
        yield path, ".".join(parts)
        for adapter in set(parts):
            own = path if adapter == "default" or _is_sharded(folder) else path / adapter
            if (folder / own / _ADAPTER_CONFIG).exists():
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


def _is_sharded(folder: Path) -> bool:
    return (folder / "pytorch_model_fsdp_0").is_dir()


def _read_weights(folder: Path) -> dict[Path, Tensors]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    if _is_sharded(folder):
        name = f"adapter_{_WEIGHTS_FILE}" if (folder / _ADAPTER_CONFIG).exists() else _WEIGHTS_FILE
        return {Path(name): _read_pickled(folder / "pytorch_model_fsdp_0")["model"]}
    files = {}
    for file in sorted(folder.rglob("*.safetensors")):
        try:
            files[file.relative_to(folder)] = load_file(file)
        except SafetensorError as error:
            raise ConfigError(f"{file} is damaged ({error}).") from None
    if not files:
        raise ConfigError(f"{folder} holds no weights.")
    return files


def _read_optimizer(folder: Path) -> dict[str, Any] | None:
    for name in "optimizer.pt", "optimizer.bin":
        if (folder / name).exists():
            return _read_pickled(folder / name)
    if not (folder / "optimizer_0").is_dir():
        return None
    return _read_pickled(folder / "optimizer_0")["optimizer"]


def _read_pickled(path: Path) -> dict[str, Any]:
    """A file of `torch.save`, or the folder of a distributed checkpoint."""
    from torch.distributed.checkpoint import CheckpointException
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    try:
        if path.is_file():
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        with tempfile.TemporaryDirectory() as temporary:
            dcp_to_torch_save(path, Path(temporary, "whole.pt"))
            return torch.load(Path(temporary, "whole.pt"), map_location="cpu", weights_only=True)
    except (RuntimeError, pickle.UnpicklingError, CheckpointException) as error:
        problem = "is damaged" if path.is_file() else f"is damaged, or there is no room in {tempfile.gettempdir()}"
        raise ConfigError(f"{path} {problem} ({str(error).splitlines()[0]}).") from None


def _read_json(path: Path, **options: Any) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"), **options)
    except ValueError as error:
        raise ConfigError(f"{path} is damaged ({error}).") from None


def _in_fp32(settings: dict[str, Any]) -> dict[str, Any]:
    return {**settings, "dtype": "float32"} if settings.get("dtype") in ("bfloat16", "float16") else settings
