"""A small GPT, over bytes or any other vocabulary."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(dim)
        self.attention_in = nn.Linear(dim, 3 * dim, bias=False)
        self.attention_out = nn.Linear(dim, dim)
        self.mlp_norm = nn.LayerNorm(dim)
        self.mlp_in = nn.Linear(dim, 4 * dim)
        self.mlp_out = nn.Linear(4 * dim, dim)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projected = self.attention_in(self.attention_norm(x))
        query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)))))


class ByteTransformer(nn.Module):
    """Pre-norm blocks with learned positions. The output layer shares the embedding's weights."""

    def __init__(self, layers: int, dim: int, heads: int, context: int, dropout: float, vocabulary: int = 256) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, dim)
        self.positions = nn.Parameter(torch.empty(context, dim))
        self.blocks = nn.ModuleList(Block(dim, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(dim)
        if not self.positions.is_meta:
            with torch.no_grad():
                for name, value in self._draw_weights():
                    self.get_parameter(name).copy_(value)

    def initial_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """For a model on the meta device: one at a time, the weights that the same seed gives a real one."""
        # Real modules draw weights of their own as they are built, which moves the generator on.
        for module in self.modules():
            if isinstance(module, nn.Embedding):
                nn.Embedding(module.num_embeddings, module.embedding_dim)
            elif isinstance(module, nn.Linear):
                nn.Linear(module.in_features, module.out_features, bias=module.bias is not None)
        yield from self._draw_weights()

    def _draw_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, param in self.named_parameters():
            if param.dim() == 1:
                yield name, torch.full(param.shape, 0.0 if name.endswith("bias") else 1.0)
            else:
                # As in GPT-2, the layers that add to the residual stream start smaller in a deeper model.
                std = 0.02 / math.sqrt(2 * len(self.blocks)) if name.endswith("_out.weight") else 0.02
                yield name, torch.empty(param.shape).normal_(std=std)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return F.linear(self.norm(x), self.embedding.weight)
