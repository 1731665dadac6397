"""Notices state that was cast on its way: a distributed checkpoint casts to the loader's dtypes without a word."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from halfstep.ops.formats import average
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.common.options import Group
from halfstep.optimizers.state.convert import StateError, sendable
from halfstep.optimizers.state.matching import is_keyed_by_name
from halfstep.optimizers.state.recipe import Recipe

_WEIGHT_KEYS = ("master", "low_bits", "compensation")
_REMEDY = (
    "Something has cast it or dropped a part; to load a distributed checkpoint, build the optimizer with the formats "
    "that it was saved in"
)

Entry = Mapping[str, Any]


def signature(entry: Entry) -> str:
    """Such as "exp_avg=int8 exp_avg_block_scale=float32"."""
    named = {average.KEY if key == average.WIDE_OFFSET_KEY else key: value for key, value in entry.items()}
    tensors = {key: value for key, value in named.items() if isinstance(value, Tensor) and key != "step"}
    return " ".join(f"{key}={str(value.dtype).removeprefix('torch.')}" for key, value in tensors.items())


class CastCheck:
    """For one group. `recipe` is that of the options that the group was saved with.

    A group records a signature for each of its parameters, in the saver's order. Under another order of layers or
    another pipeline split that record is of other parameters, and the saved options say what to expect instead.
    """

    def __init__(self, saved_group: Group, entries: Sequence[Entry], recipe: Recipe) -> None:
        self._record = saved_group.get("state_formats") or [""] * len(entries)
        self._recipe = recipe
        self._by_name = is_keyed_by_name(saved_group) and any(self._record)
        self._in_order = len(self._record) == len(entries) and (
            not self._by_name
            or all(not entry or _holds(entry, saved) for entry, saved in zip(entries, self._record, strict=True))
        )
        self._lost = _lost_weight_keys(self._record, entries)

    def __call__(self, position: int, entry: Entry, param: Tensor) -> None:
        if self._in_order:
            expected = self._record[position]
        elif is_lazy(param):
            return
        else:
            tensors = self._recipe.storage_for(param).tensors(())
            expected = signature(sendable({key: torch.empty(0, dtype=dtype) for key, (_, dtype) in tensors.items()}))
            # The record may show low bits that the options do not, because the model's dtype was another.
            expected = " ".join([expected, *(self._lost if param.dtype == torch.float32 else ())])
        if not _holds(entry, expected):
            raise StateError(f"was saved as ({expected}) but arrives as ({signature(entry)}). {_REMEDY}")
        if self._by_name and not is_lazy(param):
            self._refuse_bare_codes(entry, param)

    def _refuse_bare_codes(self, entry: Entry, param: Tensor) -> None:
        """Sharding can keep a moment in fp32 whatever the options are. Only its values tell if it was saved so."""
        unsharded = torch.empty(param.shape, dtype=param.dtype, device="meta")
        for form in self._recipe.storage_for(unsharded).moments:
            value = local_part(entry.get(form.key))
            unscaled = form.scaled and form.squared and form.scale_key not in entry
            if unscaled and isinstance(value, Tensor) and _are_codes(value):
                raise StateError(f"has the codes of {form.key!r} without their scales. {_REMEDY}")


def _lost_weight_keys(record: Sequence[str], entries: Sequence[Entry]) -> list[str]:
    """Low bits that were saved and reach no parameter, unless this may be just the fp32 part of a saved stage."""
    saved_by = any if len(record) == len(entries) else all
    recorded = [key for key in _WEIGHT_KEYS if saved_by(f" {key}=" in f" {saved}" for saved in record if saved)]
    return [key for key in recorded if not any(key in entry for entry in entries)]


def _are_codes(value: Tensor) -> bool:
    """Every code is exact in fp16, and thousands of true second moments are not."""
    return value.dtype == torch.float32 and bool(value.any()) and torch.equal(value, value.half().float())


def _holds(entry: Entry, expected: str) -> bool:
    return set(expected.split()) <= set(signature(entry).split())
