"""The default task: predict the next byte of a text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from halfstep.errors import ConfigError
from halfstep.training.keys import key
from halfstep.training.tasks.base import Samples, register_task
from halfstep.training.tasks.language_model import LanguageModel, LanguageModelConfig
from halfstep.training.tasks.text import python_reference, read_text


@dataclass
class ByteLMConfig(LanguageModelConfig):
    encoding: str | None = key(None, "The encoding of the files, such as `cp1252` or `utf-16`. Null means UTF-8")


@register_task("byte_lm", ByteLMConfig)
class ByteLM(LanguageModel):
    config: ByteLMConfig

    def __init__(self, **settings: Any) -> None:
        self.config = ByteLMConfig(**settings)

    def load_data(self) -> tuple[Samples, Samples]:
        config = self.config
        text = python_reference() if config.data is None else read_text(config.data, config.encoding)
        needed = 2 * config.context + 1
        if len(text) < needed:
            raise ConfigError(
                f"task.data {config.data or '(the default text)'} has {len(text)} bytes of text, and task.context="
                f"{config.context} needs at least {needed}: one sample to train on and one to hold out."
            )
        # Views of the one buffer.
        samples = torch.frombuffer(text, dtype=torch.uint8).unfold(0, config.context + 1, config.context)
        held_out = config.held_out(len(samples))
        return samples[:-held_out], samples[-held_out:]
