"""A loss scaler meets the optimizer only at `step()`, too late for updates made during backward.

So it announces its scale to the backward pass of the loss that it has scaled, for as long as that pass runs.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.torch_compat import after_backward, current_backward, never_compiled


@dataclass(eq=False)
class _Announcement:
    scaler: object
    divisor: Callable[[], Tensor]
    backward: int | None = field(default_factory=current_backward)
    thread: int = field(default_factory=threading.get_ident)


# Only its backward pass holds an announcement, so that of a failed pass goes by itself.
_announced: weakref.WeakSet[_Announcement] = weakref.WeakSet()
_lock = threading.Lock()


@never_compiled
def announce_scale(scaled_loss: Tensor, scaler: object, divisor: Callable[[], Tensor]) -> None:
    def announce(_: Tensor) -> None:
        announcement = _Announcement(scaler, divisor)
        with _lock:
            _announced.add(announcement)
        # Queued twice, to come after FSDP2's own callback, which delivers the last gradients.
        after_backward(lambda: after_backward(lambda: _withdraw(announcement)))

    if scaled_loss.requires_grad:
        scaled_loss.register_hook(announce)


def announced_scale(device: torch.device) -> Tensor | None:
    """The scale of the backward pass that is calling.

    A reentrant checkpoint runs a pass of its own, on the outer one's thread or on that of another GPU.
    """
    with _lock:
        known = list(_announced)
    backward = current_backward()
    found = [each for each in known if each.backward == backward]
    found = found or [each for each in known if each.thread == threading.get_ident()]
    found = found or ([] if device.type == "cpu" or backward is None else known)
    if len({id(each.scaler) for each in found}) > 1:
        raise ConfigError(
            "Two loss scalers have scaled this backward pass, so gradients='release' cannot tell which scale is its "
            "own. Use one scaler for all the optimizers that a loss reaches."
        )
    return found[0].divisor() if found else None


def _withdraw(announcement: _Announcement) -> None:
    with _lock:
        _announced.discard(announcement)
