"""Reads Lightning's .ckpt files and the folders of Accelerate's `save_state`.

Neither records which weight an optimizer's state belongs to. The samples and names in the optimizer's state dict tell.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.integrations.saving import checkpoint_folder
from halfstep.integrations.saving.export_request import Entry, Exported, Group, Request, members_of, narrow_dtype
from halfstep.integrations.saving.progress import with_progress
from halfstep.integrations.saving.reading import UnreadObject, read_torch_file, reading
from halfstep.integrations.wrappers import plain_name
from halfstep.ops.tensors.samples import sample_of, samples_in

_NAME_THEM = "Build the optimizer from model.named_parameters(), resume from the checkpoint, and save it again."


@dataclass(eq=False)
class _Weight:
    value: Tensor
    places: list[tuple[dict[str, Any], str]] = field(default_factory=list)  # several if it is tied

    @property
    def name(self) -> str:
        return self.places[0][1]


def is_accelerate_checkpoint(path: Path) -> bool:
    return any(path.glob("random_states_*.pkl"))


def export_accelerate(folder: Path, request: Request) -> Exported:
    with reading(folder):
        files = checkpoint_folder.read_weights(folder)
        optimizers = checkpoint_folder.read_optimizers(folder)
        _join(list(files.values()), optimizers, request, folder, in_order=False)
        weights = checkpoint_folder.merged(files)
        is_one_model = len(weights) == sum(map(len, files.values())) and Path("model_1.safetensors") not in files
        others = checkpoint_folder.read_other_files(folder, request.dtype)
        return Exported(weights if is_one_model else None, None, files, others)


def export_lightning(path: Path, request: Request) -> Exported:
    contents = read_torch_file(path, skip_objects=True)  # hyperparameters are often objects
    if not isinstance(contents, dict) or "pytorch-lightning_version" not in contents:
        raise ConfigError(f"{path} is not a checkpoint of Lightning.")
    with reading(path):
        weights = contents["state_dict"]
        for name, value in weights.items():
            if isinstance(value, UnreadObject):
                raise ConfigError(f"{name} in {path} is a Python object, which is unsafe to load.")
        _join([weights], contents.get("optimizer_states", []), request, path, in_order=True)
        return Exported(weights, contents["global_step"])


def _join(
    files: list[dict[str, Any]], optimizers: Sequence[Mapping[str, Any]], request: Request, source: Path, in_order: bool
) -> None:
    """Gives each weight its low bits or its average, in place. `in_order`: the files keep the model's order."""
    request.require_average(optimizers, source)
    if not optimizers and narrow_dtype(files) and request.needs_optimizer:
        raise ConfigError(f"{source} holds no optimizer's state, and the weights' low bits would be in it.")
    weights = _distinct_weights(files)
    matches = [match for saved in optimizers for match in _matches(saved, weights, request, source, in_order)]
    if len({weight for weight, _, _ in matches}) < len(matches):
        raise ConfigError(f"{source} has several optimizer states for one weight, so its low bits are in doubt.")
    for weight, entry, group in with_progress(matches, "Joining"):
        value = request.joined(weight.name, weight.value, entry, group)
        for tensors, name in weight.places:
            tensors[name] = value
    request.convert(files)


def _distinct_weights(files: list[dict[str, Any]]) -> list[_Weight]:
    weights: dict[Any, _Weight] = {}
    for tensors in files:
        for name, value in tensors.items():
            if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
                memory = (value.data_ptr(), value.shape, value.stride())
                weights.setdefault(memory, _Weight(value)).places.append((tensors, name))
    return list(weights.values())


def _matches(
    saved: Mapping[str, Any], weights: list[_Weight], request: Request, source: Path, in_order: bool
) -> list[tuple[_Weight, Entry, Group]]:
    by_sample, by_name = _lookups(weights)
    samples = samples_in(saved["state"])
    names = {
        key: name
        for group in saved["param_groups"]
        for key, name in zip(group["params"], group.get("param_names", group["params"]), strict=True)
        if isinstance(name, str)
    }
    claims = defaultdict(list)
    for key, entry, group in members_of(saved):
        if not request.takes_from(entry):
            continue
        candidates = named = by_name.get(plain_name(names[key]), []) if key in names else []
        if key in samples:
            alike = by_sample.get(_sample_key(*samples[key]), [])
            candidates = [weight for weight in alike if weight in named] or alike
        elif key not in names:
            raise ConfigError(f"{source} does not say which weight each optimizer state belongs to. {_NAME_THEM}")
        if not candidates:
            which = names.get(key, f"parameter {key}")
            raise ConfigError(f"{source} has optimizer state for {which}, but not the weight that it was saved with.")
        claims[tuple(candidates)].append((entry, group))
    matches = []
    for rivals, members in claims.items():
        # Weights that are equal in 16 bits, as the gains of norms may be, differ only in their order.
        is_plain = len(rivals) == 1 or (in_order and all(group is members[0][1] for _, group in members))
        if len(rivals) != len(members) or not is_plain:
            raise ConfigError(f"{source} does not say which optimizer state is that of {rivals[0].name}. {_NAME_THEM}")
        matches += [(weight, entry, group) for weight, (entry, group) in zip(rivals, members, strict=True)]
    return matches


def _lookups(weights: list[_Weight]) -> tuple[dict[Any, list[_Weight]], dict[str, list[_Weight]]]:
    """The weights by their samples, and by their names. An optimizer may know only the end of a name."""
    by_sample, by_name, by_ending = defaultdict(list), defaultdict(list), defaultdict(list)
    for weight in weights:
        by_sample[_sample_key(weight.value.shape, sample_of(weight.value))].append(weight)
        names = [plain_name(name).split(".") for _, name in weight.places]
        for parts in names:
            by_name[".".join(parts)].append(weight)
        for ending in {".".join(parts[start:]) for parts in names for start in range(1, len(parts))}:
            by_ending[ending].append(weight)
    return by_sample, {**by_ending, **by_name}


def _sample_key(shape: Sequence[int], sample: Tensor) -> tuple[Any, ...]:
    return tuple(shape), sample.dtype, sample.double().numpy().tobytes()
