"""The settings that the fine-tuning studies compare: halfstep's, torch's, and each other library at its best."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

import halfstep

CLIP_NORM, WEIGHT_DECAY = 1.0, 0.01
BASELINE = "stock fp32"


@dataclass(frozen=True)
class Setting:
    optimizer: str  # its import path, so that only the libraries in use need be installed
    # "autocast" is fp32 weights with bf16 arithmetic. "rounded" is fp32 arithmetic on their nearest bf16 values.
    model: Literal["fp32", "bf16", "autocast", "rounded"] = "bf16"
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def ours(self) -> bool:
        return self.optimizer.startswith("halfstep")

    def build(self, model: nn.Module, lr: float, seed: int) -> torch.optim.Optimizer:
        """Takes an fp32 model, and changes it in place."""
        options = {"lr": lr, "weight_decay": WEIGHT_DECAY, **self.options}
        if self.ours:
            halfstep.cast_model(model, torch.bfloat16)
            options |= {"max_grad_norm": CLIP_NORM, "seed": seed, "backend": "fused"}
        elif self.model == "bf16":
            for param in model.parameters():  # not the buffers: rotary frequencies need fp32
                param.data = param.data.bfloat16()
        elif self.model == "rounded":
            for module in list(model.modules()):
                for name, param in list(module.named_parameters(recurse=False)):
                    if param.requires_grad:
                        parametrize.register_parametrization(module, name, _Rounded())
        return pkgutil.resolve_name(self.optimizer)([p for p in model.parameters() if p.requires_grad], **options)


class _Rounded(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight + (weight.bfloat16().float() - weight).detach()


def _adamw(**options: str) -> Setting:
    return Setting("halfstep.AdamW", options=options)


_FUSED, _STOCHASTIC = {"fused": True}, {"bf16_stochastic_round": True}
_GIVEN_RATE = {"scale_parameter": False, "relative_step": False}
_SMALLEST = {"weights": "split4", "gradients": "release"}
SETTINGS = {
    BASELINE: Setting("torch.optim.AdamW", "fp32", _FUSED),
    "stock autocast": Setting("torch.optim.AdamW", "autocast", _FUSED),
    "stock rounded": Setting("torch.optim.AdamW", "rounded", _FUSED),
    "stock bf16": Setting("torch.optim.AdamW", "bf16", _FUSED),
    "defaults": _adamw(),
    "fp16 moments": _adamw(moments="fp16"),
    "int8": _adamw(moments="int8", weights="split8"),
    "int4": _adamw(moments="int4", weights="split8", gradients="release"),
    "int4 factored": _adamw(moments="int4", second_moment="factored", **_SMALLEST),
    "Adafactor": Setting("halfstep.Adafactor", options=_GIVEN_RATE | _SMALLEST),
    "bitsandbytes 8-bit": Setting("bitsandbytes.optim.AdamW8bit", "autocast"),
    "torchao 8-bit": Setting("torchao.optim.AdamW8bit", "bf16", _STOCHASTIC),
    "torchao 4-bit": Setting("torchao.optim.AdamW4bit", "bf16", _STOCHASTIC),
    "optimi Kahan": Setting("optimi.AdamW", "bf16", {"kahan_sum": True, "betas": (0.9, 0.999), "eps": 1e-8}),
    "transformers Adafactor": Setting("transformers.optimization.Adafactor", "autocast", _GIVEN_RATE),
}
