"""What the built-in tasks share: a transformer that predicts the next token."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn import functional as F

from halfstep.errors import ConfigError
from halfstep.training.keys import check_ranges, key
from halfstep.training.tasks.base import Task, TaskConfig
from halfstep.training.tasks.transformer import ByteTransformer


@dataclass
class LanguageModelConfig(TaskConfig):
    data: str | None = key(
        None,
        "A file or a folder of files: text for `byte_lm`, token ids for `token_lm`. "
        "With null, `byte_lm` reads the language reference that ships with Python",
    )
    valid_fraction: float = key(0.05, "The share of the data that is held out, from its end")
    layers: int = key(4, "Transformer blocks", 1, 2**12)
    dim: int = key(128, "The model's width", 1, 2**16)
    heads: int = key(4, "Attention heads. They must divide `task.dim`", 1)
    context: int = key(64, "Bytes or tokens in one sample", 1, 2**24)
    dropout: float = key(0.0, "The share of each block's output that is dropped in training")

    def __post_init__(self) -> None:
        check_ranges("task", self)
        if self.data == "":
            raise ConfigError("task.data is empty. Give a file or a folder of them, or null for the default.")
        if self.dim % self.heads:
            raise ConfigError(f"task.dim ({self.dim}) must be a multiple of task.heads ({self.heads}).")
        if not 0 < self.valid_fraction < 1:
            raise ConfigError(f"task.valid_fraction must be above 0 and below 1, not {self.valid_fraction}.")
        if not 0 <= self.dropout < 1:
            raise ConfigError(f"task.dropout must be at least 0 and below 1, not {self.dropout}.")

    def held_out(self, samples: int) -> int:
        return min(max(round(samples * self.valid_fraction), 1), samples - 1)


class LanguageModel(Task):
    """A sample is `context + 1` ids. Its last one is only a target, so it is also the next sample's first input."""

    model_keys = ("heads",)
    config: LanguageModelConfig
    vocabulary = 256

    def build_model(self) -> torch.nn.Module:
        config = self.config
        return ByteTransformer(config.layers, config.dim, config.heads, config.context, config.dropout, self.vocabulary)

    def initial_weights(self, model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        assert isinstance(model, ByteTransformer)
        return model.initial_weights()

    def collate(self, samples: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(samples).long()

    def loss(self, model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
        logits = model(batch[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())
