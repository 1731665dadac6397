"""The comparison as CSV, one line for each row of the table, with nothing rounded."""

from __future__ import annotations

import csv
import re
from pathlib import Path
from typing import Any

from halfstep.training.report.comparison import Comparison, Row

# A spreadsheet may split on semicolons or tabs instead of commas, and then it ignores our quotes too.
_BEFORE_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[=+\-@])|^(?=[\t\r])""")


def write_csv(comparison: Comparison, path: Path) -> None:
    records = [_record(comparison, row) for row in comparison.rows]
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        lines = [list(records[0]), *(list(record.values()) for record in records)]
        csv.writer(stream).writerows(map(_cell, line) for line in lines)


def _record(comparison: Comparison, row: Row) -> dict[str, Any]:
    loss, gap = row.loss, row.gap
    best = comparison.best_baseline(row)
    behind = row.gap_to(best)
    reasons = dict.fromkeys(str(run.summary["reason"]) for run in row.runs if run.summary.get("reason"))
    return {
        "row": row.number,
        **{key: _setting(row, key) for key in comparison.columns},
        "status": row.status,
        "seeds": len(row.runs),
        "finished": len(row.finished),
        "valid_loss": loss and loss.mean,
        "valid_loss_std": loss and loss.std,
        "baseline_row": row.baseline and row.baseline.number,
        "gap": gap and gap.mean,
        "gap_std": gap and gap.std,
        "gap_percent": row.gap_percent,
        "within_tolerance": row.keeps_up(comparison.tolerance),
        "cheapest": row.baseline and comparison.cheapest(row.baseline) is row,
        **{key: row.mean(key) for key in ("bytes_per_param", "step_time_ms", "skipped", "updates")},
        "backend": row.backend,
        "runs": "; ".join(run.name for run in row.runs),
        "reason": " ".join(" ".join(reasons).split()),
        "valid_loss_averaged": row.mean("valid_loss_averaged"),
        "borderline": row.baseline and row.is_borderline(comparison.tolerance),
        "best_baseline_row": best and best.number,
        "gap_to_best": behind and behind.mean,
        "gap_to_best_std": behind and behind.std,
    }


def _setting(row: Row, key: str) -> Any:
    value = row.settings.get(key, "")
    return "null" if value is None else value


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. The apostrophe keeps it text."""
    if isinstance(value, bool):
        return str(value).lower()
    return _BEFORE_FORMULA.sub(r"\1'", value) if isinstance(value, str) else value
