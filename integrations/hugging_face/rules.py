"""Finds the halfstep optimizer, and the format, that stand for the `optim` of the `TrainingArguments`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from halfstep.errors import ConfigError
from halfstep.optimizers import OPTIMIZERS, SGD, Adafactor, AdamW, FusedOptimizer, Lion

_INT8 = {"moments": "int8"}
# "Paged" state moves to the host only when the GPU is full. Ours stays, unless the user asks for `offload`.
_OPTIMS: dict[str, tuple[type[FusedOptimizer], dict[str, Any]]] = {
    "adamw_torch": (AdamW, {}),
    "adamw_torch_fused": (AdamW, {}),
    "adamw_torch_xla": (AdamW, {}),
    "adamw_torch_npu_fused": (AdamW, {}),
    "adamw_anyprecision": (AdamW, {}),
    "paged_adamw_32bit": (AdamW, {}),
    "adamw_8bit": (AdamW, _INT8),
    "adamw_bnb_8bit": (AdamW, _INT8),
    "adamw_torch_8bit": (AdamW, _INT8),
    "paged_adamw_8bit": (AdamW, _INT8),
    "adamw_torch_4bit": (AdamW, {"moments": "int4"}),
    "lion_32bit": (Lion, {}),
    "paged_lion_32bit": (Lion, {}),
    "lion_8bit": (Lion, _INT8),
    "paged_lion_8bit": (Lion, _INT8),
    "sgd": (SGD, {}),
    "adafactor": (Adafactor, {}),
}


@dataclass(frozen=True)
class Choice:
    """The optimizer to build. The trainer gives its groups and arguments as if it were to build `stock_class`."""

    optimizer_class: type[FusedOptimizer]
    is_named: bool  # by the caller of `use_halfstep`, so it replaces any rule
    formats: Mapping[str, Any] = field(default_factory=dict)
    stock_optim: str = "adamw_torch"
    stock_class: type = torch.optim.AdamW
    weight_decay: float = 0.01  # of a group that has none, as it would be without halfstep


def choose_optimizer(named: Any, args: Any) -> Choice:
    """`named` is the `optimizer` argument of `use_halfstep`."""
    optim = getattr(args.optim, "value", args.optim)
    of_optim, formats = _OPTIMS.get(optim, (None, {}))
    if named is None and of_optim is None:
        raise ConfigError(
            f"halfstep lacks the rule of optim={optim!r}. Set optim to 'adamw_torch', 'adafactor', 'lion_32bit' or "
            "'sgd', or name one of halfstep's optimizers to replace it, as with optimizer='adamw'."
        )
    cls = of_optim if named is None else _fused_class(named)
    assert cls is not None
    is_named = named is not None
    if cls is not of_optim:
        return Choice(cls, is_named)
    if cls is SGD:
        return Choice(cls, is_named, formats, "sgd", torch.optim.SGD, weight_decay=0.0)
    if cls is Adafactor:
        return Choice(cls, is_named, formats, "adafactor", transformers.Adafactor, weight_decay=0.0)
    if optim == "adamw_anyprecision":
        formats = _anyprecision_formats(args.optim_args or "")
    return Choice(cls, is_named, formats, weight_decay=0.0 if cls is Lion else 0.01)


def _fused_class(named: Any) -> type[FusedOptimizer]:
    cls = OPTIMIZERS.entry_for(named).cls if isinstance(named, str) else named
    if not (isinstance(cls, type) and issubclass(cls, FusedOptimizer)):
        raise ConfigError(f"use_halfstep takes the name or the class of a fused optimizer, not {named!r}.")
    return cls


def _anyprecision_formats(optim_args: str) -> dict[str, Any]:
    """Both moments get the wider of their two dtypes."""
    given = set(optim_args.replace(" ", "").split(","))
    return {"moments": "bf16"} if {"momentum_dtype=bfloat16", "variance_dtype=bfloat16"} <= given else {}
