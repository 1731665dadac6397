"""Writes the weight files of a transformers model as transformers would, but holds only one tensor at a time."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from halfstep.integrations.casting import is_plain_float
from halfstep.integrations.saving.progress import with_progress
from halfstep.integrations.saving.replacing import replacing_files
from halfstep.integrations.saving.safetensors_file import SafetensorsWriter
from halfstep.integrations.saving.widening import Reader, described_as, read_whole
from halfstep.integrations.wrappers import plain_name


def stream_model(
    model: Any,
    read: Reader,
    folder: Path,
    writes: bool,
    save_the_rest: Callable[[str], None],
    max_shard_size: int | str = "50GB",
    widens: bool = True,
) -> None:
    """`save_the_rest` writes the config and whatever else is not a weight to the folder that it is given.

    `widens` says that `read` gives fp32. The folder keeps its earlier model until all of the new one is on the disk.
    """
    entries = _saved_entries(model)
    if not writes:
        for entry in entries.values():
            read_whole(read, entry)
        return
    blanks = {name: _blank(entry, widens) for name, entry in entries.items()}
    layout = revert_weight_conversion(model, blanks)
    split = split_state_dict_into_shards_factory(
        layout,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern=SAFE_WEIGHTS_NAME.replace(".", "{suffix}."),
        max_shard_size=max_shard_size,
    )
    with replacing_files(folder) as staging, ExitStack() as stack:
        dtype = next((blank.dtype for blank in blanks.values() if is_plain_float(blank)), None)
        with described_as(model, dtype):
            save_the_rest(str(staging))  # which puts the model's own dtype in the config
            model.config.dtype = dtype
            model.config.save_pretrained(staging)
        (staging / SAFE_WEIGHTS_NAME).unlink(missing_ok=True)
        if split.is_sharded:
            metadata = {"total_parameters": model.num_parameters(), **split.metadata}
            index = json.dumps({"metadata": metadata, "weight_map": split.tensor_to_filename}, indent=2, sort_keys=True)
            (staging / SAFE_WEIGHTS_INDEX_NAME).write_text(index + "\n", encoding="utf-8")
        files = {
            file: SafetensorsWriter(stack.enter_context((staging / file).open("wb")), {n: layout[n] for n in names})
            for file, names in split.filename_to_tensors.items()
        }
        for names in with_progress(list(_converted_together(model, blanks, layout)), "Saving"):
            values = revert_weight_conversion(model, {name: read_whole(read, entries[name]) for name in names})
            while values:
                name = next(iter(values))
                files[split.tensor_to_filename[name]].write(name, values.pop(name))


def in_file_format(model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What transformers would write for these values of the model's state dict."""
    return revert_weight_conversion(model, {name: weights[name] for name in _saved_entries(model)})


def _saved_entries(model: Any) -> dict[str, Tensor]:
    entries = {plain_name(name): entry for name, entry in model.state_dict(keep_vars=True).items()}
    ties = getattr(model, "all_tied_weights_keys", {})
    left_out = {name for name, source in ties.items() if name != source and entries.get(name) is entries.get(source)}
    left_out.update(getattr(model, "_keys_to_ignore_on_save", None) or ())
    return {name: entry for name, entry in entries.items() if name not in left_out}


def _blank(entry: Tensor, widens: bool) -> Tensor:
    is_narrow = is_plain_float(entry) and entry.itemsize < 4
    return torch.empty(entry.shape, dtype=torch.float32 if widens and is_narrow else entry.dtype, device="meta")


def _converted_together(model: Any, blanks: Mapping[str, Tensor], layout: Mapping[str, Tensor]) -> Iterator[list[str]]:
    """The shortest runs of weights that convert to whole tensors of the files, which may fuse or split them."""
    run: dict[str, Tensor] = {}
    for name, blank in blanks.items():
        run[name] = blank
        try:
            converted = revert_weight_conversion(model, run)
        except (KeyError, IndexError, ValueError, RuntimeError):  # one of the parts is still to come
            continue
        if all(key in layout and value.shape == layout[key].shape for key, value in converted.items()):
            yield list(run)
            run = {}
    if run:
        yield list(run)
