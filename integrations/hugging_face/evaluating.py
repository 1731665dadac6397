"""Evaluates and predicts with the moving average if asked to, and never casts the trained weights for it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import Trainer

from halfstep.integrations.casting import Cast
from halfstep.integrations.hugging_face import checks
from halfstep.integrations.temporary import temporarily
from halfstep.integrations.wrappers import unwrap_optimizer
from halfstep.ops.tensors.sharding import is_sharded


class Evaluates(Trainer):
    halfstep_holds_average = False

    def evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        with _without_casting(self), _holding_average(self):
            return super().evaluate(*arguments, **keywords)

    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        with _without_casting(self), _holding_average(self):
            return super().predict(*arguments, **keywords)


@contextmanager
def _without_casting(trainer: Any) -> Iterator[None]:
    """With `bf16_full_eval`, the Trainer would also round what a bf16 model keeps in fp32, for good."""
    args = trainer.args
    if trainer.is_in_train or not checks.skips_full_eval_cast(trainer, Cast({})):
        yield
        return
    if not (trainer.is_model_parallel or trainer.is_fsdp_enabled or any(map(is_sharded, trainer.model.parameters()))):
        trainer.model.to(args.device)  # the Trainer has left that to the cast
    with temporarily(args, "fp16_full_eval", False), temporarily(args, "bf16_full_eval", False):
        yield


@contextmanager
def _holding_average(trainer: Any) -> Iterator[None]:
    # With several data sets, `evaluate` calls itself.
    if not trainer.halfstep_setup.averaged or trainer.optimizer is None or trainer.halfstep_holds_average:
        yield
        return
    average = unwrap_optimizer(trainer.optimizer).averaged_weights(trainer.model)
    with temporarily(trainer, "halfstep_holds_average", True), average:
        yield
