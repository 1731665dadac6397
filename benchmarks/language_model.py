"""A GPT of any size with random weights, for benchmarks of whole training steps."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from halfstep.training.tasks.transformer import Block


class Size(NamedTuple):
    layers: int
    width: int
    vocabulary: int
    context: int = 1024


# The vocabulary is padded to a multiple of 64, as is usual, or a GPU would spend its time in the last product.
GPT2_SMALL = Size(layers=12, width=768, vocabulary=50304)


class LanguageModel(nn.Module):
    """Returns the loss of predicting each next token. The output layer shares the embedding's weights."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Parameter(torch.empty(size.context, size.width))
        self.blocks = nn.Sequential(*(Block(size.width, size.width // 64, dropout=0.0) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.blocks(self.embedding(tokens[:, :-1]) + self.positions[: tokens.shape[1] - 1])
        logits = F.linear(self.norm(hidden), self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


@torch.no_grad()
def language_model(size: Size, dtype: torch.dtype, device: torch.device) -> LanguageModel:
    """It never exists in another dtype, so building it adds nothing to a peak."""
    with torch.device("meta"):
        model = LanguageModel(size).to(dtype)
    model.to_empty(device=device)
    row = 0.02 * torch.randn(1_000_003, device=device, generator=torch.Generator(device).manual_seed(0))
    for name, param in model.named_parameters():
        if param.dim() == 1:
            param.fill_(name.endswith("norm.weight"))
            continue
        for piece in param.view(-1).split(len(row)):  # far quicker than drawing every value
            piece.copy_(row[: len(piece)])
    return model
