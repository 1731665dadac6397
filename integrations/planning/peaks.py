"""Lays an optimizer's memory over a traced backward pass, and finds the moment at which their sum is largest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from halfstep.integrations.planning.tracing import Stretch
from halfstep.integrations.streaming.units import find_layers, separable
from halfstep.optimizers.gradients.accounting import MemoryUse
from halfstep.optimizers.gradients.hooks import WORKER_BACKLOG


class Moving(NamedTuple):
    """The parts of the memory that change during a step."""

    gradients: int
    activations: int
    logits: int = 0
    scratch: int = 0
    gathered: int = 0


class Layout:
    """The bytes of a model's weights as FSDP2 holds them: each layer by itself, and the rest with the root."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = [list(layer.parameters()) for layer in separable(model, find_layers(model))]
        in_layers = {param for layer in self.layers for param in layer}
        self.root = [param for param in model.parameters() if param not in in_layers]
        self.weights = _size(model.parameters())
        self.buffers = _size(model.buffers())
        self.largest_tensor = max(param.nbytes for param in model.parameters())
        self.largest_layer = max(map(_size, self.layers), default=0)
        self.two_layers = sum(sorted(map(_size, self.layers))[-2:])
        self.two_gradients = sum(sorted(_size(_trained(layer)) for layer in self.layers)[-2:])


def resident_parts(
    layout: Layout, use: MemoryUse, stretches: Sequence[Stretch], accumulate: bool, ranks: int
) -> dict[str, int]:
    """The bytes on one of `ranks` GPUs, by purpose. `use` is that of the whole model."""
    peak = max(_resident_moments(use, stretches, accumulate, ranks), key=sum)
    if ranks > 1:
        # The root stays gathered, and its gradients wait for the end of backward. Meanwhile a layer has its weights,
        # the next one's, its gradients and the last one's on their way.
        peak = peak._replace(gathered=2 * _size(layout.root) + 4 * layout.largest_layer)
    weights = layout.weights // ranks + layout.buffers
    return {"weights": weights, "state": use.state // ranks, **peak._asdict(), "staging": use.staging}


def streamed_parts(layout: Layout, stretches: Sequence[Stretch], ranks: int) -> dict[str, int]:
    """The same under `stream_weights`, where the optimizer has nothing on the GPU."""
    peak = max((_streamed_moment(layout, stretch, ranks) for stretch in stretches), key=sum)
    return {"weights": layout.buffers, "state": 0, **peak._asdict(), "staging": 0}


def streamed_host_bytes(layout: Layout, use: MemoryUse, ranks: int) -> int:
    """What one rank holds on the host, up to and including saving, which widens one tensor at a time."""
    in_flight = 0
    if use.bucket:
        layers = list(map(_pinned, layout.layers))
        # Beside the queue, one layer's gradients are being copied, and another's are being used.
        in_flight = _pinned(layout.root) + sum(layers) // WORKER_BACKLOG + 2 * max(layers) + use.bucket
    lasting = layout.weights + use.state + use.gradients
    return (lasting + in_flight + use.scratch + 2 * layout.largest_tensor) // ranks


def _resident_moments(use: MemoryUse, stretches: Sequence[Stretch], accumulate: bool, ranks: int) -> Iterator[Moving]:
    # `.grad` fills up during the first batch. Sums and 8-bit buffers are there from the start.
    lasting = use.gradients if accumulate or use.bucket else 0
    waiting = 0
    for stretch in stretches:
        earlier = (lasting + waiting) // ranks
        yield Moving(earlier + stretch.gradients_at_peak, stretch.activations, stretch.logits)
        if use.bucket and waiting + stretch.gradient >= use.bucket:
            yield Moving(earlier + stretch.gradient, stretch.last - stretch.gradient, scratch=use.scratch)
            waiting = 0
        elif use.bucket or not accumulate:
            waiting += stretch.gradient
    yield Moving((use.gradients + (waiting if use.bucket else 0)) // ranks, 0, scratch=use.scratch)


def _streamed_moment(layout: Layout, stretch: Stretch, ranks: int) -> Moving:
    root = _size(layout.root)
    # Fetching a weight takes a second copy of it for a moment, and with several ranks one of the whole unit.
    fetching = root if ranks > 1 else max((param.nbytes for param in layout.root), default=0)
    gradients = max(_size(_trained(layout.root)), fetching, stretch.gradients_at_peak)
    if stretch.logits:  # no layer is on the GPU then
        return Moving(gradients, stretch.activations, stretch.logits, gathered=root)
    in_layers = max(layout.two_gradients, layout.largest_layer)
    return Moving(gradients + in_layers, stretch.activations, gathered=root + layout.two_layers)


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _trained(params: Iterable[Tensor]) -> list[Tensor]:
    return [param for param in params if param.requires_grad]


def _pinned(params: Iterable[Tensor]) -> int:
    """The size of their gradients in torch's pinned memory, which rounds each up to a power of two."""
    return sum(1 << (param.nbytes - 1).bit_length() for param in _trained(params))
