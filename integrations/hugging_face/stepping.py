"""Leaves the norm and the clipping to the optimizer's step, and has `train()` start and end clean."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from tqdm import tqdm
from transformers import Trainer, TrainerCallback

from halfstep.comm.reducer import GradReducer
from halfstep.integrations.accumulation import Accumulation, GradientSums, plan_accumulation
from halfstep.integrations.hugging_face import checks, references, replicas, resizing
from halfstep.integrations.hugging_face.setup import Setup
from halfstep.integrations.spikes import SpikeWatcher
from halfstep.integrations.temporary import temporarily
from halfstep.integrations.wrappers import unwrap_optimizer
from halfstep.optimizers import FusedOptimizer
from halfstep.optimizers.common.parameters import parameters_of

logger = logging.getLogger(__name__)


class FusedStep(Trainer):
    halfstep_setup: Setup
    halfstep_sums = GradientSums(())

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        with training(self):
            return super().train(*arguments, **keywords)

    def training_step(self, *arguments: Any, **keywords: Any) -> Any:
        is_last_batch = self.accelerator.sync_gradients
        if is_last_batch:
            self.halfstep_sums.hand_back()
        loss = super().training_step(*arguments, **keywords)
        if not is_last_batch:
            self.halfstep_sums.take()
        return loss

    def _load_optimizer_and_scheduler(self, *arguments: Any, **keywords: Any) -> None:
        _use_gradients_mode(self)  # a distributed checkpoint loads only the state that the optimizer expects
        super()._load_optimizer_and_scheduler(*arguments, **keywords)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return super()._clip_grad_norm(model) if self.halfstep_setup.overrides("_clip_grad_norm") else None

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        return grad_norm

    def _maybe_log_save_evaluate(self, tr_loss: Any, grad_norm: Any, *arguments: Any, **keywords: Any) -> None:
        if grad_norm is None:
            grad_norm = unwrap_optimizer(self.optimizer).last_step.grad_norm
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *arguments, **keywords)


@contextmanager
def training(trainer: Any) -> Iterator[None]:
    """What must surround `Trainer.train`."""
    if trainer.optimizer is not None:
        resizing.forget_resized(trainer.optimizer, vars(trainer).pop("halfstep_shapes", {}))
    try:
        with _accelerate_adapted(trainer):
            yield
    finally:
        vars(trainer).pop("halfstep_sums", None)
        if isinstance(optimizer := unwrap_optimizer(trainer.optimizer), FusedOptimizer):
            _drop_gradients(optimizer)
            optimizer.gradients = "native"
            vars(trainer)["halfstep_shapes"] = resizing.shapes_in(optimizer)


class StepCallback(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._reducer: GradReducer | None = None
        self._watcher: SpikeWatcher | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        """Also called when `auto_find_batch_size` starts again, after a batch that ran out of memory."""
        optimizer = unwrap_optimizer(run["optimizer"])
        _drop_gradients(optimizer)
        _use_gradients_mode(self._trainer)
        keeps_sums = optimizer.gradients == "native" and _accumulation(self._trainer).keeps_sums
        self._trainer.halfstep_sums = GradientSums(_trained_in_16_bits(optimizer) if keeps_sums else ())
        references.sync_every_bit(self._trainer)
        # As with the trainer's own clipping, today's setting wins over a checkpoint's.
        optimizer.max_grad_norm = self._trainer.halfstep_setup.clip_norm(args)
        outside = replicas.outside_model(self._trainer)
        self._reducer = GradReducer(outside) if outside else None
        self._watcher = SpikeWatcher(self._trainer.model, optimizer) if state.is_world_process_zero else None
        if state.is_world_process_zero:
            tqdm.write(_describe(self._trainer, optimizer), file=sys.stderr)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        if self._reducer is not None:
            self._reducer.reduce()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        optimizer = unwrap_optimizer(run["optimizer"])
        # Accelerate's flag for a skipped step, which holds the schedule back.
        skipped = run["optimizer"]._is_overflow = bool(optimizer.last_step.skipped)
        if self._watcher is not None:  # the host has just waited for the step, so this costs no further wait
            self._watcher.observe(state.global_step + 1)
            for report in self._watcher.reports():
                logger.warning(report)
        if skipped:
            optimizer.zero_grad()  # the Trainer clears only the model's, and one bad gradient would skip every step


def _describe(trainer: Any, optimizer: FusedOptimizer) -> str:
    sums = trainer.halfstep_sums.nbytes / max(optimizer.memory_use().elements, 1)
    size = optimizer.bytes_per_param() + sums
    return f"halfstep: {type(trainer).__name__} trains with {type(optimizer).__name__} in {size:.1f} bytes a parameter."


def _use_gradients_mode(trainer: Any) -> None:
    optimizer = unwrap_optimizer(trainer.optimizer)
    # A subclass that builds a halfstep optimizer itself may have chosen a mode, which a later train() takes up again.
    usual = _usual_mode(trainer)
    if optimizer.gradients == "native":
        optimizer.gradients = vars(trainer).get("halfstep_gradients", usual)
    elif optimizer.gradients != usual:
        vars(trainer)["halfstep_gradients"] = optimizer.gradients


def _usual_mode(trainer: Any) -> str:
    if trainer.halfstep_setup.frees_gradients:
        return trainer.halfstep_setup.gradients
    return "fp32" if _accumulation(trainer).widens_grad else "native"


def _accumulation(trainer: Any) -> Accumulation:
    return plan_accumulation(
        trainer.halfstep_setup.options.get("gradients"),
        trainer.args.gradient_accumulation_steps,
        is_16_bit=any(param.requires_grad and param.itemsize == 2 for param in trainer.model.parameters()),
        can_widen=not checks.uses_ddp(trainer),
    )


def _trained_in_16_bits(optimizer: FusedOptimizer) -> list[Tensor]:
    return [param for param in parameters_of(optimizer.param_groups) if param.requires_grad and param.itemsize == 2]


def _drop_gradients(optimizer: FusedOptimizer) -> None:
    optimizer.abandon_step()
    optimizer.zero_grad()


@contextmanager
def _accelerate_adapted(trainer: Any) -> Iterator[None]:
    accelerator = trainer.accelerator
    prepare = accelerator.prepare_optimizer

    def prepare_in_place(optimizer: Any, device_placement: bool | None = None) -> Any:
        """Placing the state would send the whole model's low bits through the GPU, before any sharding."""
        return prepare(optimizer, device_placement=False)

    with ExitStack() as stack:
        stack.enter_context(temporarily(accelerator, "prepare_optimizer", prepare_in_place))
        if trainer.halfstep_setup.stream_weights or (trainer.is_fsdp_enabled and _usual_mode(trainer) != "native"):
            # Or FSDP2 would accumulate whole gradients on every rank by itself.
            settings = {**accelerator.gradient_state.plugin_kwargs, "sync_each_batch": True}
            stack.enter_context(temporarily(accelerator.gradient_state, "plugin_kwargs", settings))
        yield
