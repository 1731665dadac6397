"""A loss scaler meets the optimizer only at `step()`, too late for updates made during backward.

So it announces its scale to the backward pass of the loss that it has scaled, for as long as that pass runs.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.optimizers.gradients.observers import takers
from halfstep.torch_compat import after_backward, current_backward


@dataclass(eq=False)
class Announcement:
    scaler: object
    divisor: Tensor | None  # None from a scaler that cannot work with released gradients
    backward: int | None = field(default_factory=current_backward)
    thread: int = field(default_factory=threading.get_ident)


# Only its backward pass holds an announcement, so that of a failed pass goes by itself.
_announced: weakref.WeakSet[Announcement] = weakref.WeakSet()
_lock = threading.Lock()


def announce_scale(scaled_loss: Tensor, scaler: object, divisor: Callable[[], Tensor | None]) -> None:
    def announce(_: Tensor) -> None:
        announcement = Announcement(scaler, divisor())
        with _lock:
            _announced.add(announcement)
        for mode in takers():  # one pass may reach several losses
            mode.look_again()
        # Queued twice, to come after FSDP2's own callback, which delivers the last gradients.
        after_backward(lambda: after_backward(lambda: _withdraw(announcement)))

    if scaled_loss.requires_grad and any(not mode.accumulates for mode in takers()):
        scaled_loss.register_hook(announce)


def announced_here(device: torch.device) -> Announcement | None:
    """To the backward pass that is calling.

    A reentrant checkpoint runs a pass of its own, on the outer one's thread or on that of another GPU.
    """
    with _lock:
        known = list(_announced)
    backward, thread = current_backward(), threading.get_ident()
    found = [each for each in known if each.backward == backward] or [each for each in known if each.thread == thread]
    found = found or ([] if device.type == "cpu" or backward is None else known)
    if len({id(each.scaler) for each in found}) > 1:
        raise ConfigError(
            "Two loss scalers have scaled this backward pass, so gradients='release' cannot tell which scale is its "
            "own. Use one scaler for all the optimizers that a loss reaches."
        )
    return found[0] if found else None


@functools.cache
def observe_grad_scaler() -> None:
    """Makes torch's GradScaler announce itself, so that it is refused before a scaled gradient is applied."""
    original = torch.amp.GradScaler.scale

    @functools.wraps(original)
    def scale(self: Any, outputs: Any) -> Any:
        scaled = original(self, outputs)
        for loss in scaled if isinstance(scaled, list | tuple) else [scaled]:
            if self.is_enabled() and isinstance(loss, Tensor):
                announce_scale(loss, self, lambda: None)
        return scaled

    torch.amp.GradScaler.scale = scale  # type: ignore[method-assign]


def _withdraw(announcement: Announcement) -> None:
    with _lock:
        _announced.discard(announcement)
