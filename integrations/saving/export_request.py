"""Which values an export takes from a checkpoint, and in which dtype."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.integrations.saving.saved_weights import saved_weight
from halfstep.ops.formats import average
from halfstep.ops.formats.weights import CopiedWeight
from halfstep.optimizers.master_weights.state_view import MASTER_KEY
from halfstep.optimizers.state import low_bits

NARROW = (torch.bfloat16, torch.float16)
_AVERAGE_KEYS = (average.KEY, average.WIDE_OFFSET_KEY)

Tensors = dict[str, Tensor]
Group = Mapping[str, Any]
Entry = Mapping[str, Any]


@dataclass
class Exported:
    state_dict: dict[str, Any] | None  # None if the checkpoint has several models
    step: int | None
    #: For a checkpoint that is a folder: the weights of each file, and the contents of the model's other files.
    weight_files: dict[Path, Tensors] = field(default_factory=dict)
    other_files: dict[Path, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    averaged: bool = False
    dtype: torch.dtype = torch.float32

    @property
    def needs_optimizer(self) -> bool:
        return self.averaged or self.dtype not in NARROW

    def require_average(self, optimizers: Iterable[Mapping[str, Any]], source: Path) -> None:
        groups = [group for saved in optimizers for group in saved["param_groups"]]
        if self.averaged and all(group.get("ema_decay") is None for group in groups):
            raise ConfigError(f"{source} holds no moving average. Train with ema_decay, and save the optimizer too.")

    def takes_from(self, entry: Entry) -> bool:
        """Whether this entry of an optimizer's state has anything for the export."""
        keys = (*low_bits.FORMATS, MASTER_KEY, *(_AVERAGE_KEYS if self.averaged else ()))
        return any(entry.get(key) is not None for key in keys)

    def joined(self, name: str, weight: Tensor, entry: Entry, group: Group) -> Tensor:
        """The value to export for a weight that has this entry in the optimizer's state."""
        if MASTER_KEY in entry:
            entry = {CopiedWeight.key: entry[MASTER_KEY]}
        exact = saved_weight(weight, entry, group, self.averaged and group.get("ema_decay") is not None)
        if exact.shape != weight.shape:
            raise ValueError(f"the optimizer's state for {name} has another shape than the weight")
        return self.chosen(name, weight, exact)

    def chosen(self, name: str, weight: Tensor, exact: Tensor) -> Tensor:
        """The model computed with `weight`, and rounding `exact` again could give its neighbour."""
        if weight.dtype not in NARROW:
            return exact
        return weight if weight.dtype == self.dtype and not self.averaged else self._cast(name, exact)

    def convert(self, files: Collection[dict[str, Any]], keep_wide: Collection[str] = ()) -> None:
        """Casts these state dicts in place. What a 16-bit model kept in fp32 stays so, as does `keep_wide`."""
        narrows = self.dtype in NARROW and not narrow_dtype(files)
        for tensors in files:
            for name, value in tensors.items():
                if not isinstance(value, Tensor) or not value.is_floating_point():
                    continue
                if value.dtype in NARROW or (narrows and value.itemsize > 2 and name not in keep_wide):
                    tensors[name] = self._cast(name, value)

    def _cast(self, name: str, value: Tensor) -> Tensor:
        cast = value.to(self.dtype)
        if self.dtype == torch.float16 and not torch.equal(cast.isinf(), value.isinf()):
            raise ConfigError(f"{name} has values beyond fp16's range. Export in bf16 or fp32.")
        return cast


def narrow_dtype(files: Iterable[Mapping[str, Any]]) -> torch.dtype | None:
    """The 16-bit dtype in which the model was trained, if any."""
    stored = {getattr(value, "dtype", None) for tensors in files for value in tensors.values()}
    return next((dtype for dtype in NARROW if dtype in stored), None)


def members_of(saved: Mapping[str, Any]) -> Iterator[tuple[Any, Entry, Group]]:
    """Each parameter of an optimizer's state dict: its key, its state, which may be empty, and its group."""
    for group in saved["param_groups"]:
        entries = [saved["state"].get(key) or {} for key in group["params"]]
        if sum(map(bool, entries)) < sum(map(bool, group.get("state_formats") or ())):
            raise ValueError("a part of the optimizer's state is missing")
        for key, entry in zip(group["params"], entries, strict=True):
            yield key, entry, group
