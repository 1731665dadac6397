"""Groups runs by seed, pairs each setting with its fp32 baseline, and picks the cheapest that keeps up."""

from __future__ import annotations

import functools
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from halfstep.training.report.runs import RecordedRun, ReportError, Settings
from halfstep.training.settings.dotted import GROUPS_PREFIX

_MOMENT_DTYPES = ("optimizer.momentum_dtype", "optimizer.variance_dtype")
# How numbers are stored and computed, as opposed to what is trained.
_PRECISION_GROUPS = ("precision", "scaler")
_PRECISION_KEYS = {
    *_MOMENT_DTYPES,
    "comm.dtype",
    "optimization.exact_accumulation",
    "optimization.master_weights",
    "optimizer.backend",
    "optimizer.compensation_buffer_dtype",
    "optimizer.ema_storage",
    "optimizer.fp16_adam_stats",
    "optimizer.gradients",
    "optimizer.matmul_dtype",
    "optimizer.moments",
    "optimizer.offload",
    "optimizer.offload_buffer_mb",
    "optimizer.rounding",
    "optimizer.second_moment",
    "optimizer.use_kahan_summation",
    "optimizer.use_old_adam",
    "optimizer.weights",
}
# Models that differ only in these still answer the same question, so their losses can be ranked.
_MODEL_KEYS = {"task.layers", "task.dim", "task.heads", "task.dropout"}
_DATA_KEYS = ("task", "task.data", "task.valid_data")


@dataclass(frozen=True)
class Spread:
    mean: float
    std: float | None  # of the sample, so there is none for one run

    @staticmethod
    def of(values: Sequence[float]) -> Spread:
        return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)


@dataclass(frozen=True)
class Tolerance:
    amount: float
    in_percent: bool

    def nats(self, baseline_loss: float) -> float:
        return self.amount / 100 * abs(baseline_loss) if self.in_percent else self.amount

    def __str__(self) -> str:
        return f"{self.amount:g}%" if self.in_percent else f"{self.amount:g} nats"


@dataclass(eq=False)
class Row:
    """The runs that differ only by seed."""

    number: int
    settings: Settings
    runs: list[RecordedRun] = field(default_factory=list)
    baseline: Row | None = None

    @functools.cached_property
    def items(self) -> frozenset[tuple[str, Any]]:
        return frozenset(self.settings.items())

    @functools.cached_property
    def task(self) -> frozenset[tuple[str, Any]]:
        """The settings that may change what the loss measures."""
        return frozenset(
            item for item in self.items if item[0].partition(".")[0] == "task" and item[0] not in _MODEL_KEYS
        )

    @property
    def finished(self) -> list[RecordedRun]:
        return [run for run in self.runs if run.finished]

    @property
    def status(self) -> str:
        failures = Counter(run.status for run in self.runs if not run.finished)
        if len({run.status for run in self.runs}) == 1:
            return self.runs[0].status
        return ", ".join(f"{status} {count}/{len(self.runs)}" for status, count in failures.items())

    @property
    def losses(self) -> dict[str, float]:
        return {run.seed: run.summary["valid_loss"] for run in self.finished}

    @property
    def loss(self) -> Spread | None:
        return Spread.of(list(self.losses.values())) if self.finished else None

    @property
    def gap(self) -> Spread | None:
        return self.gap_to(self.baseline)

    def gap_to(self, other: Row | None) -> Spread | None:
        """Seed by seed where the other has the same seeds, which cancels most of their noise."""
        if other is None or other.loss is None or self.loss is None:
            return None
        theirs = other.losses
        paired = [loss - theirs[seed] for seed, loss in self.losses.items() if seed in theirs]
        return Spread.of(paired or [self.loss.mean - other.loss.mean])

    @property
    def baseline_loss(self) -> float | None:
        return self.baseline.loss.mean if self.baseline and self.baseline.loss else None

    @property
    def gap_percent(self) -> float | None:
        return 100 * self.gap.mean / abs(self.baseline_loss) if self.gap and self.baseline_loss else None

    @property
    def backend(self) -> str:
        return ", ".join(sorted({str(run.summary["backend"]) for run in self.runs if run.summary.get("backend")}))

    def mean(self, key: str) -> float | None:
        """Over the finished runs, or over the others if none finished."""
        values = [value for run in self.finished or self.runs if (value := run.number(key)) is not None]
        return statistics.fmean(values) if values else None

    def keeps_up(self, tolerance: Tolerance) -> bool | None:
        if self.baseline_loss is None:
            return None
        every_seed_finished = len(self.finished) == len(self.runs)
        return every_seed_finished and self.gap is not None and self.gap.mean <= tolerance.nats(self.baseline_loss)

    def is_borderline(self, tolerance: Tolerance) -> bool:
        """Whether it keeps up on average, but its error bar reaches the tolerance."""
        if not (self.keeps_up(tolerance) and self.gap and self.gap.std):
            return False
        return self.gap.mean + self.gap.std >= tolerance.nats(self.baseline_loss or 0)


class Comparison:
    def __init__(self, runs: Sequence[RecordedRun], tolerance: Tolerance, baseline: Path | None = None) -> None:
        self.tolerance = tolerance
        self.reference = "fp32" if baseline is None else "baseline"
        self.rows = _group_by_seed(runs)
        self.columns = _differing_keys(runs)
        chosen = None if baseline is None else _row_of(self.rows, baseline)
        full_precision = [row for row in self.rows if row.finished and _is_fp32(row.settings)]
        for row in self.rows:
            if chosen is None:
                row.baseline = _baseline_for(row, full_precision)
            elif not (row.settings and chosen.settings) or _has_same_data(row, chosen):
                row.baseline = chosen
        self.baselines = [row for row in self.rows if any(other.baseline is row for other in self.rows)]

    def best_baseline(self, row: Row) -> Row | None:
        """The one with the lowest loss on the row's task. Against it, one optimizer's lead over another shows."""
        if row.baseline is None:
            return None
        rivals = {other: other.loss.mean for other in self.baselines if other.task == row.baseline.task and other.loss}
        return min(rivals, key=rivals.__getitem__, default=None)

    @property
    def has_rival_baselines(self) -> bool:
        return any(self.best_baseline(row) not in (None, row.baseline) for row in self.rows)

    def cheapest(self, baseline: Row, clearly: bool = False) -> Row | None:
        """The fewest bytes within the tolerance, and with `clearly`, with the error bar within it too.

        Among equals the baseline wins, and then the lowest loss.
        """
        costs = {
            row: (round(size, 2), row is not baseline, row.gap.mean)
            for row in self.rows
            if row.baseline is baseline and row.keeps_up(self.tolerance)
            if not (clearly and row.is_borderline(self.tolerance))
            if row.gap and (size := row.mean("bytes_per_param"))
        }
        return min(costs, key=costs.__getitem__, default=None)


def _group_by_seed(runs: Sequence[RecordedRun]) -> list[Row]:
    """A seed that ran twice starts another row, so that no run hides behind a mean. Finished runs go first."""
    alike: dict[Any, list[RecordedRun]] = {}
    for run in runs:
        alike.setdefault(frozenset(run.settings.items()) or run.folder, []).append(run)
    rows: list[Row] = []
    for members in alike.values():
        first, repeats = len(rows), Counter[str]()
        for run in sorted(members, key=lambda run: not run.finished):
            if first + repeats[run.seed] == len(rows):
                rows.append(Row(len(rows) + 1, run.settings))
            rows[first + repeats[run.seed]].runs.append(run)
            repeats[run.seed] += 1
    return rows


def _differing_keys(runs: Sequence[RecordedRun]) -> list[str]:
    """Those typed first, then the others, unless they follow from a choice, as `scaler` does from `precision`."""
    known = [run.settings for run in runs if run.settings]
    typed = dict.fromkeys(key for run in runs for key in run.overridden)

    def count(*keys: str) -> int:
        return len({tuple(settings.get(key) for key in keys) for settings in known})

    def follows(key: str) -> bool:
        choice = "precision" if key == "scaler" else key.partition(".")[0]
        return key not in typed and choice != key and count(choice, key) == count(choice)

    keys = {**typed, **dict.fromkeys(key for settings in known for key in settings)}
    return [key for key in keys if count(key) > 1 and not follows(key)]


def _is_fp32(settings: Settings) -> bool:
    moments = settings.get("optimizer.moments")
    formats = [moments] if moments else [settings.get(key) for key in _MOMENT_DTYPES]
    formats += [value for key, value in settings.items() if _as_optimizer_key(key) == "optimizer.moments"]
    if settings.get("optimizer.gradients") in ("int8", "release") or settings.get("optimizer.matmul_dtype") == "bf16":
        return False
    if any(
        value == "factored" for key, value in settings.items() if _as_optimizer_key(key) == "optimizer.second_moment"
    ):
        return False
    wide = all(name in (None, "fp32", "float32", "float", "torch.float32") for name in formats)
    wide_wire = settings.get("comm.dtype") in (None, "fp32")
    return settings.get("precision") == "fp32" and wide and wide_wire and not settings.get("optimizer.fp16_adam_stats")


def _is_about_precision(key: str) -> bool:
    return _as_optimizer_key(key) in _PRECISION_KEYS or key.partition(".")[0] in _PRECISION_GROUPS


def _as_optimizer_key(key: str) -> str:
    return f"optimizer.{key.rpartition('.')[2]}" if key.startswith(GROUPS_PREFIX) else key


def _has_same_data(row: Row, other: Row) -> bool:
    return all(row.settings.get(key) == other.settings.get(key) for key in _DATA_KEYS)


def _baseline_for(row: Row, candidates: Sequence[Row]) -> Row | None:
    """The plainest fp32 row that trains the same thing; failing that, the only one with another optimizer."""
    if not row.settings:
        return None
    matches = _alike(row, candidates, _is_about_precision)
    if not matches:
        others = [other for other in candidates if other.settings["optimizer"] != row.settings.get("optimizer")]
        matches = _alike(row, others, lambda key: _is_about_precision(key) or key.partition(".")[0] == "optimizer")
        if not matches or matches != _alike(matches[0], matches, _is_about_precision):
            return None
    return min(matches, key=_embellishments)


def _alike(row: Row, candidates: Iterable[Row], may_differ: Callable[[str], bool]) -> list[Row]:
    return [other for other in candidates if all(may_differ(key) for key, _ in row.items ^ other.items)]


def _embellishments(row: Row) -> tuple[bool, float]:
    return row.settings.get("scaler") != "none", row.mean("bytes_per_param") or 0


def _row_of(rows: Sequence[Row], folder: Path) -> Row:
    for row in rows:
        if any(run.folder.resolve() == folder.resolve() for run in row.runs):
            if not row.finished:
                raise ReportError(f"The baseline {folder} has no validation loss: its status is {row.status}.")
            return row
    raise ReportError(f"The baseline {folder} is not the folder of one of the reported runs.")
