"""Makes Hugging Face's Trainer, or a subclass such as TRL's, train with a halfstep optimizer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from transformers import Trainer

from halfstep.integrations.hugging_face import checks
from halfstep.integrations.hugging_face.building import BuildsOptimizer
from halfstep.integrations.hugging_face.casting import CastsModels, cast_job, plan_model_cast
from halfstep.integrations.hugging_face.checkpoints import CompleteCheckpoints, ResumesOnHost
from halfstep.integrations.hugging_face.evaluating import Evaluates
from halfstep.integrations.hugging_face.rules import choose_optimizer
from halfstep.integrations.hugging_face.saving import FullPrecisionFiles
from halfstep.integrations.hugging_face.setup import Setup
from halfstep.integrations.hugging_face.stepping import FusedStep, StepCallback
from halfstep.integrations.hugging_face.streaming import StreamsWeights, start_streaming, will_stream
from halfstep.optimizers import FusedOptimizer
from halfstep.optimizers.common.options import parse_flag

__all__ = ["use_halfstep"]

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)

_MIXINS = (StreamsWeights, CastsModels, BuildsOptimizer, FusedStep, Evaluates, FullPrecisionFiles, CompleteCheckpoints)


def use_halfstep(
    trainer: AnyTrainer,
    optimizer: str | type[FusedOptimizer] | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    keep_fp32: str | Iterable[str] = (),
    groups: Mapping[str, Mapping[str, Any]] | None = None,
    averaged: bool = False,
    save_full_precision: bool = True,
    stream_weights: bool = False,
    **options: Any,
) -> AnyTrainer:
    """Changes the trainer in place, and returns it.

    The lr, betas, eps, weight decay, clip norm and seed come from its `TrainingArguments`. So do the rule and the
    format of its moments, unless `optimizer` names another rule. `options`, such as `moments`, go to the optimizer,
    and `groups` gives some parameters their own: `{"*.embed_tokens": {"lr": 1e-5}}`.

    A `dtype` casts the trainer's models with `cast_model`, except for what `keep_fp32` names. `save_model()` then
    writes fp32 weights, unless `save_full_precision` is off. With `averaged` and `ema_decay`, the trainer evaluates,
    predicts and saves with the moving average. `stream_weights` keeps the weights in host memory.
    """
    checks.check_trainer(trainer, _MIXINS)
    setup = Setup(
        trainer_class=type(trainer),
        choice=choose_optimizer(optimizer, trainer.args),
        options=options,
        groups={} if groups is None else groups,
        dtype=dtype,
        keep_fp32=checks.parse_patterns("keep_fp32", keep_fp32),
        averaged=parse_flag("averaged", averaged),
        save_full_precision=parse_flag("save_full_precision", save_full_precision),
        stream_weights=will_stream(trainer, parse_flag("stream_weights", stream_weights)),
    )
    checks.check_options(trainer, setup)
    cast = plan_model_cast(trainer, trainer.model, setup)
    checks.check_arguments(trainer, setup, cast)
    cast_job(trainer, trainer.model, setup, cast)
    if setup.stream_weights:
        start_streaming(trainer)
    # In front of the subclass, whose own methods still run through `super()`.
    subclass = () if type(trainer) is Trainer else (type(trainer),)
    trainer.__class__ = type(type(trainer).__name__, (*_MIXINS, *subclass, ResumesOnHost), {})
    vars(trainer)["halfstep_setup"] = setup
    trainer.add_callback(StepCallback(trainer))
    return trainer
