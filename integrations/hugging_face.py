"""Makes Hugging Face's Trainer, or a subclass such as TRL's, train with a halfstep optimizer."""

from __future__ import annotations

import inspect
import math
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import Trainer, TrainerCallback

from halfstep.errors import ConfigError
from halfstep.integrations.casting import cast_model
from halfstep.integrations.hugging_face_files import FullPrecisionFiles
from halfstep.integrations.wrappers import plain_optimizer
from halfstep.optimizers import OPTIMIZERS, FusedOptimizer, Muon

__all__ = ["use_halfstep"]

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)

_FROM_ARGUMENTS = {"lr": "learning_rate", "weight_decay": "weight_decay", "max_grad_norm": "max_grad_norm"}
_NAMING_PARAMETERS = ("adamw", "split")  # Muon's options that need the real model
_REPLACED_METHODS = ("_clip_grad_norm", "_get_grad_norm")


def use_halfstep(
    trainer: AnyTrainer,
    optimizer: str | type[FusedOptimizer] = "adamw",
    *,
    dtype: torch.dtype | str | None = None,
    save_full_precision: bool = True,
    **options: Any,
) -> AnyTrainer:
    """Changes the trainer in place, and returns it.

    The lr, betas, eps, weight decay, clip norm and seed come from its `TrainingArguments`. `options`, such as
    `moments`, go to the optimizer. A `dtype` casts the model with `cast_model`. `save_model()` then writes fp32
    weights, unless `save_full_precision` is off.
    """
    cls = OPTIMIZERS.entry_for(optimizer).cls if isinstance(optimizer, str) else optimizer
    if not (isinstance(cls, type) and issubclass(cls, FusedOptimizer)):
        raise ConfigError(f"use_halfstep takes the name or the class of a fused optimizer, not {optimizer!r}.")
    setup = _Setup(cls, options, dtype)
    _check_trainer(trainer)
    setup.check(trainer)
    setup.try_options(trainer.args)
    setup.cast(trainer.model)
    base = type(trainer)
    trainer.__class__ = type(base.__name__, (_FusedStep, FullPrecisionFiles, base), {})
    vars(trainer).update(_halfstep=setup, _saves_full_precision=save_full_precision)
    trainer.add_callback(_HalfstepCallback())
    return trainer


@dataclass(frozen=True)
class _Setup:
    cls: type[FusedOptimizer]
    options: dict[str, Any]
    dtype: torch.dtype | str | None

    def cast(self, model: Any) -> Any:
        return model if self.dtype is None else cast_model(model, self.dtype)

    def keywords(self, args: Any) -> dict[str, Any]:
        accepted = inspect.signature(self.cls).parameters
        eps = "adam_eps" if "adam_eps" in accepted else "eps"  # Muon's eps is that of its orthogonalisation
        adam = {"betas": (args.adam_beta1, args.adam_beta2), eps: args.adam_epsilon}
        return {
            "lr": args.learning_rate,
            "weight_decay": args.weight_decay,
            "max_grad_norm": _clip_norm(args),
            "seed": args.seed,
            **{name: value for name, value in adam.items() if name in accepted},
            **self.options,
        }

    def try_options(self, args: Any) -> None:
        """So that a misspelt option stops the program now, and leaves the trainer as it was."""
        keywords = {name: value for name, value in self.keywords(args).items() if name not in _NAMING_PARAMETERS}
        self.cls([nn.Parameter(torch.zeros(2, 2, dtype=torch.bfloat16))], **keywords)

    def check(self, trainer: Trainer) -> None:
        args, gradients = trainer.args, self.options.get("gradients", "native")
        for option in sorted(self.options.keys() & _FROM_ARGUMENTS.keys()):
            raise ConfigError(f"Set {_FROM_ARGUMENTS[option]} in the TrainingArguments, not {option} here.")
        if gradients == "release" and args.gradient_accumulation_steps > 1:
            raise ConfigError(
                "gradients='release' updates the weights during each backward pass, so it cannot accumulate. "
                "Set gradient_accumulation_steps=1, or use gradients='int8'."
            )
        if gradients in ("int8", "release") and args.fp16:
            raise ConfigError(
                f"fp16=True uses torch's GradScaler, which needs the .grad that gradients={gradients!r} frees. "
                "Use bf16, or gradients='native'."
            )
        if trainer.is_deepspeed_enabled:
            raise ConfigError("DeepSpeed keeps its own master weights and clips by itself. Use DDP or FSDP2.")
        if trainer.is_fsdp_enabled and getattr(trainer.accelerator.state.fsdp_plugin, "fsdp_version", 1) != 2:
            raise ConfigError("The first FSDP hides its shards from the optimizer. Set fsdp_version to 2.")
        if trainer.is_fsdp_enabled and self.dtype is not None and (args.bf16 or args.fp16):
            raise ConfigError(
                "Under FSDP with bf16=True or fp16=True, Accelerate casts the weights back to fp32. "
                "Turn that setting off to train 16-bit weights, or leave dtype out."
            )


class _FusedStep(Trainer):
    """Builds the optimizer, and leaves the norm and the clipping to its step."""

    _halfstep: _Setup

    def call_model_init(self, *arguments: Any, **keywords: Any) -> nn.Module:
        return self._halfstep.cast(super().call_model_init(*arguments, **keywords))

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        setup = self._halfstep
        setup.check(self)
        keywords = setup.keywords(self.args)
        # The trainer makes the groups, so its decay rules hold and its earlier checkpoints fit. Muon must see the
        # layers, and the trainer passes what is under "model" in place of the groups.
        if issubclass(setup.cls, Muon):
            keywords["model"] = self.model if model is None else model
        self.optimizer_cls_and_kwargs = (setup.cls, keywords)
        return super().create_optimizer() if model is None else super().create_optimizer(model)

    def _clip_grad_norm(self, model: nn.Module) -> None:
        return None

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        return None

    def _maybe_log_save_evaluate(self, tr_loss: Any, grad_norm: Any, *arguments: Any, **keywords: Any) -> None:
        measured = plain_optimizer(self.optimizer).last_step.grad_norm
        super()._maybe_log_save_evaluate(tr_loss, measured, *arguments, **keywords)


class _HalfstepCallback(TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        # As with the trainer's own clipping, today's setting wins over a checkpoint's.
        plain_optimizer(run["optimizer"]).max_grad_norm = _clip_norm(args)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        # Accelerate's flag for a skipped step, which holds the schedule back.
        run["optimizer"]._is_overflow = bool(plain_optimizer(run["optimizer"]).last_step.skipped)


def _clip_norm(args: Any) -> float:
    """An infinite one clips nothing, but still has the step measure the norm."""
    return args.max_grad_norm if (args.max_grad_norm or 0) > 0 else math.inf


def _check_trainer(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"use_halfstep takes a transformers.Trainer that has been built, not {trainer!r}.")
    if not all(hasattr(Trainer, name) for name in _REPLACED_METHODS):
        raise ConfigError("This version of transformers has no way to replace its clipping. Use 5.16 or later.")
    if isinstance(trainer, _FusedStep):
        raise ConfigError("use_halfstep has already been called on this trainer.")
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise ConfigError("This trainer has an optimizer already. Leave out optimizers and optimizer_cls_and_kwargs.")
