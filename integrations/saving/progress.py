"""Progress bars for saving and exporting. One appears only once its work has taken a few seconds."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

_STYLE: dict[str, Any] = {"delay": 3, "leave": False, "mininterval": 1}


def with_progress(items: Collection[T], description: str, unit: str = "tensor") -> Iterable[T]:
    return tqdm(items, description, unit=unit, **_STYLE)


def counting_writes(stream: Any, description: str, total: int) -> Any:
    """A context that gives the stream, with a bar for the bytes that are written to it."""
    return tqdm.wrapattr(stream, "write", total, desc=description, **_STYLE)
