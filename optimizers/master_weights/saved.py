"""The saved state of `MasterWeights`: the inner optimizer's, with each master beside its moments."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from halfstep.ops.tensors.samples import with_samples
from halfstep.ops.tensors.sharding import placed_like
from halfstep.optimizers.common.options import Group
from halfstep.optimizers.master_weights.copies import Master
from halfstep.optimizers.master_weights.state_view import MASTER_KEY
from halfstep.optimizers.state import arrival, low_bits
from halfstep.optimizers.state.matching import aligned, comparable, names_of

STATE_VERSION = 1
# It lives in the groups, which are all that a distributed checkpoint keeps besides the state.
_HEADER_KEY = "master_weights_version"


class _Header(NamedTuple):
    """Saved as one plain tuple, since old distributed checkpoints would fail on a new key. 0.1 saved the version."""

    version: int = STATE_VERSION
    stateful: int = 0  # how many of the group's tensors have state in the inner optimizer
    flat_names: list[str] | None = None  # the parameters that its flat masters join


def state_dict_of(wrapper: Any) -> dict[str, Any]:
    inner = wrapper.optimizer.state_dict()
    keys, groups = _keys(inner), []
    state = {key: entry for key, entry in inner["state"].items() if not (isinstance(key, int) and entry == {})}
    for group, outer in zip(inner["param_groups"], wrapper.param_groups, strict=True):
        names = list(outer["param_names"]) if wrapper.flat and "param_names" in outer else None
        header = _Header(STATE_VERSION, sum(key in state for key in group["params"]), names)
        groups.append({**group, _HEADER_KEY: tuple(header)})
    for key, master in zip(keys, wrapper._masters, strict=True):
        if master.is_copy:
            state[key] = {**state.get(key, {}), MASTER_KEY: master.weight.detach()}
    weights = {key: master.params[0] for key, master in zip(keys, wrapper._masters, strict=True) if not master.flat}
    saved = {**inner, "state": with_samples(state, weights), "param_groups": groups}
    wrapper._template = arrival.template_of(saved, _HEADER_KEY)
    return saved


def load_into(wrapper: Any, state_dict: Any) -> None:
    """Nothing changes unless all of it fits."""
    masters = wrapper._masters
    _check_count(state_dict, masters)
    saved = aligned(state_dict, wrapper.optimizer.param_groups)
    headers = [_take_header(group) for group in saved["param_groups"]]
    if wrapper.flat:
        _check_flat_names(headers, wrapper.param_groups)
    state, keys = dict(saved["state"]), _keys(saved)
    entries = [dict(state.pop(key, {})) for key in keys]
    if arrival.was_filled_in(wrapper._template, state_dict):
        missing = sum(header.stateful for header in headers) - sum(bool(e.keys() - {MASTER_KEY}) for e in entries)
        arrival.report_missing(missing, True, "fill the state dict that torch's get_optimizer_state_dict returns")

    # torch would cast a lazy parameter's state to 16 bits, so it goes around the inner optimizer's loading.
    waiting = {master.weight: entry for master, entry in zip(masters, entries, strict=True) if master.lazy and entry}
    weights = [_take_master(key, entry, master) for key, entry, master in zip(keys, entries, masters, strict=True)]
    state.update({key: e for key, e, master in zip(keys, entries, masters, strict=True) if e and not master.lazy})
    wrapper.optimizer.load_state_dict({**saved, "state": copy.deepcopy(state)})  # torch would share the tensors
    wrapper.optimizer.state.update({param: _copy_beside(param, entry) for param, entry in waiting.items()})
    for weight, master in zip(weights, masters, strict=True):
        if weight is not None and master.is_copy:  # without one, the weight keeps the low bits that it has
            master.weight.copy_(placed_like(weight, master.weight))
            for param in master.params:
                master.hold_low_bits(param)
                low_bits.record_of(param).version = None  # the model may be loaded after the optimizer


def _check_count(state_dict: Any, masters: list[Master]) -> None:
    if isinstance(state_dict, Mapping) and "param_groups" in state_dict and len(_keys(state_dict)) != len(masters):
        raise ValueError(
            f"The state covers {len(_keys(state_dict))} tensors and this optimizer {len(masters)}. "
            "Were the parameters or `flat` different?"
        )


def _take_header(group: Group) -> _Header:
    saved = group.pop(_HEADER_KEY, STATE_VERSION)
    fields = saved if isinstance(saved, (tuple, list)) else [saved]
    if fields[0] != STATE_VERSION:
        raise ValueError(f"The state of MasterWeights has version {fields[0]!r}; expected {STATE_VERSION}.")
    return _Header(*fields)


def _check_flat_names(headers: list[_Header], groups: list[Group]) -> None:
    theirs, ours = [header.flat_names or [] for header in headers], names_of(groups)
    if ours and any(theirs):
        theirs, ours = comparable(theirs, ours)
        if theirs != ours:
            raise ValueError(
                "The saved flat masters join parameters of other names, or in another order. Build the optimizer with "
                "the parameters that it was saved with, or without names to load by position."
            )


def _take_master(key: Any, entry: dict[str, Any], master: Master) -> Tensor | None:
    weight: Tensor | None = None if master.lazy else entry.pop(MASTER_KEY, None)
    if weight is not None and weight.shape != master.weight.shape:
        raise ValueError(f"Saved master {key} has shape {tuple(weight.shape)}; expected {tuple(master.weight.shape)}.")
    return weight


def _copy_beside(param: Tensor, entry: dict[str, Any]) -> dict[str, Any]:
    moments = {key: t.to(param.device) for key, t in entry.items() if isinstance(t, Tensor) and key != "step"}
    return copy.deepcopy({**entry, **moments})


def _keys(state_dict: Mapping[str, Any]) -> list[Any]:
    return [key for group in state_dict["param_groups"] for key in group["params"]]
