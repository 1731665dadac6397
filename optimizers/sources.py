"""The C++ of a registered optimizer's rules, to read, or to start from when tuning one by hand."""

from __future__ import annotations

import torch

from halfstep.errors import ConfigError
from halfstep.ops.rule import Rule, TwoStageRule
from halfstep.ops.tracing.rules import source_of
from halfstep.optimizers.base import FusedOptimizer
from halfstep.optimizers.registration import OPTIMIZERS, build_optimizer

# One of each kind that an optimizer may treat in its own way.
_PARAMETERS = {"layers.0.weight": (64, 64), "layers.0.bias": (64,), "embed_tokens.weight": (64, 64)}


def sources_of(name: str, *settings: str) -> str:
    """`settings` are keys of the optimizer's config with their values, such as "amsgrad=true"."""
    if not issubclass(OPTIMIZERS[name].cls, FusedOptimizer):
        raise ConfigError(f"The optimizer {name!r} is no FusedOptimizer, so it has no rule.")
    params = [(key, torch.zeros(shape, requires_grad=True)) for key, shape in _PARAMETERS.items()]
    optimizer = build_optimizer({"_name": name, **dict(map(_parse_setting, settings))}, params)
    assert isinstance(optimizer, FusedOptimizer)
    titles: dict[Rule, str] = {}
    for group in optimizer.param_groups:
        rule = optimizer.rule(group)
        title = f"{name}, for {group['param_names'][0]}" if len(optimizer.param_groups) > 1 else name
        titles.setdefault(rule, title)
        if isinstance(rule, TwoStageRule):
            titles.setdefault(rule.second, f"{title}: the second stage")
    return "\n".join(f"// {title}\n{source_of(rule)}" for rule, title in titles.items())


def _parse_setting(setting: str) -> tuple[str, str]:
    key, equals, text = setting.removeprefix("optimizer.").partition("=")
    if not equals:
        raise ConfigError(f"A setting is a key and a value, such as amsgrad=true, not {setting!r}.")
    return key, text
