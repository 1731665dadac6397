"""Evaluates and predicts with the moving average, so that the best model is the best average."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import Trainer

from halfstep.integrations.temporary import temporarily
from halfstep.integrations.wrappers import unwrap_optimizer


class EvaluatesAverage(Trainer):
    halfstep_holds_average = False

    def evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        with _holding_average(self):
            return super().evaluate(*arguments, **keywords)

    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        with _holding_average(self):
            return super().predict(*arguments, **keywords)


@contextmanager
def _holding_average(trainer: Any) -> Iterator[None]:
    # With several data sets, `evaluate` calls itself.
    if not trainer.halfstep_setup.averaged or trainer.optimizer is None or trainer.halfstep_holds_average:
        yield
        return
    average = unwrap_optimizer(trainer.optimizer).averaged_weights(trainer.model)
    with temporarily(trainer, "halfstep_holds_average", True), average:
        yield
