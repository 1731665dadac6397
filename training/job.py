"""One Hydra job: runs it, and records how it ended."""

from __future__ import annotations

import logging
import math
import os
import shlex
import traceback
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from signal import Signals
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

import halfstep.conf  # noqa: F401  (a launcher's worker needs the built-in task too)
from halfstep.errors import ConfigError
from halfstep.ops.errors import KernelError
from halfstep.plugins import load_plugins
from halfstep.training import ranks
from halfstep.training.assembly import Run, assemble, describe
from halfstep.training.checkpoint.file import LAST_CHECKPOINT, claim_directory
from halfstep.training.config import RunConfig, parse_config
from halfstep.training.loop import Loop
from halfstep.training.records import Metrics, run_log, write_summary
from halfstep.training.signals import StopRequest

log = logging.getLogger("halfstep")

#: The environment variable in which the command line tells its jobs what it sweeps.
SWEPT_KEYS = "HALFSTEP_SWEPT_KEYS"


def run_job(composed: DictConfig) -> float:
    """Returns the validation loss. In a sweep, a job that diverges or is refused returns infinity."""
    hydra = HydraConfig.get()
    in_sweep = hydra.mode == RunMode.MULTIRUN
    run_dir = Path(ranks.gather(hydra.runtime.output_dir)[0])
    swept_keys = [*os.environ.get(SWEPT_KEYS, "").split(), *(hydra.sweeper.get("params") or ())]
    job = Job(run_dir, str(hydra.sweep.subdir), swept_keys) if in_sweep else Job(run_dir, "", [])
    with run_log(run_dir):
        try:
            job.train(composed)
        except (ConfigError, KernelError) as error:
            job.end("refused", str(error))
        except FloatingPointError as error:
            job.end("diverged", str(error))
        except OSError as error:
            job.end("interrupted", f"{error}. The last good checkpoint, if there was one, is intact.")
        except KeyboardInterrupt:
            job.end("interrupted", "Stopped at once, without saving.")
            raise
        except Exception as error:
            job.end("interrupted", f"{type(error).__name__}: {error}")
            if in_sweep and ranks.count() > 1:
                # Hydra would start the next job on this rank, while the others wait for it in this one.
                raise SystemExit(traceback.format_exc()) from None
            raise
    if job.signal is not None:
        raise SystemExit(128 + job.signal)
    if job.status == "finished":
        return float(job.summary()["valid_loss"])
    if in_sweep and job.status != "interrupted":
        return math.inf  # Optuna would take NaN for a broken trial, and end the sweep
    raise SystemExit(1)


class Job:
    def __init__(self, run_dir: Path, sweep_subdir: str, swept_keys: list[str]) -> None:
        self.status = "interrupted"
        self.signal: Signals | None = None
        self._reason: str | None = "Still running, or killed."
        self._run_dir = run_dir
        self._sweep_subdir = sweep_subdir
        self._swept_keys = swept_keys
        self._run: Run | None = None

    def train(self, composed: DictConfig) -> None:
        with ExitStack() as stack:
            with ranks.failing_together():
                config = parse_config(composed)
                load_plugins(config.common.user_dir)  # a launcher may have started this job in a new process
                checkpoint = self._save_dir(config) / LAST_CHECKPOINT
                if ranks.rank() == 0 and not config.checkpoint.no_save:
                    stack.enter_context(claim_directory(checkpoint.parent))
                write_summary(self._run_dir, self.summary())
            _require_same_settings(config)

            self._run = run = assemble(config, checkpoint, self._swept_keys)
            describe(run)
            progress = run.state.progress
            with ranks.failing_together():
                write_summary(self._run_dir, self.summary())
                metrics = Metrics(
                    self._run_dir, config.common, progress.steps, progress.updates, config.optimization.max_update
                )
            with closing(metrics), StopRequest() as stop:
                Loop(run, metrics, checkpoint, stop).train()
                # One that came during the last save must still end a sweep.
                self.signal = next(filter(None, ranks.gather(stop.signal)), None)

        if self.signal is None or progress.updates >= config.optimization.max_update:
            self.end("finished", None)
            return
        advice = "" if config.checkpoint.no_save else f" To resume, add checkpoint.save_dir={self._resume_dir(config)}"
        self.end("interrupted", f"Stopped by {self.signal.name} at update {progress.updates}.{advice}")

    def end(self, status: str, reason: str | None) -> None:
        self.status, self._reason = status, reason
        summary = self.summary()
        if status == "finished":
            write_summary(self._run_dir, summary)
            log.info(
                "Finished %(updates)d updates, %(skipped)d skipped: validation loss %(valid_loss).4f, "
                "%(bytes_per_param).2f bytes per parameter, %(step_time_ms).1f ms per step",
                summary,
            )
            log.info("Results are in %s", self._run_dir)
        else:
            log.error("%s: %s", status.capitalize(), reason)
            with suppress(OSError):  # the disk may be the reason
                write_summary(self._run_dir, summary)

    def summary(self) -> dict[str, Any]:
        state = self._run.state if self._run else None
        return {
            "status": self.status,
            "reason": self._reason,
            "valid_loss": state.progress.valid_loss if state else None,
            "updates": state.progress.updates if state else 0,
            "skipped": state.progress.skipped if state else 0,
            "backend": state.updater.backend if state else None,
            "bytes_per_param": state.updater.bytes_per_param() if state else None,
            "step_time_ms": state.progress.step_time_ms if state else None,
        }

    def _save_dir(self, config: RunConfig) -> Path:
        if config.checkpoint.save_dir is None:
            return self._run_dir
        return Path(os.path.abspath(Path(config.checkpoint.save_dir).expanduser())) / self._sweep_subdir

    def _resume_dir(self, config: RunConfig) -> str:
        """The `checkpoint.save_dir` that leads back to this job's checkpoint."""
        return shlex.quote(str(self._save_dir(config)).removesuffix(f"{os.sep}{self._sweep_subdir}"))


def _require_same_settings(config: RunConfig) -> None:
    shared = {key: value for key, value in vars(config).items() if key not in ("common", "checkpoint", "task")}
    shared.update(seed=config.common.seed, log_interval=config.common.log_interval)
    shared.update(no_save=config.checkpoint.no_save, save_interval_updates=config.checkpoint.save_interval_updates)
    for rank, theirs in enumerate(everyone := ranks.gather(shared)):
        for key, value in theirs.items():
            if value != everyone[0][key]:
                raise ConfigError(
                    f"Ranks 0 and {rank} differ in {key}: {everyone[0][key]} and {value}. "
                    "Give every node the same command, and a random sweeper a seed."
                )
