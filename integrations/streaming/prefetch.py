"""Copies the next layer to the GPU while this one computes. FSDP2 does that itself only for several ranks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from halfstep.integrations.streaming.passes import before_backward_of
from halfstep.torch_compat import after_backward, current_backward, never_compiled


class Prefetcher:
    """Expects the layers in the order of the last forward pass, and in reverse during backward.

    A wrong guess costs only time, because FSDP2 fetches whatever a layer lacks when it is called.
    """

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module]) -> None:
        self._stream = torch.cuda.Stream()
        self._expected = list(layers)
        self._called: list[nn.Module] | None = None  # None outside the model's forward pass
        self._ahead: Any = None  # the layer that was fetched, and has not yet begun
        self._backward: int | None = None
        model.register_forward_pre_hook(self._begin_forward)
        model.register_forward_hook(self._end_forward, always_call=True)
        for layer in layers:
            layer.register_forward_pre_hook(self._before_layer, prepend=True)
            layer.register_forward_hook(self._after_layer)

    @never_compiled
    def _begin_forward(self, *_: Any) -> None:
        self._drop_unused()
        self._called = []
        self._fetch(self._expected[0])

    @never_compiled
    def _before_layer(self, layer: nn.Module, _: Any) -> None:
        if self._called is not None:
            self._called.append(layer)
            place = len(self._called)
            self._advance(layer, self._expected[place] if place < len(self._expected) else None)
        elif layer is self._ahead:  # it is recomputed before its own backward pass begins
            self._advance(layer, None)

    @never_compiled
    def _after_layer(self, layer: nn.Module, _: Any, output: Any) -> None:
        if self._called is None:
            return
        before = self._called[-2] if len(self._called) > 1 else None
        before_backward_of(output, functools.partial(self._before_backward, layer, before))

    @never_compiled
    def _end_forward(self, *_: Any) -> None:
        self._expected = self._called or self._expected
        self._called = None
        self._drop_unused()

    def _before_backward(self, layer: nn.Module, before: nn.Module | None) -> None:
        if self._backward != current_backward():
            self._backward = current_backward()
            after_backward(self._drop_unused)
        self._advance(layer, before)

    def _advance(self, layer: nn.Module, following: nn.Module | None) -> None:
        if layer is self._ahead:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._ahead = None
        self._drop_unused()
        if following is not None and following is not layer:
            self._fetch(following)

    def _fetch(self, layer: Any) -> None:
        # Earlier layers have given their memory back to this stream, and the GPU may still be reading it.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            layer.unshard()
        self._ahead = layer

    def _drop_unused(self) -> None:
        """A copy that stayed on the GPU would be used again after the step has changed the weights."""
        if self._ahead is not None:
            self._stream.synchronize()
            self._ahead.reshard()
            self._ahead = None
