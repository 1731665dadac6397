"""Cuts a kernel's work items into pieces whose host tensors fit one bay of the staging area."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from halfstep.errors import ConfigError
from halfstep.ops.offload.staging import ALIGNMENT, BAYS


class Span(NamedTuple):
    """The items of one host tensor that some work items touch. `operand` is the caller's name for the tensor."""

    entry: int
    operand: Any
    start: int
    stop: int
    itemsize: int


@dataclass
class Piece:
    first: int
    stop: int
    entries: list[int] = field(default_factory=list)
    spans: list[tuple[Span, int]] = field(default_factory=list)  # each with its offset in the bay
    size: int = 0
    tables: dict[Any, Any] = field(default_factory=dict)  # for the caller to keep its own in

    def base(self, span: Span, offset: int, bay: int) -> int:
        """Where the whole tensor would start, so that a kernel finds each item by its usual index."""
        return bay + offset - span.start * span.itemsize


def cut(
    entries: Iterable[int], first_items: Sequence[int], spans_of: Callable[[int, int, int], list[Span]], room: int
) -> list[Piece]:
    """`spans_of(entry, first, stop)` counts the work items from the entry's own first."""
    pieces: list[Piece] = []
    for entry in entries:
        done, count = 0, first_items[entry + 1] - first_items[entry]
        while done < count:
            piece = pieces[-1] if pieces else None

            def end(stop: int, entry: int = entry, done: int = done, piece: Piece | None = piece) -> int:
                return _placed(spans_of(entry, done, stop), piece.size if piece else 0)[1]

            stop = done + bisect.bisect(range(done + 1, count + 1), room, key=end) if piece else done
            if piece is None or stop == done:
                if piece is not None and not piece.entries:
                    needed = BAYS * (end(done + 1) + ALIGNMENT) / 1e6
                    raise ConfigError(
                        f"offload_buffer_mb is too small for these formats. Make it at least {needed:.2f}."
                    )
                pieces.append(Piece(first_items[entry] + done, first_items[entry] + done))
                continue
            spans, piece.size = _placed(spans_of(entry, done, stop), piece.size)
            piece.spans += spans
            piece.entries.append(entry)
            piece.stop, done = first_items[entry] + stop, stop
    return pieces


def _placed(spans: list[Span], start: int) -> tuple[list[tuple[Span, int]], int]:
    """Each item is aligned as it would be in a tensor on the device, so a kernel takes the same path."""
    placed = []
    for span in spans:
        offset = start + (span.start * span.itemsize - start) % ALIGNMENT
        placed.append((span, offset))
        start = offset + (span.stop - span.start) * span.itemsize
    return placed, start
