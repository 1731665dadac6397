"""What a run tells its user: the console, the log file, metrics.jsonl and TensorBoard."""

from __future__ import annotations

import json
import logging
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from halfstep.errors import ConfigError
from halfstep.training import ranks
from halfstep.training.records.metrics_file import METRICS, drop_rows_after
from halfstep.training.settings.config import CommonConfig

log = logging.getLogger("halfstep")


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        with suppress(OSError):  # a closed pipe or a full disk must not keep the run from saving
            tqdm.write(self.format(record), file=stream)
            stream.flush()


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        pass  # on a full disk, the save that fails says so once


@contextmanager
def run_log(run_dir: Path) -> Iterator[None]:
    """Sends warnings and the `halfstep` logger to the console and to train.log, from rank 0 only."""
    handlers: list[logging.Handler] = [logging.NullHandler()]
    if ranks.rank() == 0:
        handlers = [_AboveTheBar(), _LogFile(run_dir / "train.log", encoding="utf-8")]
        handlers[1].setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    previous = log.handlers, log.level, log.propagate
    log.handlers, log.propagate = handlers, False
    log.setLevel(logging.INFO)
    show_warning = warnings.showwarning
    if ranks.rank() == 0:
        warnings.showwarning = lambda message, *_, **__: log.warning("Warning: %s", message)
    try:
        yield
    finally:
        warnings.showwarning = show_warning
        log.handlers, level, log.propagate = previous
        log.setLevel(level)
        for handler in handlers:
            with suppress(OSError):
                handler.close()


class Metrics:
    """Takes one row per step. Only rank 0 writes and draws."""

    def __init__(self, run_dir: Path, config: CommonConfig, max_update: int) -> None:
        """Refuses what cannot work, and touches no file before `start`."""
        self._path = run_dir / METRICS
        self._active = ranks.rank() == 0
        self._board_class = _import_tensorboard() if config.tensorboard and self._active else None
        # None hides the bar where stderr is no terminal; plain lines then take its place.
        self._hide_bar = True if config.no_progress_bar or not self._active else None
        self._max_update = max_update

    def start(self, steps: int, updates: int) -> None:
        if self._active:
            drop_rows_after(self._path, steps)
        folder = str(self._path.with_name("tensorboard"))
        self._board = self._board_class(folder, purge_step=updates + 1) if self._board_class else None
        self._bar = tqdm(
            total=self._max_update, initial=updates, unit="update", disable=self._hide_bar, dynamic_ncols=True
        )

    def write(self, rows: list[dict[str, Any]], updates: int) -> None:
        if not self._active:
            return
        try:
            with self._path.open("a", encoding="utf-8") as stream:
                stream.writelines(json.dumps(json_safe(row)) + "\n" for row in rows)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from None
        if self._board is not None:
            for row in rows:
                for key in row.keys() - {"step", "update"}:
                    if math.isfinite(row[key]):
                        self._board.add_scalar(key, row[key], row["update"])
        self._show(rows, updates)

    def close(self) -> None:
        self._bar.close()
        if self._board is not None:
            self._board.close()

    def _show(self, rows: list[dict[str, Any]], updates: int) -> None:
        last, skipped = rows[-1], sum(row["skipped"] for row in rows)
        parts = [f"loss {last['loss']:.3f}", f"lr {last['lr']:.2e}", f"norm {last['grad_norm']:.3g}"]
        if last["loss_scale"] != 1:
            parts.append(f"scale {last['loss_scale']:g}")
        if "underflow" in last:
            parts.append(f"underflow {last['underflow']:.2%}")
        if skipped:
            parts.append(f"skipped {skipped}")
        if self._bar.disable:
            log.info("update %d: %s", updates, ", ".join(parts))
        else:
            self._bar.set_postfix_str(", ".join(parts), refresh=False)
            self._bar.update(updates - self._bar.n)


def _import_tensorboard() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise ConfigError("common.tensorboard=true needs TensorBoard: pip install tensorboard") from None
    return SummaryWriter


def json_safe(row: dict[str, Any]) -> dict[str, Any]:
    """The row with None for NaN and infinity, which JSON lacks."""
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}
