"""Lightning's "bf16-true" precision, without the loss of the weights' low bits."""

from __future__ import annotations

from typing import Any

from lightning.pytorch.plugins import HalfPrecision
from torch import Tensor, nn

from halfstep.errors import ConfigError
from halfstep.integrations.accumulation import GradientSums, plan_accumulation
from halfstep.integrations.casting import cast_model
from halfstep.integrations.temporary import temporarily
from halfstep.optimizers.common.parameters import parameters_of

__all__ = ["HalfstepPrecision"]


class HalfstepPrecision(HalfPrecision):
    """Casts the model to bf16 with `cast_model`. Pass it in the Trainer's `plugins`, and leave `precision` out.

    It also sums the gradients in fp32, if a step accumulates many batches.
    """

    def __init__(self) -> None:
        super().__init__("bf16-true")
        self._sums: GradientSums | None = None
        self._is_last_batch = False

    def convert_module(self, module: nn.Module) -> nn.Module:
        return cast_model(module, "bf16")

    def pre_backward(self, tensor: Any, module: Any) -> Any:
        trainer = module.trainer
        for gradients in {getattr(optimizer, "gradients", None) for optimizer in trainer.optimizers}:
            if gradients in ("int8", "release") and trainer.gradient_clip_val:
                raise ConfigError(
                    f"gradient_clip_val reads the .grad that gradients={gradients!r} frees. "
                    "Pass max_grad_norm to the optimizer instead."
                )
            if gradients == "release" and trainer.accumulate_grad_batches > 1:
                raise ConfigError("gradients='release' cannot accumulate. Use gradients='int8'.")
        return super().pre_backward(tensor, module)

    def post_backward(self, tensor: Any, module: Any) -> Any:
        loss = super().post_backward(tensor, module)
        if not self._is_last_batch:
            self._sums = self._sums or GradientSums(_summed_in_fp32(module.trainer))
            self._sums.take()
        return loss

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> Any:
        """Lightning runs the last batch of a step inside this call."""
        if self._sums is not None:
            self._sums.hand_back()
            self._sums = None
        with temporarily(self, "_is_last_batch", True):
            return super().optimizer_step(*arguments, **keywords)

    def teardown(self) -> None:
        self._sums = None
        super().teardown()


def _summed_in_fp32(trainer: Any) -> list[Tensor]:
    """The parameters whose batches would otherwise be summed in 16 bits, and are too many for that."""
    if not plan_accumulation(None, trainer.accumulate_grad_batches).is_exact:
        return []
    native = [optimizer for optimizer in trainer.optimizers if getattr(optimizer, "gradients", "native") == "native"]
    return [param for optimizer in native for param in parameters_of(optimizer.param_groups) if param.itemsize == 2]
