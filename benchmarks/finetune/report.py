"""Prints the table of a fine-tuning study, and draws its picture: report.py RESULTS_FILE [PICTURE_FILE]"""

from __future__ import annotations

import argparse
import json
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
    memory.bar_label(memory.barh(names, [row.bytes for row in rows], color=colours), fmt="%.1f", padding=3)
    memory.set(xlabel="Bytes per parameter", xlim=(0, 18.5), xticks=range(0, 17, 4))
    memory.invert_yaxis()
    loss.axvline(0, color="0.8", linewidth=1)
    for name, colour, row in zip(names, colours, rows, strict=True):
        loss.plot(row.gaps, [name] * len(row.gaps), "o", color=colour, markersize=5)
    # A stalled run is many times as far off as the others.
    loss.set_xscale("symlog", linthresh=1, linscale=2)
    ticks = [-0.5, 0, 0.5, 1, 3, 10]
    loss.set_xticks(ticks, [f"{tick:+g}%" for tick in ticks])
    loss.set(xlabel="Validation loss against fp32, a point for each seed")
    loss.grid(axis="y", alpha=0.3)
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
        losses, gaps = ", ".join(f"{loss:.4f}" for loss in row.losses), ", ".join(f"{gap:+.2f}%" for gap in row.gaps)
        print(f"| {row.setting} | {row.bytes:.1f} | {losses} | {gaps} |")
    if arguments.picture:
        draw(rows, arguments.picture)


if __name__ == "__main__":
    main()
