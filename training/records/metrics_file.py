"""Reads metrics.jsonl, which a killed run may leave with half a line, and an editor with blank ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from halfstep.integrations.saving.reading import parse_json

METRICS = "metrics.jsonl"
_LINE_ENDS = (b"\n", b"\r")


def parse_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = parse_json(line)
    except ValueError:
        return None
    step = row.get("step")
    return row if isinstance(step, (int, float)) and 1 <= step < 2**63 else None


def read_rows(path: Path) -> tuple[list[dict[str, Any]], list[int]]:
    """The rows, and the numbers of the lines that are neither a row, nor blank, nor cut off at the end."""
    rows, unreadable = [], []
    with path.open("rb") as stream:
        for number, line in enumerate(_lines(stream), start=1):
            if (row := parse_row(line)) is not None:
                rows.append(row)
            elif line.endswith(_LINE_ENDS) and line.decode("utf-8-sig", "replace").strip():
                unreadable.append(number)
    return rows, unreadable


def drop_rows_after(path: Path, steps: int) -> None:
    """Cuts off the steps, or half a line, that a killed run logged after its checkpoint. They will run again."""
    path.touch()
    with path.open("rb+") as stream:
        kept, last = 0, b"\n"
        for line in _lines(stream) if steps else ():
            row = parse_row(line)
            if row["step"] > steps if row else not line.endswith(_LINE_ENDS):
                break
            kept, last = kept + len(line), line
        stream.seek(kept)
        stream.truncate()
        if not last.endswith(_LINE_ENDS):
            stream.write(b"\n")


def _lines(stream: Iterable[bytes]) -> Iterator[bytes]:
    return (line for chunk in stream for line in chunk.splitlines(keepends=True))
