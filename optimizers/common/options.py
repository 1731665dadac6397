"""Parses and checks the options of a parameter group. Only plain values remain, so any checkpoint can hold them."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, get_args

import torch
from torch import Tensor

from halfstep.errors import ConfigError, UnknownOptionError, describe_unknown
from halfstep.ops.rule import Hyper, Rule, TwoStageRule
from halfstep.optimizers.common import keywords

Group = dict[str, Any]

CHOICES = {
    "moments": get_args(keywords.MomentsName),
    "weights": get_args(keywords.Weights),
    "rounding": get_args(keywords.Rounding),
    "backend": get_args(keywords.Backend),
    "ema_storage": get_args(keywords.EmaStorage),
    "second_moment": get_args(keywords.SecondMoment),
}
FLOAT_NAMES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MOMENT_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "int8": "int8"}
#: The key of a group whose step counts were reset while its average warmed up.
EARLIER_STEPS = "ema_earlier_steps"
_BETA_POSITIONS = {"beta1": 0, "beta2": 1, "beta3": 2}
_EPS_POSITIONS = {"eps1": 0, "eps2": 1}
_UNLISTED_GROUP_KEYS = ("ema_storage", "offload")
# A schedule that ends at zero may miss it by a rounding error.
_LR_SLACK = 1e-12


def parse_group(group: Group, defaults: Mapping[str, Any]) -> None:
    for key in group.keys() - defaults.keys():
        if key in _UNLISTED_GROUP_KEYS:
            group[key] = unlisted(group, key)
        else:
            _refuse_misspelling(key, {*defaults, *_UNLISTED_GROUP_KEYS})
    for key, default in defaults.items():
        group[key] = parse_option(key, group.get(key, default), default)


def unlisted(group: Group, name: str) -> Any:
    """An option that a group has only if it was set."""
    default = keywords.UNLISTED_DEFAULTS[name]
    return parse_option(name, group[name], default) if name in group else default


def parse_option(name: str, value: Any, default: Any = None) -> Any:
    if name == "lr":
        return None if value is None else _parse_lr(value)  # hyper_of refuses None if the rule needs an lr
    if name == "eps" and isinstance(default, tuple):
        return tuple(parse_in_range(name, item, limit=math.inf) for item in _items(name, value, default))
    if name == "betas":
        return tuple(_parse_beta(f"betas[{at}]", item) for at, item in enumerate(_items(name, value, default)))
    if name in ("eps", "weight_decay") or (name == "max_grad_norm" and value is not None):
        return parse_in_range(name, value, limit=math.inf, closed=name == "max_grad_norm")
    if name == "offload_buffer_mb" and not 0 < (value := parse_number(name, value)) < math.inf:
        raise ConfigError(f"offload_buffer_mb must be finite and above 0, not {value!r}.")
    if name == "moments":
        value = moments_name(value)
    if name in CHOICES and value not in CHOICES[name] and not (value is None and default is None):
        raise ConfigError(describe_unknown(name, value, CHOICES[name]))
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if name == "seed" and (not isinstance(value, int) or isinstance(value, bool)):
        raise ConfigError(f"seed must be an integer, not {value!r}.")
    return parse_flag(name, value) if isinstance(default, bool) else value


def moments_name(value: Any) -> Any:
    """The name of the format for a dtype, or for a dtype's name. Anything else is left for `parse_option` to judge."""
    return _MOMENT_DTYPES.get(str(value).removeprefix("torch."), value)


def parse_flag(name: str, value: Any) -> bool:
    if isinstance(value, str) or value not in (True, False):
        raise ConfigError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def parse_float_name(name: str, value: Any) -> str:
    """ "fp32", "bf16" or "fp16", from a dtype or any of its usual names."""
    spelling = str(value).removeprefix("torch.")
    for short, dtype in FLOAT_NAMES.items():
        if spelling == short or getattr(torch, spelling, None) is dtype:
            return short
    raise ConfigError(describe_unknown(name, value, ("float32", "bfloat16", "float16")))


def hyper_of(group: Group, rule: Rule) -> Hyper:
    """The rule's numbers as they are now. Schedulers and users rewrite them at any time, so they are checked again."""
    lr = group["lr"] if rule.needs_lr else 0.0
    values = {"lr": lr if type(lr) is float and -_LR_SLACK < lr < math.inf else _parse_lr(lr)}
    values["ema_decay"] = (
        parse_in_range("ema_decay", group["ema_decay"], limit=1) if keeps_average(group, rule) else 0.0
    )
    warms_up = parse_flag("ema_warmup", group.get("ema_warmup", False))  # old pickles lack it
    values["ema_warmup"] = warms_up * (1.0 + group.get(EARLIER_STEPS, 0))  # the average's count at step 1
    second = rule.second.hyperparameters if isinstance(rule, TwoStageRule) else ()
    for name in rule.hyperparameters + second:
        if name in group and name in _BETA_POSITIONS:
            values[name] = parse_in_range(name, group[name], limit=1)
        elif name in group:
            values[name] = parse_number(name, parse_option(name, group[name]))
        elif name in _BETA_POSITIONS and len(group.get("betas", ())) > _BETA_POSITIONS[name]:
            values[name] = parse_in_range(name, group["betas"][_BETA_POSITIONS[name]], limit=1)
        elif name in _EPS_POSITIONS and "eps" in group:
            values[name] = parse_option("eps", group["eps"], (1e-30, 1e-3))[_EPS_POSITIONS[name]]
        else:
            raise ConfigError(f"The rule needs {name!r}, which is not among the optimizer's defaults.")
    return Hyper(**values)


def keeps_average(group: Group, rule: Rule) -> bool:
    """A rule may have an `ema_decay` of its own, which then means what that rule says."""
    return group.get("ema_decay") is not None and "ema_decay" not in rule.hyperparameters


def clip_norm_of(groups: Iterable[Group]) -> float | None:
    norms = {parse_option("max_grad_norm", group["max_grad_norm"]) or None for group in groups}
    if len(norms) > 1:
        found = ", ".join(sorted(map(str, norms)))
        raise ConfigError(f"One norm is taken over all groups, so their max_grad_norm must agree; found {found}.")
    return norms.pop() if norms else None


def _parse_lr(value: Any) -> float | Tensor:
    if not isinstance(value, Tensor):
        lr = parse_number("lr", value)
        return lr if -_LR_SLACK < lr < 0 else parse_in_range("lr", value, limit=math.inf)
    if value.numel() != 1:
        raise ConfigError(f"A tensor lr must have one element, not {value.numel()}.")
    if value.is_cpu and not -_LR_SLACK < value.item() < math.inf:  # any other would have to be waited for
        raise ConfigError(f"lr must be finite and at least 0, not {value.item()!r}.")
    return value


def _items(name: str, value: Any, default: Any) -> Collection[Any]:
    """Of a list or its text. A tuple as the default says how many there must be."""
    count = len(default) if isinstance(default, tuple) else None
    items = value.strip().strip("()[]").rstrip(", ").split(",") if isinstance(value, str) else value
    if not isinstance(items, Collection) or len(items) != (count or len(items)):
        example = default if count else (0.9, 0.999)
        raise ConfigError(f"{name} must be {count or 'a list of'} numbers, such as {example}, not {value!r}.")
    return items


def _parse_beta(name: str, value: Any) -> float | Tensor:
    """A tensor stays one, because its owner may schedule it in place."""
    number = parse_in_range(name, value, limit=1)
    return value if isinstance(value, Tensor) and not value.requires_grad else number


def parse_in_range(name: str, value: Any, limit: float, closed: bool = False) -> float:
    number = parse_number(name, value)
    if not (0 <= number < limit or (closed and number == limit)):
        allowed = "finite and at least 0" if limit == math.inf else f"at least 0 and below {limit}"
        raise ConfigError(f"{name} must be {allowed}, not {value!r}.")
    return number


def parse_number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise ConfigError(f"{name} must be a number, not {value!r}.") from None


def _refuse_misspelling(key: Any, known: Collection[str]) -> None:
    """Groups may carry keys of their own, such as "name" or "lr_scale", but not near misses of an option."""
    spelling = str(key).lower()
    if any(sorted(spelling) == sorted(option) for option in known) or difflib.get_close_matches(
        spelling, known, 1, 0.85
    ):
        raise UnknownOptionError(describe_unknown("parameter group option", key, known))
