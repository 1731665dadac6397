"""What `use_halfstep` was asked for, and the optimizer's arguments that follow from it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Trainer

from halfstep.integrations.hugging_face.rules import Choice
from halfstep.optimizers import FusedOptimizer

_OF_TORCHS_KERNELS = ("fused", "foreach", "capturable")


@dataclass(frozen=True)
class Setup:
    trainer_class: type[Trainer]  # as the user built it
    choice: Choice
    options: Mapping[str, Any]
    groups: Mapping[str, Mapping[str, Any]]
    dtype: torch.dtype | str | None
    keep_fp32: tuple[str, ...]
    averaged: bool
    save_full_precision: bool
    stream_weights: bool

    @property
    def optimizer_class(self) -> type[FusedOptimizer]:
        return self.choice.optimizer_class

    @property
    def gradients(self) -> str:
        return self.options.get("gradients", "native")

    @property
    def frees_gradients(self) -> bool:
        return self.gradients in ("int8", "release")

    def overrides(self, *methods: str) -> bool:
        """Whether the user's subclass has its own version of any of these."""
        return any(getattr(self.trainer_class, name) is not getattr(Trainer, name) for name in methods)

    def clip_norm(self, args: Any) -> float:
        """An infinite one clips nothing, but still has the step measure the norm."""
        clips = (args.max_grad_norm or 0) > 0 and not self.overrides("_clip_grad_norm")
        return args.max_grad_norm if clips else math.inf

    def keywords(self, args: Any, asked: Mapping[str, Any]) -> dict[str, Any]:
        """`asked` is what the trainer would have given to the choice's stock class."""
        accepted = inspect.signature(self.optimizer_class).parameters
        adam = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        asked = {name: value for name, value in asked.items() if name not in _OF_TORCHS_KERNELS}
        adam |= {name: value for name, value in asked.items() if value}
        if "adam_eps" in accepted:  # Muon's eps is that of its orthogonalisation
            adam["adam_eps"] = adam.pop("eps")
        if "relative_step" in accepted:  # Adafactor, as the Trainer sets it up: the schedule gives the rate
            adam = {"relative_step": False, "scale_parameter": False}
            adam |= asked if self.choice.stock_optim == "adafactor" else {}
        keywords = {
            "lr": asked.get("lr", args.learning_rate),
            "weight_decay": asked.get("weight_decay", args.weight_decay),
            "max_grad_norm": self.clip_norm(args),
            "seed": args.seed,
            **{name: value for name, value in adam.items() if name in accepted},
            **self.choice.formats,
            **self.options,
        }
        return {**keywords, "lr": None} if keywords.get("relative_step") else keywords
