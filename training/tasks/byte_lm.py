"""The built-in task: predict the next byte of a text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F

from halfstep.errors import ConfigError
from halfstep.training.config import require_at_least
from halfstep.training.tasks.base import Samples, Task, TaskConfig, register_task
from halfstep.training.tasks.text import python_reference, read_text
from halfstep.training.tasks.transformer import ByteTransformer


@dataclass
class ByteLMConfig(TaskConfig):
    data: str | None = None
    encoding: str | None = None
    valid_fraction: float = 0.05
    layers: int = 4
    dim: int = 128
    heads: int = 4
    context: int = 64
    dropout: float = 0.0

    def __post_init__(self) -> None:
        require_at_least(1, "task", layers=self.layers, dim=self.dim, heads=self.heads, context=self.context)
        if self.data == "":
            raise ConfigError("task.data is empty. Give a text file or a folder of them, or null for the default.")
        if self.dim % self.heads:
            raise ConfigError(f"task.dim ({self.dim}) must be a multiple of task.heads ({self.heads}).")
        if not 0 < self.valid_fraction < 1:
            raise ConfigError(f"task.valid_fraction must be above 0 and below 1, not {self.valid_fraction}.")
        if not 0 <= self.dropout < 1:
            raise ConfigError(f"task.dropout must be at least 0 and below 1, not {self.dropout}.")


@register_task("byte_lm", ByteLMConfig)
class ByteLM(Task):
    model_keys = ("heads",)

    def __init__(self, **settings: Any) -> None:
        self.config = ByteLMConfig(**settings)

    def build_model(self) -> torch.nn.Module:
        config = self.config
        return ByteTransformer(config.layers, config.dim, config.heads, config.context, config.dropout)

    def load_data(self) -> tuple[Samples, Samples]:
        config = self.config
        text = python_reference() if config.data is None else read_text(config.data, config.encoding)
        needed = 2 * config.context + 1
        if len(text) < needed:
            raise ConfigError(
                f"task.data {config.data or '(the default text)'} has {len(text)} bytes of text, and task.context="
                f"{config.context} needs at least {needed}: one sample to train on and one to hold out."
            )
        # Views of the one buffer. A sample's last byte is only a target, so it is also the next one's first input.
        samples = torch.frombuffer(text, dtype=torch.uint8).unfold(0, config.context + 1, config.context)
        held_out = min(max(round(len(samples) * config.valid_fraction), 1), len(samples) - 1)
        return samples[:-held_out], samples[-held_out:]

    def collate(self, samples: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(samples).long()

    def loss(self, model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
        logits = model(batch[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())
