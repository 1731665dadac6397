"""Lets `resize_token_embeddings` keep the low bits, and the optimizer go on, before and after training."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from halfstep.optimizers.common.parameters import parameters_of


def resize_heads_in_place(model: nn.Module) -> None:
    """transformers resizes the embedding's own parameter, but makes a new output layer, which has no low bits."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and type(part.get_output_embeddings()) is nn.Linear:
            vars(part).setdefault("resize_token_embeddings", functools.partial(_resize, part))


def _resize(model: Any, *arguments: Any, **keywords: Any) -> nn.Module:
    old = model.get_output_embeddings()
    embeddings = type(model).resize_token_embeddings(model, *arguments, **keywords)
    new = model.get_output_embeddings()
    if type(old) is type(new) is nn.Linear:
        for name, param in old.named_parameters():
            param.data = new.get_parameter(name).data
        old.out_features = new.out_features
        model.set_output_embeddings(old)
    return embeddings


def shapes_in(optimizer: Any) -> dict[int, tuple[int, ...]]:
    return {id(param): param.shape for param in parameters_of(optimizer.param_groups)}


def forget_resized(optimizer: Any, shapes: dict[int, tuple[int, ...]]) -> None:
    """Parameters that no longer have these `shapes` start with new moments."""
    for param in parameters_of(optimizer.param_groups):
        if shapes.get(id(param), param.shape) != param.shape:
            optimizer.state.pop(param, None)
