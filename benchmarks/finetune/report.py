"""Prints the table of a fine-tuning study, and draws its picture: report.py RESULTS_FILE PICTURE_FILE"""

from __future__ import annotations

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

BASELINE = "stock fp32"


class Row(NamedTuple):
    setting: str
    bytes: float
    losses: list[float]
    gaps: list[float]  # in percent, each against the baseline of the same seed


def read_rows(path: Path) -> list[Row]:
    runs = [json.loads(line) for line in path.read_text().splitlines()]
    baselines = {run["seed"]: run["loss"] for run in runs if run["setting"] == BASELINE}
    settings = defaultdict(list)
    for run in runs:
        if run["seed"] in baselines:
            settings[run["setting"]].append(run)
    rows = [
        Row(
            name, own[0]["bytes"], [r["loss"] for r in own], [100 * (r["loss"] / baselines[r["seed"]] - 1) for r in own]
        )
        for name, own in settings.items()
    ]
    return sorted(rows, key=lambda row: -row.bytes)


def draw(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color="0.8", linewidth=1)
    for row in rows:
        ours = not row.setting.startswith(("stock", "bitsandbytes"))
        style = {"color": "tab:blue", "marker": "o"} if ours else {"color": "tab:red", "marker": "s"}
        axes.plot([row.bytes] * len(row.gaps), row.gaps, **style, markersize=5)
        label = row.setting.replace(", ", ",\n")
        axes.annotate(label, (row.bytes, max(row.gaps)), (0, 6), textcoords="offset points", ha="center", fontsize=8)
    # The stalled run is many times as far off as the others.
    axes.set_yscale("symlog", linthresh=1, linscale=2)
    ticks = [-0.5, 0, 0.5, 1, 3, 10]
    axes.set_yticks(ticks, [f"{tick:+g}%" for tick in ticks])
    axes.set(xlim=(2, 17), ylim=(-0.6, 25), xlabel="Bytes per parameter: weight, gradient and optimizer state")
    axes.set(
        ylabel="Validation loss against fp32", title="halfstep (blue) and other optimizers (red), a point for each seed"
    )
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    rows = read_rows(arguments.results)
    if not rows:
        parser.error(f"{arguments.results} has no run of {BASELINE!r} to compare with")
    print("| Setting | Bytes | Mean loss | Gap to fp32, by seed |\n|---|---|---|---|")
    for row in rows:
        gaps = ", ".join(f"{gap:+.2f}%" for gap in row.gaps)
        print(f"| {row.setting} | {row.bytes:.1f} | {statistics.mean(row.losses):.4f} | {gaps} |")
    draw(rows, arguments.picture)


if __name__ == "__main__":
    main()
