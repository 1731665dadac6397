"""The comparison in words: a table, what went wrong, and the verdict."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Callable, Iterator
from typing import Any

from halfstep.training.report.comparison import Comparison, Row, Spread
from halfstep.training.report.runs import CHANGED, RecordedRun

_NOTHING = "-"


def describe(comparison: Comparison) -> str:
    sections = (list(section(comparison)) for section in (_table, _problems, _verdicts))
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def label(comparison: Comparison, row: Row) -> str:
    """The settings that set the row apart, as they would be typed."""
    keys = [key for key in comparison.columns if key in row.settings and key != CHANGED]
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
    if any(row.mean("valid_loss_averaged") is not None for row in rows):
        add("averaged", lambda row: _number(row.mean("valid_loss_averaged"), 4))
    add(f"vs {comparison.reference}", lambda row: "baseline" if row.baseline is row else _spread(row.gap, "+"))
    add("%", lambda row: "" if row.baseline is row else _number(row.gap_percent, 2, "+"))
    if len(comparison.baselines) > 1:
        add("vs #", lambda row: str(row.baseline.number) if row.baseline else "")
    if comparison.has_rival_baselines:
        add(
            "vs best",
            lambda row: "best" if (best := comparison.best_baseline(row)) is row else _spread(row.gap_to(best), "+"),
        )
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
    if key not in row.settings:
        return ""
    return "yes" if key == CHANGED else spell(row.settings[key])


def _problems(comparison: Comparison) -> Iterator[str]:
    places: dict[tuple[str, str], dict[int, list[str]]] = {}
    for row in comparison.rows:
        for run in row.runs:
            for problem in _problems_of(run):
                places.setdefault(problem, {}).setdefault(row.number, []).append(run.name)
    for (status, reason), by_row in places.items():
        where = ", ".join(f"#{number} (run {', '.join(names)})" for number, names in by_row.items())
        yield printable(f"{where} {status}: {' '.join(reason.split())}")


def _problems_of(run: RecordedRun) -> Iterator[tuple[str, str]]:
    if not run.finished:
        yield run.status, str(run.summary.get("reason") or "No reason was recorded.")
    elif not run.settings:
        yield "not compared", "Cannot read the settings in .hydra/config.yaml."
    if CHANGED in run.settings:
        yield "resumed with other settings", f"{run.settings[CHANGED]}."
    if lines := run.unreadable_lines():
        yield "damaged", f"Lines of metrics.jsonl that cannot be read are left out: {len(lines)}, from line {lines[0]}."


def _lowest_losses(comparison: Comparison) -> Iterator[str]:
    """One for each task, because the losses of different tasks or data say nothing about each other."""
    tasks: dict[Any, dict[Row, float]] = {}
    for row in comparison.rows:
        if row.loss and row.status == "finished" and row.settings:
            tasks.setdefault(row.task, {})[row] = row.loss.mean
    for losses in tasks.values():
        if len(losses) > 1:
            lowest = min(losses, key=losses.__getitem__)
            among = f" among {', '.join(f'#{row.number}' for row in losses)}" if len(tasks) > 1 else ""
            yield f"Lowest loss{among}: #{lowest.number} {label(comparison, lowest)}, with {_spread(lowest.loss)}."


def _verdicts(comparison: Comparison) -> Iterator[str]:
    several = len(comparison.baselines) > 1
    if several:
        yield from _lowest_losses(comparison)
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
        yield from _doubts(comparison, baseline, best)
    alone = [f"#{row.number}" for row in comparison.rows if row.finished and row.settings and row.baseline is None]
    if alone and comparison.reference != "fp32":
        yield f"Not compared, because the baseline has another task or other data: {', '.join(alone)}."
    elif alone:
        yield (
            f"No finished fp32 run matches {', '.join(alone)}. Add one with precision=fp32 optimizer.moments=fp32, "
            "or choose another with --baseline RUN_DIR."
        )


def _doubts(comparison: Comparison, baseline: Row, cheapest: Row) -> Iterator[str]:
    if cheapest.is_borderline(comparison.tolerance):
        limit = _number(comparison.tolerance.nats(cheapest.baseline_loss or 0), 4, "+")
        yield f"  Its error bar reaches the tolerance, which is {limit}, so it may not keep up. Add seeds to find out."
        if safe := comparison.cheapest(baseline, clearly=True):
            size = _number(safe.mean("bytes_per_param"), 2)
            yield f"  Clearly within it: #{safe.number} {label(comparison, safe)}, with {size} bytes per parameter."
    elif cheapest is not baseline and cheapest.gap and cheapest.gap.std is None:
        yield "  With fewer than two paired seeds it has no error bar. Add some with common.seed=1,2,3."
    best = comparison.best_baseline(baseline)
    if best and best is not baseline:
        yield f"  Its loss is {_spread(cheapest.gap_to(best), '+')} from that of the best baseline, #{best.number}."


def _spread(spread: Spread | None, sign: str = "") -> str:
    if spread is None:
        return ""
    return _number(spread.mean, 4, sign) + ("" if spread.std is None else f" ± {_number(spread.std, 4)}")


def _number(value: float | None, decimals: int, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{value:{sign}.{decimals}f}" if abs(value) < 1e6 else f"{value:{sign}.2e}"
