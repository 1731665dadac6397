"""What `halfstep-run` does to each Trainer of its program."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, TrainerCallback

from halfstep.errors import ConfigError
from halfstep.integrations.casting import cast_model
from halfstep.integrations.full_precision import weight_reader
from halfstep.integrations.hugging_face import use_halfstep
from halfstep.integrations.hugging_face.stepping import FusedStep, training
from halfstep.integrations.saving.pretrained import ready_to_save
from halfstep.ops.tensors.sharding import is_sharded
from halfstep.optimizers.state import low_bits

_cast_and_trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@contextmanager
def with_halfstep(trainer: Any, options: Mapping[str, Any], on_training: Callable[[], None]) -> Iterator[None]:
    """Surrounds a call of `Trainer.train`. `options` are the arguments of `use_halfstep`."""
    if any(isinstance(callback, _Watch) for callback in trainer.callback_handler.callbacks):
        yield
        return
    if isinstance(trainer, FusedStep):
        raise ConfigError("This program calls use_halfstep itself. Start it without halfstep-run.")
    use_halfstep(trainer, **options)
    trainer.add_callback(_Watch(trainer, on_training))
    # This call is already past the place where `use_halfstep` has put its own `train`.
    with training(trainer):
        yield


class _Watch(TrainerCallback):
    def __init__(self, trainer: Any, on_training: Callable[[], None]) -> None:
        self._trainer = trainer
        self._on_training = on_training

    def on_train_begin(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        self._on_training()
        _cast_and_trained.difference_update(self._trainer.model.modules())  # checkpoints keep their 16 bits

    def on_train_end(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        setup = self._trainer.halfstep_setup
        if setup.dtype is not None and setup.save_full_precision:
            _cast_and_trained.update(self._trainer.model.modules())
            _keep_low_bits_in_own_saving()


@functools.cache
def _keep_low_bits_in_own_saving() -> None:
    """A program that ends with `model.save_pretrained(folder)` does not know that we have cast its model."""
    _widen_while_saving(PreTrainedModel)
    if "peft" in sys.modules:
        from peft import PeftModel
        from peft.tuners.tuners_utils import BaseTuner

        _widen_while_saving(PeftModel)
        _widen_before_merging(BaseTuner)


def _widen_while_saving(cls: Any) -> None:
    stock_save = cls.save_pretrained

    @functools.wraps(stock_save)
    def save_pretrained(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if not _narrow_weights(model) or keywords.get("state_dict") is not None:
            return stock_save(model, *arguments, **keywords)
        with ready_to_save(model, weight_reader(model), writes=True):
            return stock_save(model, *arguments, **keywords)

    cls.save_pretrained = save_pretrained


def _widen_before_merging(cls: Any) -> None:
    """A base that the program loaded in fp32 goes back to that, because 16 bits would round small changes away."""
    stock_merge = cls.merge_and_unload

    @functools.wraps(stock_merge)
    def merge_and_unload(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if any(low_bits.are_kept(param) for param in _narrow_weights(model) if not param.requires_grad):
            cast_model(model, torch.float32)
        return stock_merge(model, *arguments, **keywords)

    cls.merge_and_unload = merge_and_unload


def _narrow_weights(model: nn.Module) -> list[nn.Parameter]:
    """The 16-bit weights of a model that we have cast and trained, or of a part of one."""
    if model not in _cast_and_trained:
        return []
    return [param for param in model.parameters() if param.itemsize == 2 and not is_sharded(param)]
