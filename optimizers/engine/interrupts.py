"""Holds back Ctrl-C while weights are being written."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def uninterrupted(work: Callable[[], Result]) -> Result:
    """Ctrl-C takes effect when the work is done. A second one takes effect at once, in case it never is."""
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(handler):
        return work()
    held: list[tuple[Any, ...]] = []

    def hold(*arguments: Any) -> None:
        held.append(arguments)
        if len(held) > 1:
            held.clear()
            handler(*arguments)

    try:
        signal.signal(signal.SIGINT, hold)
        return work()
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
