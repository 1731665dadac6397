"""Turns `optimization.groups` into an optimizer's parameter groups, and describes those for the log."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from halfstep.errors import ConfigError
from halfstep.integrations.wrappers import matching_parameters
from halfstep.optimizers.common.keywords import UNLISTED_DEFAULTS
from halfstep.optimizers.common.layers import biases_and_norms
from halfstep.optimizers.muon import Muon, MuonConfig, grouping
from halfstep.training.settings.config import OptimizationConfig, describe_unknown_key

Group = dict[str, Any]

SPELLINGS = {"adam_betas": "betas", "adam_eps": "eps"}
_FOR_THE_WHOLE_RUN = {
    "lr": "Give the group an lr_scale, which multiplies optimization.lr",
    "max_grad_norm": "One norm is taken over all groups: set optimization.clip_norm",
    "gradients": "Gradients are stored alike in all groups: set optimizer.gradients",
    "offload_buffer_mb": "One buffer serves all groups: set optimizer.offload_buffer_mb",
    "seed": "Set common.seed",
}
_BOOKKEEPING = ("format_version", "state_formats")


def plan_groups(model: nn.Module, config: OptimizationConfig, lr: float, muon: MuonConfig | None) -> list[Group]:
    """Each trainable parameter, with its name, in the first group that matches it. Empty if none is configured."""
    if not config.groups and config.decay_biases_and_norms:
        return []
    remaining = {name: param for name, param in model.named_parameters() if param.requires_grad}
    groups = []
    for name, settings in config.groups.items():
        if settings is None:  # the way to switch off, on the command line, a group that a file defines
            continue
        patterns, options = _parse(name, settings, lr)
        if muon is None:  # Muon has an eps of its own beside adam_eps
            options = {SPELLINGS.get(key, key): value for key, value in options.items()}
        elif "adam_betas" in options:
            options["betas"] = options.pop("adam_betas")
        matched = matching_parameters(model, patterns, f"optimization.groups.{name}.match")
        members = [(key, remaining.pop(key)) for key, param in list(remaining.items()) if id(param) in matched]
        if not members:
            raise ConfigError(
                f"optimization.groups.{name} gets no parameter: those that it matches are frozen, or belong to an "
                "earlier group. A parameter joins the first group that matches it."
            )
        groups.append({"params": members, "name": str(name), **options})
    if remaining:
        groups.append({"params": list(remaining.items()), "name": "others" if groups else "all"})
    groups = groups if config.decay_biases_and_norms else list(_split_by_decay(model, groups))
    return groups if muon is None else list(_split_for_muon(model, groups, lr, muon))


def check_options(config: OptimizationConfig, optimizer: Optimizer, is_fused: bool) -> None:
    """Refuses unknown keys in the groups, which an optimizer would keep and ignore."""
    known = {"match", "lr_scale", *optimizer.defaults, *(UNLISTED_DEFAULTS if is_fused else ())}
    known |= {"use_muon"} if isinstance(optimizer, Muon) else set()
    known -= {*_FOR_THE_WHOLE_RUN, *_BOOKKEEPING}
    for name, settings in config.groups.items():
        for key in settings or ():
            if SPELLINGS.get(key, key) not in known:
                raise ConfigError(describe_unknown_key(f"optimization.groups.{name}.{key}", known))


def describe_groups(optimizer: Optimizer, lr_scales: Sequence[float]) -> Iterator[str]:
    """A line for each, with the options in which the groups differ. Nothing if there is only a nameless one."""
    groups = optimizer.param_groups
    if len(groups) == 1 and "name" not in groups[0]:
        return
    hidden = {"params", "param_names", "name", "lr", *_BOOKKEEPING}
    keys = [key for key in dict.fromkeys(key for group in groups for key in group) if key not in hidden]
    shown = [key for key in keys if any(str(group.get(key)) != str(optimizer.defaults.get(key)) for group in groups)]
    for number, (group, scale) in enumerate(zip(groups, lr_scales, strict=True)):
        size, names = sum(param.numel() for param in group["params"]), group.get("param_names", [])
        examples = f" ({', '.join(names[:2])}{', ...' * (len(names) > 2)})" if names else ""
        options = "".join(f", {key}={group[key]}" for key in shown if key in group)
        yield (
            f"Group {group.get('name', number)}: {size:,} parameters in {len(group['params'])} tensors{examples}; "
            f"lr x {scale:g}{options}"
        )


def _parse(name: str, settings: Any, lr: float) -> tuple[list[str], Group]:
    where = f"optimization.groups.{name}"
    options = dict(settings) if isinstance(settings, Mapping) else {}
    match = options.pop("match", None)
    patterns = match if isinstance(match, list) else [match]
    if not patterns or not all(type(pattern) in (str, int) for pattern in patterns):
        raise ConfigError(
            f"{where} needs `match`: a pattern of parameter names such as '*.bias', or a list of them. "
            f"Quote one that looks like a number. It has {settings!r}."
        )
    if key := min(options.keys() & _FOR_THE_WHOLE_RUN.keys(), default=None):
        raise ConfigError(f"{where} cannot set {key}. {_FOR_THE_WHOLE_RUN[key]}.")
    scale = options.pop("lr_scale", 1)
    if type(scale) not in (int, float) or not 0 <= scale < math.inf:
        raise ConfigError(f"{where}.lr_scale must be a finite number of at least 0, not {scale!r}.")
    return list(map(str, patterns)), options if scale == 1 else {**options, "lr": lr * scale}


def _split_by_decay(model: nn.Module, groups: list[Group]) -> Iterator[Group]:
    exempt = biases_and_norms(model)
    for group in groups:
        if decayed := [member for member in group["params"] if id(member[1]) not in exempt]:
            yield {**group, "params": decayed, "name": "weights" if group["name"] == "all" else group["name"]}
        if spared := [member for member in group["params"] if id(member[1]) in exempt]:
            name = "biases and norms" if group["name"] == "all" else f"{group['name']} (biases and norms)"
            yield {**group, "params": spared, "name": name, "weight_decay": 0.0}


def _split_for_muon(model: nn.Module, groups: list[Group], lr: float, muon: MuonConfig) -> Iterator[Group]:
    """Each parameter gets what Muon would give it if it saw the whole model, unless its group says otherwise."""
    roles = {name: options for name, _, options in grouping.members_in(model, muon.see_through)}
    for group in groups:
        grouping.settle_algorithm(group)
        if muon.adamw_lr is not None and "lr" in group:  # its lr_scale applies to both rates
            group["adamw_lr"] = muon.adamw_lr * group["lr"] / lr
        parts: dict[tuple[Any, ...], list[Any]] = {}
        for member in group["params"]:
            options = tuple(item for item in roles[member[0]].items() if item[0] not in group)
            parts.setdefault(options, []).append(member)
        yield from ({**group, **dict(options), "params": members} for options, members in parts.items())
