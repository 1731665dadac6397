"""What is raised, or warned about, when a kernel cannot run."""

from __future__ import annotations

import warnings

_warned: set[str] = set()


class KernelError(RuntimeError):
    """A kernel cannot be built, cannot take these tensors, or failed its self-check."""


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
