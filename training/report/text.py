"""The comparison in words: a table, what went wrong, and the verdict."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Callable, Iterator
from typing import Any

from halfstep.training.report.comparison import Comparison, Row, Spread

_NOTHING = "-"


def describe(comparison: Comparison) -> str:
    sections = (list(section(comparison)) for section in (_table, _problems, _verdicts))
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def label(comparison: Comparison, row: Row) -> str:
    """The settings that set the row apart, as they would be typed."""
    keys = [key for key in comparison.columns if key in row.settings]
    return " ".join(shlex.quote(f"{key}={spell(row.settings[key])}") for key in keys) or printable(row.runs[0].name)


def spell(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return printable(str(value))


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _table(comparison: Comparison) -> Iterator[str]:
    rows = comparison.rows
    columns: list[tuple[str, Callable[[str, int], str], list[str]]] = []

    def add(heading: str, cell: Callable[[Row], str], numeric: bool = True) -> None:
        cells = [printable(cell(row)) or _NOTHING for row in rows]
        columns.append((printable(heading), str.rjust if numeric else str.ljust, cells))

    add("#", lambda row: str(row.number))
    for key in comparison.columns:
        add(key, functools.partial(_setting, key), numeric=False)
    labels = {label(comparison, row) for row in rows}
    if len(labels) < len(rows) or not comparison.columns or not all(row.settings for row in rows):
        add("run", lambda row: row.runs[0].name + (", ..." if row.runs[1:] else ""), numeric=False)
    if any(len(row.runs) > 1 for row in rows):
        add("seeds", lambda row: str(len(row.runs)))
    add("status", lambda row: row.status, numeric=False)
    add("valid loss", lambda row: _spread(row.loss))
    add(f"vs {comparison.reference}", lambda row: "baseline" if row.baseline is row else _spread(row.gap, "+"))
    add("%", lambda row: "" if row.baseline is row else _number(row.gap_percent, 2, "+"))
    if len(comparison.baselines) > 1:
        add("vs #", lambda row: str(row.baseline.number) if row.baseline else "")
    add("bytes/param", lambda row: _number(row.mean("bytes_per_param"), 2))
    add("ms/step", lambda row: _number(row.mean("step_time_ms"), 1))
    add("skipped", lambda row: "" if row.status == "refused" else _number(row.mean("skipped"), 1).removesuffix(".0"))
    if len({row.backend for row in rows} - {""}) > 1:
        add("backend", lambda row: row.backend, numeric=False)

    padded = [
        [align(text, max(map(len, [heading, *cells]))) for text in [heading, *cells]]
        for heading, align, cells in columns
    ]
    for line in zip(*padded, strict=True):
        yield "  ".join(line).rstrip()


def _setting(key: str, row: Row) -> str:
    return spell(row.settings[key]) if key in row.settings else ""


def _problems(comparison: Comparison) -> Iterator[str]:
    places: dict[tuple[str, str], dict[int, list[str]]] = {}
    for row in comparison.rows:
        for run in row.runs:
            if not run.finished:
                problem = run.status, str(run.summary.get("reason") or "No reason was recorded.")
            elif not run.settings:
                problem = "not compared", "Cannot read the settings in .hydra/config.yaml."
            else:
                continue
            places.setdefault(problem, {}).setdefault(row.number, []).append(run.name)
    for (status, reason), by_row in places.items():
        where = ", ".join(f"#{number} (run {', '.join(names)})" for number, names in by_row.items())
        yield printable(f"{where} {status}: {' '.join(reason.split())}")


def _verdicts(comparison: Comparison) -> Iterator[str]:
    several = len(comparison.baselines) > 1
    if several:
        losses = {row: row.loss.mean for row in comparison.rows if row.loss and row.status == "finished"}
        if lowest := min(losses, key=losses.__getitem__, default=None):
            yield f"Lowest loss: #{lowest.number} {label(comparison, lowest)}, with {_spread(lowest.loss)}."
    for baseline in comparison.baselines:
        if several and sum(row.baseline is baseline for row in comparison.rows) == 1:
            continue  # as in a sweep of learning rates, where there is nothing to choose
        within = f"within {comparison.tolerance} of {comparison.reference} (#{baseline.number})"
        best = comparison.cheapest(baseline)
        if best is None:
            yield f"No setting finished every seed {within}."
            continue
        size, full = best.mean("bytes_per_param"), baseline.mean("bytes_per_param")
        cost = f"{_number(size, 2)} bytes per parameter"
        if best is not baseline:
            cost += f" instead of {_number(full, 2)}, loss {_spread(best.gap, '+')}"
        yield f"Cheapest {within}: #{best.number} {label(comparison, best)}, with {cost}."
    alone = [f"#{row.number}" for row in comparison.rows if row.finished and row.settings and row.baseline is None]
    if alone:
        yield (
            f"No finished fp32 run matches {', '.join(alone)}. Add one with precision=fp32 optimizer.moments=fp32, "
            "or choose another with --baseline RUN_DIR."
        )


def _spread(spread: Spread | None, sign: str = "") -> str:
    if spread is None:
        return ""
    return _number(spread.mean, 4, sign) + ("" if spread.std is None else f" ± {_number(spread.std, 4)}")


def _number(value: float | None, decimals: int, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{value:{sign}.{decimals}f}" if abs(value) < 1e6 else f"{value:{sign}.2e}"
