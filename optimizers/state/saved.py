"""The layout of a fused optimizer's state dict: its version, and its record of what was saved.

No key may be added to the groups, or to the state under options that a release had: a distributed checkpoint is loaded
by filling in the loader's own state dict, and fails on any key that it lacks.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats import average
from halfstep.ops.tensors.sharding import is_sharded
from halfstep.optimizers.common.options import Group
from halfstep.optimizers.state import low_bits, released_codes, templates
from halfstep.optimizers.state.casts import signature
from halfstep.optimizers.state.convert import sendable
from halfstep.optimizers.state.store import StateStore

FORMAT_VERSION = 1
# A group has the lowest version that describes its state, so that an older halfstep refuses only what it would misread.
_FIRST_WITH_KEY = {average.KEY: 1.1, average.WIDE_OFFSET_KEY: 1.1, "grad_share": 1.1, "low_nibbles": 1.2}
_VERSIONS = (FORMAT_VERSION, 1.1, 1.2, released_codes.VERSION)
# These live in the groups, which are all that distributed checkpoints and other wrappers keep besides the state.
BOOKKEEPING = {"format_version": released_codes.VERSION, "state_formats": None}
# A checkpoint loads with any value of these. torch wants them in the groups, and saves nothing for an empty dict.
UNSAVED_OPTIONS = ("offload", "ema_storage")


@torch.no_grad()
def get_ready(store: StateStore) -> None:
    """Brings the weights' own low bits into the state that is about to be saved or copied."""
    store.refuse_while_averaged(", so a checkpoint would resume from those")
    waiting = [
        member
        for member in store.trained()
        if not store.has_own_low_bits(store.states.get(member.param) or {})
        and low_bits.are_kept(member.param)
        and member.recipe.storage_for(member.param).weight.key
    ]
    if not store.states and any(is_sharded(member.param) for member in waiting):
        for member in store.trained():  # all or none, as torch's distributed checkpoints expect
            store.settle(member)
    for member in waiting:
        if store.has_state(member.param):
            store.claim(member)


@torch.no_grad()
def stamp(store: StateStore, state_dict: dict[str, Any]) -> None:
    """Completes the state dict that torch has made."""
    state = {key: sendable(dict(e.items())) if isinstance(e, dict) else e for key, e in state_dict["state"].items()}
    state_dict["state"] = state
    for group, live in zip(state_dict["param_groups"], store.groups, strict=True):
        entries = [state.get(index, {}) for index in group["params"]]
        group["state_formats"] = list(map(signature, entries))
        group["format_version"] = max(_version(store, live, entries), 1.2 * any(map(_has_whole_average, entries)))
        group.update({name: {} for name in UNSAVED_OPTIONS if name in group})
        for index, param in zip(group["params"], live["params"], strict=True):
            if not state.get(index) and param.requires_grad and (bits := low_bits.saved_form(param)):
                state[index], group["format_version"] = bits, max(group["format_version"], 1.2)
        for entry in entries if group["format_version"] < 1.2 else ():  # as it was loaded
            if average.WIDE_OFFSET_KEY in entry:
                entry[average.KEY] = entry.pop(average.WIDE_OFFSET_KEY)
    templates.remember(store, state_dict, "state_formats")  # type: ignore[arg-type]


@torch.no_grad()
def low_bits_without_state(store: StateStore) -> dict[int, dict[str, Any]]:
    """By position, for a copy or a pickle of the optimizer."""
    waiting = (member for member in store.trained() if not store.has_state(member.param))
    return {member.position: bits for member in waiting if (bits := low_bits.saved_form(member.param))}


def holds_whole_average(saved_group: Group) -> bool:
    """Whether this group's average is the average itself, and not its distance from the weight in fp16."""
    return f"{average.KEY}=float32" in " ".join(saved_group.get("state_formats") or ())


def restored_average(entry: Mapping[str, Any], saved_group: Group) -> Mapping[str, Any]:
    """A saved entry with its average under the key, and in the dtype, of its format."""
    if not isinstance(stored := entry.get(average.KEY), Tensor) or holds_whole_average(saved_group):
        return entry
    if stored.dtype == torch.float32:  # a distributed checkpoint has cast it to the dtype of the loader's own
        return {**entry, average.KEY: stored.half()}
    return average.with_released_offset(entry) if saved_group.get("format_version", FORMAT_VERSION) < 1.2 else entry


def check_version(state_dict: Mapping[str, Any]) -> None:
    for group in state_dict["param_groups"]:
        if group.get("format_version", FORMAT_VERSION) not in _VERSIONS:
            raise ValueError(
                f"The optimizer state has format version {group['format_version']}, but this halfstep reads only "
                f"versions {', '.join(map(str, _VERSIONS))}. Upgrade halfstep."
            )


def extra_entries(state_dict: Mapping[str, Any]) -> dict[Any, Any]:
    """Copies of what hooks and wrappers keep in `optimizer.state` under keys of their own."""
    listed = {key for group in state_dict["param_groups"] for key in group["params"]}
    extras = {key: value for key, value in state_dict["state"].items() if key not in listed}
    for key, value in extras.items():
        if isinstance(value, Mapping) and value and (str(key).isdigit() or "exp_avg" in value):
            raise ValueError(f"The saved state has an entry {key!r}, which none of its groups lists.")
    return copy.deepcopy(extras)


def _has_whole_average(entry: Mapping[str, Any]) -> bool:
    return getattr(entry.get(average.KEY), "dtype", None) in (torch.float32, torch.float64)


def _version(store: StateStore, group: Group, entries: list[dict[str, Any]]) -> float:
    if released_codes.holds_relative_codes(group, store.rules.rule(group), entries):
        return released_codes.VERSION
    by_keys = (_FIRST_WITH_KEY.get(key, FORMAT_VERSION) for entry in entries for key in entry)
    return max([1.1 if group.get("moments") == "int4" else FORMAT_VERSION, *by_keys])
