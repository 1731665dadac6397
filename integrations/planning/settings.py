"""The settings worth choosing between, and what each needs by the optimizer's own account."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from halfstep.errors import ConfigError
from halfstep.integrations.streaming.setup import check_model
from halfstep.integrations.streaming.units import find_layers
from halfstep.optimizers import OPTIMIZERS, FusedOptimizer, Muon, build_optimizer
from halfstep.optimizers.gradients.accounting import MemoryUse

_INT8 = {"moments": "int8", "weights": "split8"}
_INT4 = {"moments": "int4", "weights": "split8"}
_FACTORED = {"moments": "int4", "second_moment": "factored", "weights": "split4"}
_FREED = {"gradients": "release"}  # becomes "int8" where batches are accumulated
# From the most exact down. Offloading comes last, and streaming after it, because only they cost time.
_LADDER: list[dict[str, Any]] = [
    {},
    {"moments": "fp16"},
    _INT8,
    _INT8 | _FREED,
    _INT4 | _FREED,
    _FACTORED | _FREED,
    {"offload": True},
    {"offload": True} | _FREED,
    _INT8 | {"offload": True} | _FREED,
]
_STREAMED: list[dict[str, Any]] = [{}, _FREED, _INT8 | _FREED, _FACTORED | _FREED]
_GIVES_UP = {
    ("moments", "fp16"): "almost nothing",
    ("moments", "int8"): "8-bit moments",
    ("moments", "int4"): "4-bit moments",
    ("second_moment", "factored"): "not exactly Adam",
    ("weights", "split8"): "24-bit weights",
    ("weights", "split4"): "20-bit weights",
    ("gradients", "int8"): "8-bit sums",
    ("gradients", "release"): "clipping by tensor",
    ("offload", True): "slower steps",
}
# An option is left out if this value of it would save next to nothing, as for an optimizer without moments.
_PROBES = {"moments": "bf16", "second_moment": "factored"}


class Setting(NamedTuple):
    options: dict[str, Any]
    gives_up: str
    use: MemoryUse
    streams: bool


def settings_for(model: nn.Module, optimizer: str, accumulate: bool, fixed: Mapping[str, Any]) -> list[Setting]:
    """`model` is on the meta device. Every setting has the `fixed` options."""
    entry = OPTIMIZERS[optimizer]
    if not issubclass(entry.cls, FusedOptimizer):
        raise ConfigError(f"Only a fused optimizer can be planned for, and {optimizer!r} is not one.")
    if accumulate and fixed.get("gradients") == "release":
        raise ConfigError("gradients='release' cannot accumulate batches. Use gradients='int8'.")
    rate = {} if fixed.get("relative_step") else {"lr": 1e-3}  # Adafactor has no default

    def use_of(options: Mapping[str, Any]) -> MemoryUse:
        params = model if issubclass(entry.cls, Muon) else model.parameters()
        built: Any = build_optimizer(optimizer, params, **{**rate, **options})
        use, built.gradients = built.memory_use(on_gpu=True), "native"  # which leaves the parameters as they were
        return use

    plain = use_of(fixed)
    known = {field.name for field in dataclasses.fields(entry.dataclass)}
    for name in known & _PROBES.keys() - fixed.keys():
        probed = _accepted(use_of, {**fixed, name: _PROBES[name]}) or plain
        if plain.device + plain.host - probed.device - probed.host < plain.weights / 100:
            known.remove(name)
    if not any(param.dtype == torch.bfloat16 for param in model.parameters()):
        known.discard("weights")  # the split formats need bf16

    settings: list[Setting] = []
    for streams in [False, True] if _can_stream(model) and not fixed.get("offload") else [False]:
        for rung in _rungs(_STREAMED if streams else _LADDER, accumulate):
            options = {**{name: value for name, value in rung.items() if name in known}, **fixed}
            is_new = all((options, streams) != (setting.options, setting.streams) for setting in settings)
            if is_new and (use := _accepted(use_of, options)):
                settings.append(Setting(options, _gives_up(options, accumulate, streams), use, streams))
    return settings


def _rungs(ladder: list[dict[str, Any]], accumulate: bool) -> Iterator[dict[str, Any]]:
    if accumulate:
        yield {"gradients": "fp32"}
    for rung in ladder:
        yield rung | {"gradients": "int8"} if accumulate and "gradients" in rung else rung


def _can_stream(model: nn.Module) -> bool:
    try:
        check_model(model, find_layers(model))
    except ConfigError:
        return False
    return True


def _accepted(use_of: Callable[[Mapping[str, Any]], MemoryUse], options: Mapping[str, Any]) -> MemoryUse | None:
    """None where a fixed option, or this version of torch, rules the setting out."""
    try:
        return use_of(options)
    except ConfigError:
        return None


def _gives_up(options: Mapping[str, Any], accumulate: bool, streams: bool) -> str:
    costs = [text for (name, value), text in _GIVES_UP.items() if options.get(name) == value]
    if accumulate and options.get("gradients", "native") == "native":
        costs = [*(cost for cost in costs if cost != _GIVES_UP["moments", "fp16"]), "16-bit sums"]
    if streams:
        costs.append("slower steps")
    return ", ".join(costs) or "nothing"
