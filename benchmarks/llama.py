"""A Llama with random weights, in plain torch, and whole training steps of it on a GPU."""

from __future__ import annotations

import itertools
import re
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

_LOSS_TOKENS = 512  # at a time, because the logits of a whole batch would take gigabytes


class Size(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    vocabulary: int
    tied: bool


SIZES = {
    "1b": Size(16, 2048, 8192, 32, 8, 128256, tied=True),  # Llama 3.2 1B
    "8b": Size(32, 4096, 14336, 32, 8, 128256, tied=False),  # Llama 3 8B
    "tiny": Size(1, 128, 256, 4, 2, 512, tied=False),
}


class Layer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.head_width = size.width // size.heads
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(size.width, eps=1e-5) for _ in range(2))
        self.query, self.out = (nn.Linear(size.width, size.width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(size.width, size.key_heads * self.head_width, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(size.width, size.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(size.hidden, size.width, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            project(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        query, key = _rotated(query, angles), _rotated(key, angles)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    (first, second), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Llama(nn.Module):
    """Returns the loss of predicting each next token. With `recompute`, each layer keeps only its input."""

    def __init__(self, size: Size, recompute: bool) -> None:
        super().__init__()
        self.recompute, self.head_width = recompute, size.width // size.heads
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.layers = nn.ModuleList(Layer(size) for _ in range(size.layers))
        self.norm = nn.RMSNorm(size.width, eps=1e-5)
        self.head = None if size.tied else nn.Linear(size.width, size.vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x, targets = self.embedding(tokens[:, :-1]), tokens[:, 1:].flatten()
        rates = 500_000.0 ** (torch.arange(0, self.head_width, 2, device=x.device) / -self.head_width)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * rates
        for layer in self.layers:
            x = checkpoint(layer, x, angles, use_reentrant=False) if self.recompute else layer(x, angles)
        parts = zip(self.norm(x).flatten(0, 1).split(_LOSS_TOKENS), targets.split(_LOSS_TOKENS), strict=True)
        return sum(checkpoint(self._summed_loss, *part, use_reentrant=False) for part in parts) / len(targets)

    def _summed_loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, (self.head or self.embedding).weight).float(), targets, reduction="sum")


@torch.no_grad()
def llama(size: Size, recompute: bool = False) -> Llama:
    """On the GPU, in bf16, with the same weights each time. It never exists in another dtype."""
    with torch.device("meta"):
        model = Llama(size, recompute).bfloat16()
    torch.manual_seed(0)
    for param in model.to_empty(device="cuda").parameters():
        if param.dim() == 1:
            param.fill_(1)
        else:
            param.normal_(std=0.02)
    return model


def batches(count: int, rows: int, length: int, vocabulary: int) -> Tensor:
    """The words and signs of Python's own library, in shuffled rows. They repeat after about a million."""
    numbers: dict[bytes, int] = {}
    files = itertools.cycle(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    words = (word for file in files for word in re.findall(rb" ?\w+|\s+|.", file.read_bytes()))
    needed = itertools.islice(words, count * rows * (length + 1))
    tokens = torch.tensor([numbers.setdefault(word, len(numbers)) % vocabulary for word in needed]).view(-1, length + 1)
    order = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))
    return tokens[order].view(count, rows, -1).cuda()


def whole_step(model: nn.Module, optimizer: Any, batch: Tensor, clip: bool = False) -> Tensor:
    """Returns the loss. An fp32 model runs under bf16 autocast. `clip` is for optimizers that do not clip."""
    with torch.autocast("cuda", torch.bfloat16, enabled=next(model.parameters()).dtype == torch.float32):
        loss = model(batch)
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def seconds_for_each(action: Callable[[int], object], numbers: range) -> float:
    """The mean over calls in a row, so the host may run ahead. It waits for the work of every stream."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for number in numbers:
        action(number)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / len(numbers)
