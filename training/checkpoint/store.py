"""Saves and opens a checkpoint in either layout: one file, or that file beside a folder of shards.

The file is always replaced last, in one rename, so a kill at any moment leaves the old checkpoint or the new one.
In the sharded layout it has an empty tensor on the meta device in place of each one that the shards hold.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.integrations.saving.reading import load_plain, reading
from halfstep.ops.tensors.sharding import as_part_of, is_sharded, local_part, whole
from halfstep.torch_compat import tree_map_only
from halfstep.training import ranks
from halfstep.training.checkpoint.file import (
    FORMAT_VERSION,
    LAST_CHECKPOINT,
    SHARDED_VERSION,
    read_checkpoint,
    write_checkpoint,
)

_SECTIONS = {
    "model",
    "optimizer",
    "scaler",
    "comm",
    "full_precision",
    "other_ranks",
    "progress",
    "requires",
    "settings",
}


class CheckpointWriter:
    """One save. Every rank makes the same calls in the same order. Without `keep`, a rank gets None for each tensor."""

    def __init__(self, path: Path, sharded: bool, keep: bool) -> None:
        self._path = path
        self._keep = keep
        self._in_shards: dict[str, Tensor] | None = {} if sharded else None

    def add(self, prefix: str, entries: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """Returns what the file should hold for these entries: their values, or placeholders if shards hold them."""
        stored = {}
        for name, value in entries:
            if self._in_shards is not None and isinstance(value, Tensor) and value.dim() and value.numel():
                self._in_shards[f"{prefix}.{name}"] = value.detach() if is_sharded(value) else value.detach().cpu()
                stored[name] = torch.empty(value.shape, dtype=value.dtype, device="meta")
            else:
                stored[name] = self.on_host(value)
        return stored

    def on_host(self, values: Any) -> Any:
        def gather(tensor: Tensor) -> Tensor | None:
            tensor = whole(tensor)
            return tensor.detach().cpu() if self._keep else None

        return tree_map_only(Tensor, gather, values)

    def commit(self, contents: dict[str, Any]) -> None:
        _remove_unused_shards(self._path)  # a killed save may have left some, and this one needs the room
        if self._in_shards is not None:
            from halfstep.training.checkpoint.shards import write_shards  # it adds half a second to a start

            shards = write_shards(self._path.parent, self._in_shards, contents["progress"]["updates"])
            contents = {**contents, "format_version": SHARDED_VERSION, "shards": shards}
        with ranks.failing_together():
            try:
                if ranks.rank() == 0:
                    write_checkpoint(self._path, contents)
            finally:
                _remove_unused_shards(self._path)


class Checkpoint:
    """`contents` has every section, with the shape and dtype of every tensor. `fetch` gives their values."""

    def __init__(self, path: Path) -> None:
        self.path = path / LAST_CHECKPOINT if path.is_dir() else path
        self.contents = read_checkpoint(self.path, mmap=ranks.count() > 1)
        sharded = self.contents["format_version"] != FORMAT_VERSION
        if missing := {*_SECTIONS, *["shards"] * sharded} - self.contents.keys():
            raise ConfigError(f"{path} is not a checkpoint of this trainer: it lacks {', '.join(sorted(missing))}.")
        for name, section in self.contents.items():
            if name in _SECTIONS and not isinstance(section, list if name == "other_ranks" else dict):
                raise ConfigError(f"{self.path} is damaged (its section {name} is a {type(section).__name__}).")
        if sharded and not torch.distributed.is_available():
            raise ConfigError(f"{self.path} is sharded, and this build of torch lacks torch.distributed to read it.")
        if sharded:
            from halfstep.training.checkpoint.shards import ShardReader

            with reading(self.path):
                self._shards = ShardReader(self.path, self.contents["shards"])

    def fetch(self, prefix: str, entries: Mapping[str, Any], cut_like: Mapping[str, Any]) -> dict[str, Any]:
        """The entries' values. Of a tensor whose name has a sharded one in `cut_like`, only this rank's rows."""
        values, in_shards = dict(entries), {}
        for name, saved in entries.items():
            if not isinstance(saved, Tensor):
                continue
            if is_sharded(like := cut_like.get(name)) and saved.dim():
                rows = _own_rows(saved, like)
                local = torch.empty(rows.shape, dtype=rows.dtype, device=local_part(like).device)
                values[name] = as_part_of(local if saved.is_meta else local.copy_(rows), like, saved.shape)
            elif saved.is_meta:
                values[name] = torch.empty(saved.shape, dtype=saved.dtype)
            if saved.is_meta:
                in_shards[f"{prefix}.{name}"] = values[name]
        if in_shards:
            self._shards.fill(in_shards)
        return values

    def weights(self, cut_like: Mapping[str, Any], tied: Mapping[str, str], averaged: bool = False) -> dict[str, Any]:
        """The model's state dict, with fp32 values where the checkpoint has them."""
        exact = self.fetch("averaged", self.contents["averaged"], cut_like) if averaged else {}
        wanted = {name: value for name, value in self.contents["full_precision"].items() if name not in exact}
        exact.update(self.fetch("full_precision", wanted, cut_like))
        # A tied weight is saved under each of its names, but its fp32 value only under the first.
        exact.update({name: exact[first] for name, first in tied.items() if first in exact})
        others = {name: value for name, value in self.contents["model"].items() if name not in exact}
        values = {**self.fetch("model", others, cut_like), **exact}
        return {name: values[name] for name in self.contents["model"]}


def _own_rows(tensor: Tensor, like: Any) -> Tensor:
    """A view of the rows that FSDP gives this rank. `distribute_tensor` would copy all rows to the device."""
    mesh = like.device_mesh
    rows = -(-len(tensor) // mesh.size())
    return tensor[mesh.get_local_rank() * rows :][:rows]


def _remove_unused_shards(checkpoint: Path) -> None:
    """Keeps the folders that a checkpoint beside them names, so that a renamed or copied one stays whole."""
    directory = checkpoint.parent
    if ranks.rank() > 0 or not any(directory.glob("*shards*")):
        return
    from halfstep.training.checkpoint.shards import remove_shards

    needed = set()
    for file in filter(Path.is_file, directory.glob("[!.]*")):
        try:
            needed.add(load_plain(file, file, mmap=True)["shards"]["folder"])
        except KeyError:  # it holds all its tensors itself
            continue
        except Exception:  # other files fail in a dozen ways
            if file == checkpoint:
                return  # it may need any of the folders
    remove_shards(directory, needed)
