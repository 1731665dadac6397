"""Compiles a model and checkpoints its activations. Only `forward` methods change, so no parameter is renamed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from halfstep.errors import ConfigError
from halfstep.training.settings.config import CommonConfig


def set_up_execution(
    model: nn.Module, layers: list[nn.Module], config: CommonConfig, device: torch.device, sharded: bool
) -> list[str]:
    """Compiles and checkpoints as `config` asks, and returns notes on that for the log."""
    notes = []
    if device.type == "xla" and (config.compile or config.checkpoint_activations):
        raise ConfigError(
            "XLA compiles the whole step by itself, and would merge a recomputed layer with the first. "
            "Drop common.compile and common.checkpoint_activations."
        )
    if config.checkpoint_activations and not layers:
        raise ConfigError(
            "common.checkpoint_activations recomputes the members of the model's ModuleLists, and this "
            f"{type(model).__name__} has none. Define layers(model) in the task to name the modules to recompute."
        )
    if config.compile:
        torch.compiler.reset()  # or the jobs of a sweep would add up to the limit on recompiling
        # Gathering shards and recomputing both happen around a layer, and stay outside its graph.
        by_layer = bool(layers) and (sharded or config.checkpoint_activations)
        for unit in layers if by_layer else [model]:
            unit.forward = torch.compile(unit.forward)
        notes.append(f"compiling each of {len(layers)} layers" if by_layer else "compiling the model")
    if config.checkpoint_activations:
        for layer in layers:
            layer.forward = _recomputed(layer, layer.forward)
        notes.append(f"recomputing the activations of {len(layers)} layers")
    return notes


def _recomputed(layer: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    def contexts() -> tuple[Any, Any]:
        return nullcontext(), _statistics_restored(layer)

    @functools.wraps(forward)
    def recomputed_forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, context_fn=contexts, **kwargs)

    return recomputed_forward


@contextmanager
def _statistics_restored(layer: nn.Module) -> Iterator[None]:
    """Restores the running statistics after recomputing, or a batch norm would count each batch twice."""
    norms = (module for module in layer.modules() if getattr(module, "running_var", None) is not None)
    before = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers(recurse=False)]
    try:
        yield
    finally:
        for buffer, value in before:
            buffer.data.copy_(value)  # through .data, or autograd would take it for a change to a saved tensor
