"""Lays an optimizer's memory over a traced backward pass, and finds the moment at which their sum is largest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from halfstep.integrations.planning.tracing import Stretch
from halfstep.optimizers.gradients.accounting import MemoryUse


class Moving(NamedTuple):
    """The parts of the memory that change during a step."""

    gradients: int
    activations: int
    scratch: int


def parts_at_peak(
    model: nn.Module, use: MemoryUse, stretches: Sequence[Stretch], accumulate: bool, ranks: int
) -> dict[str, int]:
    """The bytes on one of `ranks` devices, by purpose. `use` is that of the whole model."""
    return {
        "weights": sum(param.nbytes for param in model.parameters()) // ranks
        + sum(buffer.nbytes for buffer in model.buffers()),
        "state": use.state // ranks,
        **max(_moments(use, stretches, accumulate, ranks), key=sum)._asdict(),
        "staging": use.staging,
        "gathered": _gathered(model) if ranks > 1 else 0,
    }


def _moments(use: MemoryUse, stretches: Sequence[Stretch], accumulate: bool, ranks: int) -> Iterator[Moving]:
    # `.grad` fills up during the first batch. Sums and 8-bit buffers are there from the start.
    lasting = use.gradients if accumulate or use.bucket else 0
    waiting = 0
    for peak, last, gradient in stretches:
        yield Moving((lasting + waiting) // ranks + gradient, peak - gradient, 0)
        if use.bucket and waiting + gradient >= use.bucket:
            yield Moving((lasting + waiting) // ranks + gradient, last - gradient, use.scratch)
            waiting = 0
        elif use.bucket or not accumulate:
            waiting += gradient
    yield Moving((use.gradients + (waiting if use.bucket else 0)) // ranks, 0, use.scratch)


def _gathered(model: nn.Module) -> int:
    """FSDP2's whole copies, if each layer is sharded by itself and the rest with the model.

    The rest stays gathered, and its gradients wait for the end of backward, when they are copied to be reduced.
    Meanwhile a layer has its weights, the next one's, its gradients and the last one's on their way.
    """
    layers = list(_layers(model))
    in_layers = {param for layer in layers for param in layer.parameters()}
    rest = sum(param.nbytes for param in model.parameters() if param not in in_layers)
    largest = max((sum(param.nbytes for param in layer.parameters()) for layer in layers), default=0)
    return 2 * rest + 4 * largest


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if isinstance(module, (nn.ModuleList, nn.Sequential)) else _layers(child)
