"""The comparison in pictures: loss curves, loss scale, and memory against loss. Needs matplotlib."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from halfstep.training.report.comparison import Comparison, Row, Spread
from halfstep.training.report.runs import RecordedRun, finite
from halfstep.training.report.text import printable, spell

_POINTS = 60  # of a loss curve; each is the mean of the steps since the last
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7b4fb5", "#8c8c00")
_DASHES = ("-", "--", ":", "-.")
_MARKERS = "osDPXvp"  # one fewer than the colours, so that their pairs repeat late
_LEGEND_ROWS = 36
_STYLE: Any = {
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.alpha": 0.3,
    "text.parse_math": False,  # a setting may hold a dollar sign
    "text.usetex": False,
}


@dataclass(frozen=True)
class _Trace:
    """One run's steps. What was not finite is NaN."""

    step: np.ndarray  # not the update: runs with one seed see the same batch at the same step, whatever they skip
    loss: np.ndarray
    scale: np.ndarray
    skipped: np.ndarray

    @staticmethod
    def of(run: RecordedRun) -> _Trace:
        keys = ("step", "loss", "loss_scale", "skipped")
        table = np.array([[finite(step.get(key)) for key in keys] for step in run.steps()], dtype=float).reshape(-1, 4)
        return _Trace(table[:, 0], table[:, 1], table[:, 2], table[:, 3] > 0)

    def binned_loss(self, edges: np.ndarray) -> np.ndarray:
        kept = np.isfinite(self.loss)
        sums, _ = np.histogram(self.step[kept], edges, weights=self.loss[kept])
        counts, _ = np.histogram(self.step[kept], edges)
        return sums / np.where(counts, counts, np.nan)


def write_plots(comparison: Comparison, folder: Path) -> Iterator[Path]:
    """Yields each file written. A picture with nothing to show is left out, and an older one of its name removed."""
    painter = _Painter(comparison)
    for name, draw in ("loss", painter.loss), ("loss_scale", painter.loss_scale), ("memory", painter.memory):
        path = folder / f"report_{name}.png"
        with matplotlib.rc_context(_STYLE):
            figure = draw()
            if figure is None:
                path.unlink(missing_ok=True)
                continue
            figure.savefig(path, dpi=130, bbox_inches="tight")
        yield path


class _Painter:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        traces = {row: {run.seed: _Trace.of(run) for run in row.runs} for row in comparison.rows}
        self._traces = {row: {seed: t for seed, t in traces[row].items() if t.step.size} for row in traces}
        self._rows = [row for row in comparison.rows if self._traces[row] or row.finished]
        self._zero_name = ("the best " if comparison.has_rival_baselines else "") + comparison.reference

    def loss(self) -> Figure | None:
        rows = [row for row in self._rows if self._traces[row]]
        if not rows:
            return None
        last = max(trace.step.max() for row in rows for trace in self._traces[row].values())
        width = math.ceil(last / _POINTS)
        edges = np.arange(0, last + width, width) + 0.5
        steps = np.minimum(edges[1:] - 0.5, last)
        curves = {row: {seed: t.binned_loss(edges) for seed, t in self._traces[row].items()} for row in self._rows}
        means = {row: _mean(list(curves[row].values())) for row in rows}
        gaps = {}
        for row in rows:
            zero = self._comparison.best_baseline(row)
            theirs = curves[zero] if zero else {}
            if paired := [curve - theirs[seed] for seed, curve in curves[row].items() if seed in theirs]:
                gaps[row] = _mean(paired)

        panels = [(means, "training loss (nats)")]
        if any(self._comparison.best_baseline(row) is not row for row in gaps):
            panels.append((gaps, f"minus {self._zero_name}, same seed"))
        figure = Figure(figsize=(7.5, 1 + 3.2 * len(panels)))
        all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for axes, (lines, name) in zip(all_axes, panels, strict=True):
            for row, line in lines.items():
                style = self._line(row)
                axes.plot(steps, line, marker="." if np.isfinite(line).sum() == 1 else "", **style)
            # A run on its way to infinity would flatten all the others, and so would a lag from early skips.
            first = len(steps) // 4 if lines is gaps else 0
            _fit(axes, [line[first:] for row, line in lines.items() if self._is_on_scale(row)])
            axes.set_ylabel(name)
        all_axes[0].set_title("Training loss" + (f", mean of every {width} steps" if width > 1 else ""), loc="left")
        all_axes[-1].set_xlabel("step")
        self._legend(all_axes[0], {row: self._line(row) for row in rows})
        return figure

    def loss_scale(self) -> Figure | None:
        rows = [row for row in self._rows if any((t.scale != 1).any() for t in self._traces[row].values())]
        if not rows:
            return None
        figure = Figure(figsize=(7.5, 4.2))
        axes = figure.subplots()
        for position, row in enumerate(rows):
            # Rows often share a scale exactly, so each is drawn thinner than the one below it.
            style = {**self._line(row), "linewidth": 1.2 + 2.4 * (1 - (position + 1) / len(rows))}
            for trace in self._traces[row].values():
                exponents = np.log2(np.where(trace.scale > 0, trace.scale, np.nan))
                axes.step(trace.step, exponents, where="post", **style)
                axes.plot(trace.step[trace.skipped], exponents[trace.skipped], "x", color=style["color"], ms=5)
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, high - 2), max(high, low + 2))
        axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        axes.set(xlabel="step", ylabel="log2 of the loss scale")
        axes.set_title("Loss scale of each run; a cross is a skipped step", loc="left")
        self._legend(axes, {row: self._line(row) for row in rows})
        return figure

    def memory(self) -> Figure | None:
        """Gaps, because the losses themselves would show the seeds' noise, which pairing cancels."""
        comparison = self._comparison
        sizes = {row: size for row in self._rows if row.loss and (size := row.mean("bytes_per_param"))}
        # All rows of a task share one zero, so that a better optimizer lies lower.
        zeros = {row: best for row in sizes if (best := comparison.best_baseline(row))}
        # With several tasks, a tolerance in percent is a different number of nats for each.
        in_percent = comparison.tolerance.in_percent and len(set(zeros.values())) > 1
        units = {row: abs(zero.loss.mean) / 100 if in_percent and zero.loss else 1 for row, zero in zeros.items()}
        gaps = {row: _scaled(gap, units[row]) for row, zero in zeros.items() if (gap := row.gap_to(zero))}
        points = gaps or {row: row.loss for row in sizes if row.loss}
        if not points:
            return None
        figure = Figure(figsize=(7.5, 4.8))
        axes = figure.subplots()
        title, height = "Memory against loss", "validation loss (nats)"
        if any(point.std is not None for point in points.values()):
            title += f", with the standard deviation of the {'gap' if gaps else 'loss'} over seeds"
        if gaps:
            for baseline in filter(gaps.__contains__, comparison.baselines):
                level, colour = gaps[baseline].mean, self._look(baseline)[0]
                tolerance = comparison.tolerance.nats(baseline.baseline_loss or 0) / (units[baseline] or 1)
                if self._is_on_scale(baseline):
                    axes.axhline(level, color=colour, linewidth=0.8)
                    axes.axhspan(level, level + tolerance, color="#009e73", alpha=0.1, linewidth=0)
            title += f"\nshaded: within {comparison.tolerance} of {comparison.reference}; circled: the cheapest"
            height = f"validation loss minus {self._zero_name}, same seed ({'%' if in_percent else 'nats'})"
        styles = {row: self._point(row) for row in points}
        cheapest = {comparison.cheapest(baseline) for baseline in comparison.baselines}
        for row, point in points.items():
            if self._is_on_scale(row):
                axes.errorbar(sizes[row], point.mean, point.std, capsize=3, elinewidth=0.8, **styles[row])
                if row in cheapest:
                    axes.plot(sizes[row], point.mean, "o", markersize=19, markerfacecolor="none", color="black")
            else:
                styles[row]["marker"] = "^"
                axes.plot(sizes[row], 1, transform=axes.get_xaxis_transform(), clip_on=False, **styles[row])
        axes.use_sticky_edges = False
        axes.margins(0.08)
        axes.set(xlabel="bytes per parameter: weights, gradients and optimizer state", ylabel=height)
        axes.set_title(title, loc="left", pad=12)
        self._legend(axes, styles)
        return figure

    def _is_on_scale(self, row: Row) -> bool:
        """Neither diverged nor far worse than the middle row of its task. If all diverged, that is the picture."""
        losses = sorted(other.loss.mean for other in self._rows if other.loss and other.task == row.task)
        if not losses:
            return True
        if any(run.status == "diverged" for run in row.runs) and not row.loss:
            return False
        middle = losses[(len(losses) - 1) // 2]
        return row.loss is None or row.loss.mean <= middle + abs(middle) / 2

    def _line(self, row: Row) -> dict[str, Any]:
        colour, lap = self._look(row)
        return {"color": colour, "linestyle": _DASHES[lap % len(_DASHES)], "linewidth": 1.3}

    def _point(self, row: Row) -> dict[str, Any]:
        """Hollow, because points often coincide."""
        colour, _ = self._look(row)
        marker = _MARKERS[self._rows.index(row) % len(_MARKERS)]
        return {"color": colour, "marker": marker, "markersize": 8, "markerfacecolor": "none", "linestyle": ""}

    def _look(self, row: Row) -> tuple[str, int]:
        """The same in every picture. A baseline is black if it is the only one."""
        black = self._comparison.baselines if len(self._comparison.baselines) == 1 else []
        if row in black:
            return "black", 0
        lap, position = divmod([other for other in self._rows if other not in black].index(row), len(_COLOURS))
        return _COLOURS[position], lap

    def _legend(self, axes: Any, styles: dict[Row, dict[str, Any]]) -> None:
        axes.legend(
            [Line2D([], [], **style) for style in styles.values()],
            [self._caption(row) for row in styles],
            title=textwrap.fill(printable(", ".join(self._comparison.columns)), 40),
            loc="upper left",
            bbox_to_anchor=(1.02, 1),
            ncols=math.ceil(len(styles) / _LEGEND_ROWS),
            alignment="left",
            frameon=False,
            fontsize="small",
            title_fontsize="small",
        )

    def _caption(self, row: Row) -> str:
        values = [spell(row.settings.get(key, "-")) for key in self._comparison.columns if row.settings]
        name = ", ".join(value if len(value) <= 30 else f"...{value[-27:]}" for value in values)
        notes = [] if row.status == "finished" else [printable(row.status)]
        if row.loss and not self._is_on_scale(row):
            notes.append(f"off the scale at {row.loss.mean:.3g}")
        return f"#{row.number} {name or printable(row.runs[0].name)}" + (f" ({'; '.join(notes)})" if notes else "")


def _mean(curves: Sequence[np.ndarray]) -> np.ndarray:
    """Only where every seed has a value. Past the first one's end, the mean would jump to that of the others."""
    mean: np.ndarray = np.mean(curves, axis=0)
    return mean


def _scaled(gap: Spread, unit: float) -> Spread:
    factor = 1 / (unit or 1)
    return Spread(gap.mean * factor, None if gap.std is None else gap.std * factor)


def _fit(axes: Any, lines: Sequence[np.ndarray]) -> None:
    values = np.concatenate([line[np.isfinite(line)] for line in lines] or [np.empty(0)])
    if values.size and (margin := np.ptp(values) / 15):
        axes.set_ylim(values.min() - margin, values.max() + margin)
