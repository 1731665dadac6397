"""The training loop.

It runs in windows of a few steps, within which the host never waits for the device. A window ends no later than
the next update at which to log, validate or save. Only then does the host learn which steps were skipped.
"""

from __future__ import annotations

import logging
import statistics
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from signal import Signals
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfstep.integrations.spikes import SpikeWatcher
from halfstep.optimizers import FusedOptimizer
from halfstep.training import ranks
from halfstep.training.loop.assembly import Assembly, global_batch
from halfstep.training.loop.signals import StopRequest
from halfstep.training.loop.validation import validate
from halfstep.training.model.devices import launch_pending, seed_device
from halfstep.training.records.logs import Metrics
from halfstep.training.schedules import UpcomingRates

log = logging.getLogger("halfstep")

_MEASURES = ("loss", "lr", "grad_norm", "loss_scale", "skipped", "underflow")
# A window's rates and measures are all held at once, so a huge log interval must not make a huge window.
_LONGEST_WINDOW = 10_000


@dataclass
class _Window:
    """What one rank measured in a window, and whether it must stop."""

    steps: list[dict[str, Any]]
    overflow_error: str | None
    signal: Signals | None


class Loop:
    def __init__(self, run: Assembly, metrics: Metrics, checkpoint: Path, stop: StopRequest) -> None:
        self._run = run
        self._state = run.state
        self._config = run.state.config
        self._metrics = metrics
        self._checkpoint = checkpoint
        self._stop = stop
        self._step_times_ms: list[float] = []
        optimizer = run.state.updater.optimizer
        self._spikes = SpikeWatcher(run.state.model, optimizer) if isinstance(optimizer, FusedOptimizer) else None

    def train(self) -> None:
        """Runs to the last update, or to a stop request. Raises `FloatingPointError` if the run diverges."""
        config, progress = self._config, self._state.progress
        self._state.updater.adapter.set_mode("train")
        while not self._state.is_complete:
            updates_before = progress.updates
            windows = ranks.gather(self._run_window())
            rows = self._count(windows)
            failure = next((window.overflow_error for window in windows if window.overflow_error), None)
            signal = next((window.signal for window in windows if window.signal), None)
            advanced = failure is None and progress.updates > updates_before
            try:
                if advanced and self._is_due(config.dataset.validate_interval_updates):
                    rows[-1].update(validate(self._run))
            except FloatingPointError as error:
                failure = str(error)
            with ranks.failing_together():
                self._metrics.write(rows, progress.updates)
            for report in self._spikes.reports() if self._spikes else ():
                log.info("%s", report)
            if failure is not None:
                raise ranks.on_every_rank(FloatingPointError(failure))
            if "valid_loss" in rows[-1]:
                averaged = rows[-1].get("valid_loss_averaged")
                note = "" if averaged is None else f", {averaged:.4f} with the averaged weights"
                log.info("update %d: validation loss %.4f%s", progress.updates, progress.valid_loss, note)
            due = signal is not None or (advanced and self._is_due(config.checkpoint.save_interval_updates))
            if due and not config.checkpoint.no_save:
                with self._state.updater.evaluating():
                    self._state.save(self._checkpoint)
            if signal is not None:
                return

    def _is_due(self, interval: int) -> bool:
        updates = self._state.progress.updates
        return updates == self._config.optimization.max_update or (interval > 0 and updates % interval == 0)

    def _window_length(self) -> int:
        config, updates = self._config, self._state.progress.updates
        intervals = (
            config.common.log_interval,
            config.dataset.validate_interval_updates,
            config.checkpoint.save_interval_updates,
            config.optimization.max_update,
        )
        return min(_LONGEST_WINDOW, *(interval - updates % interval for interval in intervals if interval > 0))

    def _run_window(self) -> _Window:
        started, length = time.perf_counter(), self._window_length()
        # The queue's length is fixed, so that XLA sees the same graph in every window.
        queue_length = min(self._config.common.log_interval, self._config.optimization.max_update, _LONGEST_WINDOW)
        last = self._config.optimization.max_update  # a schedule need not be defined past it
        rates = UpcomingRates(
            lambda update: self._run.lr_of(min(update, last)),
            self._state.progress.updates + 1,
            queue_length,
            self._run.device,
        )
        pending: list[Tensor] = []
        overflow_error = None
        while len(pending) < length:
            # On XLA, a step that differs from the others would be compiled anew.
            measures_underflow = len(pending) == length - 1 or self._run.device.type == "xla"
            pending.append(self._step(rates, measures_underflow and self._run.precision.arithmetic == torch.float16))
            if self._spikes:
                self._spikes.observe(self._state.progress.steps + len(pending))
            try:
                self._state.updater.scaler.update()
            except FloatingPointError as error:
                overflow_error = str(error)
            self._state.strategy.after_step()
            launch_pending(self._run.device)
            # One rank of many must go on to the end of the window, where all can agree to stop.
            if ranks.count() == 1 and (overflow_error or self._stop.signal):
                break
        steps = [dict(zip(_MEASURES, map(_shortest, values.cpu().numpy()), strict=False)) for values in pending]
        self._step_times_ms.append((time.perf_counter() - started) * 1000 / len(steps))
        return _Window(steps, overflow_error, self._stop.signal)

    def _step(self, rates: UpcomingRates, measures_underflow: bool) -> Tensor:
        """Returns the step's `_MEASURES`, on the device."""
        run, state, config = self._run, self._state, self._config
        count = config.optimization.update_freq
        losses, lr = [], rates.current
        state.updater.set_lr(lr)  # under gradients=release, the backward pass applies the update
        for index in range(count):
            position = state.progress.samples + (index * ranks.count() + ranks.rank()) * config.dataset.batch_size
            seed_device(run.device, config.common.seed, position + 1)
            batch = run.batches.train(position)
            is_last = index == count - 1
            if is_last:
                state.updater.sums.hand_back()
            with nullcontext() if is_last else state.strategy.accumulating(), run.precision.matmuls():
                with run.precision.autocast():
                    loss = state.task.loss(run.module, batch)
                state.updater.scaler.scale(loss).backward()
            if not is_last:
                state.updater.sums.take()
            losses.append(loss.detach().float())
        state.progress.samples += global_batch(config)

        undivided = state.strategy.reduce(count)
        underflow = state.updater.underflow_share() if measures_underflow else None
        update = state.updater.step(undivided)
        rates.advance(unless=None if state.strategy.ranks_differ else update.skipped)
        measures = [torch.stack(losses).mean(), lr, update.grad_norm, update.loss_scale, update.skipped, underflow]
        return torch.stack([measure.to(run.device, torch.float32) for measure in measures if measure is not None])

    def _count(self, windows: list[_Window]) -> list[dict[str, Any]]:
        """Advances the progress, and returns a row for each step: rank 0's, with the mean loss of all ranks."""
        progress, rows = self._state.progress, []
        for by_rank in zip(*(window.steps for window in windows), strict=True):
            skipped = any(step["skipped"] for step in by_rank)
            loss = _shortest(sum(step["loss"] for step in by_rank) / len(by_rank))
            progress.steps += 1
            rows.append({"step": progress.steps, "update": progress.updates + 1, **by_rank[0]})
            rows[-1].update(loss=loss, skipped=skipped)
            progress.skipped += skipped
            progress.updates += self._state.strategy.ranks_differ or not skipped
        progress.valid_loss = self._state.valid_loss_averaged = None
        # The first window also pays for warming up.
        progress.step_time_ms = statistics.median(self._step_times_ms[1:][-100:] or self._step_times_ms)
        return rows


def _shortest(value: float) -> float:
    """The shortest decimal that is the same fp32 number: 0.001 rather than 0.0010000000474974513."""
    return float(str(np.float32(value)))
