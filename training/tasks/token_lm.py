"""Predict the next token of a corpus that is already tokenised, and need not fit in memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch.utils.data import Subset

from halfstep.errors import ConfigError, describe_unknown
from halfstep.training.keys import key
from halfstep.training.tasks.base import Samples, register_task
from halfstep.training.tasks.language_model import LanguageModel, LanguageModelConfig
from halfstep.training.tasks.token_files import ID_TYPES, TokenSamples


@dataclass
class TokenLMConfig(LanguageModelConfig):
    valid_data: str | None = key(None, "Held-out token files. With null, `task.valid_fraction` is held out")
    vocab_size: int = key(50304, "How many ids there are. The default is GPT-2's 50,257, rounded up", 2, 2**24)
    dtype: str | None = key(
        None, "`uint16` or `uint32`, for files with no header. Null takes the smaller one that holds the vocabulary"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data:
            raise ConfigError("task=token_lm needs task.data: a file of token ids, or a folder of them.")
        if self.valid_data == "":
            raise ConfigError("task.valid_data is empty. Give a file of token ids, a folder of them, or null.")
        if self.dtype not in (None, *ID_TYPES):
            raise ConfigError(describe_unknown("task.dtype", self.dtype, ["null", *ID_TYPES]))


@register_task("token_lm", TokenLMConfig)
class TokenLM(LanguageModel):
    config: TokenLMConfig
    shuffles_without_memory = True

    def __init__(self, **settings: Any) -> None:
        self.config = TokenLMConfig(**settings)
        self.vocabulary = self.config.vocab_size

    def load_data(self) -> tuple[Samples, Samples]:
        if self.config.valid_data is None:
            samples = self._open("data", needed=2)
            numbers, held_out = range(len(samples)), self.config.held_out(len(samples))
            return Subset(samples, numbers[:-held_out]), Subset(samples, numbers[-held_out:])
        train, valid = self._open("data", needed=1), self._open("valid_data", needed=1)
        if shared := train.paths & valid.paths:
            raise ConfigError(f"{min(shared)} is in both task.data and task.valid_data. Keep the held-out files apart.")
        return train, valid

    def _open(self, name: str, needed: int) -> TokenSamples:
        config, path = self.config, getattr(self.config, name)
        samples = TokenSamples(path, config.context, config.vocab_size, config.dtype)
        if len(samples) < needed:
            raise ConfigError(
                f"task.{name} {path} has {len(samples)} samples of task.context={config.context} tokens, "
                f"and a run needs at least {needed}."
            )
        return samples
