"""What `halfstep-run` does to each Trainer of its program."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from tqdm import tqdm
from transformers import PreTrainedModel, TrainerCallback

from halfstep.errors import ConfigError
from halfstep.integrations.full_precision import weight_reader
from halfstep.integrations.hugging_face import use_halfstep
from halfstep.integrations.hugging_face.stepping import FusedStep, training
from halfstep.integrations.saving.pretrained import ready_to_save
from halfstep.integrations.wrappers import plain_model, unwrap_optimizer
from halfstep.ops.tensors.sharding import is_sharded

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
        _cast_and_trained.discard(plain_model(self._trainer.model))  # checkpoints keep their 16 bits
        if state.is_world_process_zero:
            tqdm.write(f"halfstep-run: {_describe(self._trainer)}", file=sys.stderr)

    def on_train_end(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        setup = self._trainer.halfstep_setup
        if setup.dtype is not None and setup.save_full_precision:
            _cast_and_trained.add(plain_model(self._trainer.model))
            _widen_save_pretrained()


def _describe(trainer: Any) -> str:
    optimizer = unwrap_optimizer(trainer.optimizer)
    sums = trainer.halfstep_sums.nbytes / max(optimizer.memory_use().elements, 1)
    size = optimizer.bytes_per_param() + sums
    return f"{type(trainer).__name__} trains with {type(optimizer).__name__} in {size:.1f} bytes a parameter."


@functools.cache
def _widen_save_pretrained() -> None:
    """A program that ends with `model.save_pretrained(folder)` does not know that we have cast its model."""
    stock_save = PreTrainedModel.save_pretrained

    @functools.wraps(stock_save)
    def save_pretrained(model: Any, *arguments: Any, **keywords: Any) -> Any:
        has_low_bits = any(param.itemsize == 2 and not is_sharded(param) for param in model.parameters())
        if not (model in _cast_and_trained and has_low_bits) or keywords.get("state_dict") is not None:
            return stock_save(model, *arguments, **keywords)
        with ready_to_save(model, weight_reader(model), writes=True):
            return stock_save(model, *arguments, **keywords)

    PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign, assignment]
