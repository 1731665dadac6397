"""Prints the table of a fine-tuning study, and draws its picture: report.py RESULTS_FILE [PICTURE_FILE]"""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from settings import BASELINE


class Row(NamedTuple):
    setting: str
    ours: bool
    bytes: float
    losses: list[float]
    gaps: list[float]  # in percent, each against the baseline of the same seed

    @property
    def gaps_text(self) -> str:
        return ", ".join(f"{gap:+.2f}%" for gap in self.gaps)


def read_rows(path: Path) -> list[Row]:
    runs = sorted(map(json.loads, path.read_text().splitlines()), key=lambda run: run["seed"])
    baselines = {run["seed"]: run["loss"] for run in runs if run["setting"] == BASELINE}
    rows: dict[str, Row] = {}
    for run in runs:
        if run["seed"] in baselines:
            row = rows.setdefault(run["setting"], Row(run["setting"], run["ours"], run["bytes"], [], []))
            row.losses.append(run["loss"])
            row.gaps.append(100 * (run["loss"] / baselines[run["seed"]] - 1))
    return sorted(rows.values(), key=lambda row: -round(row.bytes, 1))


def draw(rows: list[Row], path: Path) -> None:
    """A line for each setting, because on one pair of axes the good ones would hide each other."""
    figure = Figure(figsize=(8, 1.1 + 0.27 * len(rows)), layout="constrained")
    memory, loss = figure.subplots(1, 2, sharey=True)
    names = [f"halfstep {row.setting}" if row.ours else row.setting for row in rows]
    colours = ["tab:blue" if row.ours else "0.6" for row in rows]
    memory.bar_label(
        memory.barh(names, [round(2 * row.bytes) / 2 for row in rows], color=colours), fmt="%.2g", padding=3
    )
    memory.set(xlabel="Bytes per parameter", xticks=[], xmargin=0.15)
    memory.invert_yaxis()
    bars = loss.barh(names, [statistics.fmean(row.gaps) for row in rows], color=colours)
    for bar, row in zip(bars, rows, strict=True):  # all on the right, where a negative bar's label has room too
        place = max(bar.get_width(), 0), bar.get_center()[1]
        loss.annotate(row.gaps_text, place, xytext=(3, 0), textcoords="offset points", va="center")
    loss.axvline(0, color="black", linewidth=0.8)
    loss.set(xlabel="Validation loss above fp32's (lower is better)", xticks=[], xmargin=0.3)
    for axes in memory, loss:
        axes.spines[:].set_visible(False)
        axes.tick_params(left=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path, nargs="?")
    arguments = parser.parse_args()
    rows = read_rows(arguments.results)
    if not rows:
        parser.error(f"{arguments.results} has no run of {BASELINE!r} to compare with")
    print("| Setting | Bytes | Loss, by seed | Gap to fp32 |\n|---|---|---|---|")
    for row in rows:
        losses = ", ".join(f"{loss:.4f}" for loss in row.losses)
        print(f"| {row.setting} | {row.bytes:.1f} | {losses} | {row.gaps_text} |")
    if arguments.picture:
        draw(rows, arguments.picture)


if __name__ == "__main__":
    main()
