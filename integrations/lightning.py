"""Lightning's "bf16-true" precision, without the loss of the weights' low bits."""

from __future__ import annotations

from typing import Any

from lightning.pytorch.plugins import HalfPrecision
from torch import nn

from halfstep.errors import ConfigError
from halfstep.integrations.casting import cast_model

__all__ = ["HalfstepPrecision"]


class HalfstepPrecision(HalfPrecision):
    """Casts the model to bf16 with `cast_model`. Pass it in the Trainer's `plugins`, and leave `precision` out."""

    def __init__(self) -> None:
        super().__init__("bf16-true")

    def convert_module(self, module: nn.Module) -> nn.Module:
        return cast_model(module, "bf16")

    def pre_backward(self, tensor: Any, module: Any) -> Any:
        trainer = module.trainer
        for gradients in {getattr(optimizer, "gradients", None) for optimizer in trainer.optimizers}:
            if gradients in ("int8", "release") and trainer.gradient_clip_val:
                raise ConfigError(
                    f"gradient_clip_val reads the .grad that gradients={gradients!r} frees, so it would clip nothing. "
                    "Pass max_grad_norm to the optimizer instead."
                )
            if gradients == "release" and trainer.accumulate_grad_batches > 1:
                raise ConfigError("gradients='release' cannot accumulate. Use gradients='int8'.")
        return super().pre_backward(tensor, module)
