"""Leaves the norm and the clipping to the optimizer's step, and has `train()` start and end clean."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import Trainer, TrainerCallback

from halfstep.comm.reducer import GradReducer
from halfstep.integrations.hugging_face import replicas
from halfstep.integrations.hugging_face.setup import Setup
from halfstep.integrations.wrappers import plain_optimizer
from halfstep.ops.errors import warn_once
from halfstep.optimizers import FusedOptimizer
from halfstep.optimizers.common.parameters import parameters_of


class FusedStep(Trainer):
    halfstep_setup: Setup

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        _forget_resized(self)
        try:
            with _accelerate_adapted(self):
                return super().train(*arguments, **keywords)
        finally:
            if isinstance(optimizer := plain_optimizer(self.optimizer), FusedOptimizer):
                _drop_gradients(optimizer)
                optimizer.gradients = "native"
                vars(self)["halfstep_shapes"] = {id(p): p.shape for p in parameters_of(optimizer.param_groups)}

    def _load_optimizer_and_scheduler(self, *arguments: Any, **keywords: Any) -> None:
        _use_gradients_mode(self)  # a distributed checkpoint loads only the state that the optimizer expects
        super()._load_optimizer_and_scheduler(*arguments, **keywords)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return super()._clip_grad_norm(model) if self.halfstep_setup.overrides("_clip_grad_norm") else None

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        return grad_norm

    def _maybe_log_save_evaluate(self, tr_loss: Any, grad_norm: Any, *arguments: Any, **keywords: Any) -> None:
        if grad_norm is None:
            grad_norm = plain_optimizer(self.optimizer).last_step.grad_norm
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *arguments, **keywords)


class StepCallback(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._reducer: GradReducer | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        """Also called when `auto_find_batch_size` starts again, after a batch that ran out of memory."""
        optimizer = plain_optimizer(run["optimizer"])
        _drop_gradients(optimizer)
        _use_gradients_mode(self._trainer)
        # As with the trainer's own clipping, today's setting wins over a checkpoint's.
        optimizer.max_grad_norm = self._trainer.halfstep_setup.clip_norm(args)
        outside = replicas.outside_model(self._trainer)
        self._reducer = GradReducer(outside) if outside else None

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        if self._reducer is not None:
            self._reducer.reduce()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        optimizer = plain_optimizer(run["optimizer"])
        # Accelerate's flag for a skipped step, which holds the schedule back.
        skipped = run["optimizer"]._is_overflow = bool(optimizer.last_step.skipped)
        if skipped:
            optimizer.zero_grad()  # the Trainer clears only the model's, and one bad gradient would skip every step


def _use_gradients_mode(trainer: Any) -> None:
    optimizer = plain_optimizer(trainer.optimizer)
    # A subclass that builds a halfstep optimizer itself may have chosen a mode, which a later train() takes up again.
    if optimizer.gradients != "native":
        vars(trainer)["halfstep_gradients"] = optimizer.gradients
    else:
        optimizer.gradients = vars(trainer).get("halfstep_gradients", trainer.halfstep_setup.gradients)


def _drop_gradients(optimizer: FusedOptimizer) -> None:
    optimizer.abandon_step()
    optimizer.zero_grad()


def _forget_resized(trainer: Any) -> None:
    """Embeddings that were resized since the last `train()` start with new moments."""
    shapes = vars(trainer).pop("halfstep_shapes", {})
    for param in parameters_of(trainer.optimizer.param_groups) if trainer.optimizer is not None else ():
        if shapes.get(id(param), param.shape) != param.shape:
            trainer.optimizer.state.pop(param, None)


@contextmanager
def _accelerate_adapted(trainer: Any) -> Iterator[None]:
    setup, accelerator = trainer.halfstep_setup, trainer.accelerator
    settings, clip = accelerator.gradient_state.plugin_kwargs, accelerator.clip_grad_norm_
    before = dict(settings)

    def clip_nothing(*arguments: Any, **keywords: Any) -> Any:
        warn_once(
            f"clip_grad_norm_ clips nothing, because gradients={setup.gradients!r} frees .grad during backward. "
            "Set max_grad_norm in the TrainingArguments instead."
        )
        return clip(*arguments, **keywords)

    if setup.frees_gradients:
        accelerator.clip_grad_norm_ = clip_nothing
    if trainer.is_fsdp_enabled and setup.gradients != "native":
        settings["sync_each_batch"] = True  # or FSDP2 would accumulate whole gradients on every rank by itself
    try:
        yield
    finally:
        accelerator.clip_grad_norm_ = clip
        settings["sync_each_batch"] = before.get("sync_each_batch", False)
