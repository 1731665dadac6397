"""Reads the folders of `torch.distributed.checkpoint` safely.

torch opens their index, and every value that is not a tensor, with plain pickle, which runs whatever code they name.
"""

from __future__ import annotations

import io
import math
import pickle
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from halfstep.integrations.saving.progress import with_progress
from halfstep.integrations.saving.reading import load_plain, reading, regular_file

INDEX = ".metadata"
_INDEX_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
_INDEX_CLASSES = {
    "BytesStorageMetadata",
    "ChunkStorageMetadata",
    "Metadata",
    "MetadataIndex",
    "StorageMeta",
    "TensorProperties",
    "TensorStorageMetadata",
    "_MEM_FORMAT_ENCODING",
    "_StorageInfo",
}


def read_index(folder: Path) -> Metadata:
    """The index, which lists every part of every tensor, and names no file outside the folder."""
    with reading(folder / INDEX), regular_file(folder / INDEX).open("rb") as stream:
        index = _IndexUnpickler(stream).load()
        for name in {place.relative_path for place in index.storage_data.values()}:
            if name != Path(name).name:
                raise ValueError(f"it names {name}, which is outside its folder")
            regular_file(folder / name)
        for key, entry in index.state_dict_metadata.items():
            if isinstance(entry, TensorStorageMetadata):
                stored = {tuple(chunk.offsets): math.prod(chunk.sizes) for chunk in entry.chunks if all(chunk.sizes)}
                if sum(stored.values()) != math.prod(entry.size):
                    raise ValueError(f"it lacks a part of {key}")
        return index


def read_whole_folder(folder: Path) -> dict[str, Any]:
    """Everything that was saved there, nested as it was, with whole tensors."""
    index = read_index(folder)
    tree: dict[Any, Any] = {}
    with reading(folder):
        for key in with_progress(index.state_dict_metadata.keys(), f"Reading {folder.name}"):
            *parents, last = (index.planner_data or {}).get(key, (key,))
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[last] = _read_value(folder, index, key)
        return _with_lists(tree)


def _read_value(folder: Path, index: Metadata, key: str) -> Any:
    entry = index.state_dict_metadata[key]
    if not isinstance(entry, TensorStorageMetadata):
        return _read_part(folder, index.storage_data[MetadataIndex(key)])
    whole = torch.empty(entry.size, dtype=entry.properties.dtype)
    for chunk in entry.chunks:
        if all(chunk.sizes):
            place = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
            part = _read_part(folder, index.storage_data[MetadataIndex(key, chunk.offsets)])
            if part.shape != whole[place].shape:
                raise ValueError(f"a part of {key} has the wrong shape")
            whole[place] = part.detach()
    return whole


def _read_part(folder: Path, place: Any) -> Any:
    file = folder / place.relative_path
    with reading(file), file.open("rb") as stream:
        if place.offset + place.length > file.stat().st_size:
            raise ValueError("it is cut short")
        stream.seek(place.offset)
        return load_plain(io.BytesIO(stream.read(place.length)), file)


def _with_lists(tree: Any) -> Any:
    """In the index, the keys of a dict are text and the positions in a list are numbers."""
    if not isinstance(tree, dict):
        return tree
    if tree and all(isinstance(key, int) for key in tree):
        return [_with_lists(tree[key]) for key in sorted(tree)]
    return {key: _with_lists(value) for key, value in tree.items()}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # where it was saved, as the saver's system and Python spell that
            return PurePosixPath
        is_plain = module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype))
        is_layout = (module, name) == ("torch.serialization", "_get_layout")
        if is_plain or is_layout or (module in _INDEX_MODULES and name in _INDEX_CLASSES):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is unsafe to load")
