"""The command line of `halfstep-report`."""

from __future__ import annotations

import argparse
import importlib.util
import io
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from halfstep.training.report.comparison import Comparison, Tolerance
from halfstep.training.report.runs import ReportError, find_runs
from halfstep.training.report.spreadsheet import write_csv
from halfstep.training.report.text import describe, printable
from halfstep.version import __version__


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        comparison = Comparison(find_runs(arguments.folders), arguments.tolerance, arguments.baseline)
    except (ReportError, OSError) as error:
        raise SystemExit(f"halfstep-report: {error}") from None
    _say(describe(comparison) + "\n")

    output = arguments.output or arguments.folders[0]
    can_plot = importlib.util.find_spec("matplotlib") is not None
    try:
        written = _write_files(comparison, output, plots=can_plot and not arguments.no_plots)
    except OSError as error:
        raise SystemExit(
            f"halfstep-report: Cannot write {error.filename or output}: {error.strerror}. "
            "Choose another folder with --output."
        ) from None
    _say(printable(f"Wrote {', '.join(path.name for path in written)} to {output}"))
    if not (can_plot or arguments.no_plots):
        _say("For pictures, install matplotlib, which is halfstep's `plot` extra.")


def _say(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # as after `| head`; the files are still wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _write_files(comparison: Comparison, folder: Path, plots: bool) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(comparison, table := folder / "report.csv")
    if not plots:
        return [table]
    from halfstep.training.report.plots import write_plots

    return [table, *write_plots(comparison, folder)]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="halfstep-report",
        description="Compare the runs of halfstep-train with fp32, and name the cheapest setting that keeps up.",
    )
    parser.add_argument("--version", action="version", version=f"halfstep {__version__}")
    parser.add_argument("folders", nargs="+", type=_path, metavar="DIR", help="a run, a sweep, or a folder of them")
    parser.add_argument(
        "--tolerance",
        type=_tolerance,
        default="1%",
        help="how much higher the validation loss may be: a share such as 0.5%%, or nats such as 0.02 (default: 1%%)",
    )
    parser.add_argument("--baseline", type=_path, metavar="RUN_DIR", help="compare with this run instead of fp32")
    parser.add_argument("--output", type=_path, metavar="DIR", help="for the CSV and pictures (default: the first DIR)")
    parser.add_argument("--no-plots", action="store_true", help="write only the CSV")
    return parser


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _tolerance(text: str) -> Tolerance:
    text = text.strip()
    try:
        amount = float(text.removesuffix("%"))
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise argparse.ArgumentTypeError(f"give a share such as 0.5% or nats such as 0.02, not {text!r}")
    return Tolerance(amount, in_percent=text.endswith("%"))
