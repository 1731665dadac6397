"""Lets a cast layer take inputs of another float dtype."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

# These fail on an input whose dtype is not their weight's, so casting it there changes nothing that worked. Casting the
# whole batch would also round labels, advantages and timestamps.
STRICT_LAYERS = (
    *(nn.Linear, nn.Bilinear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase, nn.PReLU),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.LayerNorm, nn.GroupNorm),
)


def cast_inputs_of(layer: nn.Module) -> None:
    if mark_once(layer, "_halfstep_casts_inputs"):
        layer.register_forward_pre_hook(cast_inputs)


def mark_once(layer: nn.Module, mark: str) -> bool:
    """Marks the layer, and returns whether the mark is new. A second cast must not add its hooks again."""
    is_new = mark not in vars(layer)
    vars(layer)[mark] = True
    return is_new


def like_weights(value: Any, layer: nn.Module) -> Any:
    """Casts a float input to the layer's dtype. That is looked up at each call, so `model.float()` is followed."""
    if isinstance(value, Tensor) and value.is_floating_point() and not torch.is_autocast_enabled(value.device.type):
        return value.to(next(layer.parameters()).dtype)
    return value._replace(data=like_weights(value.data, layer)) if isinstance(value, PackedSequence) else value


def cast_inputs(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(like_weights(value, layer) for value in inputs)
