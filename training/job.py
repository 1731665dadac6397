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
from halfstep.training.checkpoint.file import LAST_CHECKPOINT, claim_directory
from halfstep.training.loop.assembly import Assembly, assemble, describe
from halfstep.training.loop.signals import StopRequest
from halfstep.training.loop.validation import validate
from halfstep.training.loop.windows import Loop
from halfstep.training.model.devices import is_out_of_memory
from halfstep.training.records.logs import Metrics, run_log
from halfstep.training.records.run_directory import RunDirectory
from halfstep.training.settings.config import RunConfig, parse_config
from halfstep.training.settings.names import with_named_options

log = logging.getLogger("halfstep")

#: The environment variable in which the command line tells its jobs what it sweeps.
SWEPT_KEYS = "HALFSTEP_SWEPT_KEYS"
#: The one that names the file to which each job of a sweep adds its status. Hydra tells its caller nothing of them.
STATUS_FILE = "HALFSTEP_STATUS_FILE"


def run_job(composed: DictConfig) -> float:
    """Returns the validation loss. In a sweep, a job that did not train to its end returns infinity."""
    composed = with_named_options(composed)
    hydra = HydraConfig.get()
    in_sweep = hydra.mode == RunMode.MULTIRUN
    directory = RunDirectory(Path(ranks.gather(hydra.runtime.output_dir)[0]), composed)
    swept_keys = [*os.environ.get(SWEPT_KEYS, "").split(), *(hydra.sweeper.get("params") or ())]
    job = Job(directory, str(hydra.sweep.subdir), swept_keys) if in_sweep else Job(directory, "", [])
    with run_log(directory.path):
        try:
            job.train(composed)
        except KeyboardInterrupt:
            job.end("interrupted", "Stopped at once, without saving.")
            raise
        except Exception as error:
            ending = _ending_for(error)
            job.end(*ending or ("interrupted", f"{type(error).__name__}: {error}"))
            if ranks.is_alone_with(error):
                # The others wait for this rank in a collective. Only its exit ends that, so Hydra must not go on.
                if ending is None or ranks.rank() > 0:
                    ranks.say(f"{ending[0].capitalize()}: {ending[1]}" if ending else traceback.format_exc())
                raise SystemExit(1) from None
            if ending is None:
                raise
        ranks.gather(None)  # torchrun kills rank 0 as soon as another one fails, so it must have had its say
    if in_sweep:
        _report_status(job.status)
    if job.signal is not None:
        raise SystemExit(128 + job.signal)
    if job.status == "finished" or (job.status == "validated" and not in_sweep):
        return float(job.summary()["valid_loss"])
    if in_sweep and job.status != "interrupted":
        return math.inf  # Optuna would take NaN for a broken trial, and end the sweep
    raise SystemExit(1)


def _report_status(status: str) -> None:
    # A job that a launcher has sent to another machine cannot see the file.
    with suppress(KeyError, OSError), open(os.environ[STATUS_FILE], "a", encoding="utf-8") as stream:
        print(status, file=stream)


def _ending_for(error: Exception) -> tuple[str, str] | None:
    """The status and the reason. None for a bug, which deserves its traceback."""
    if isinstance(error, (ConfigError, KernelError)):
        return "refused", str(error)
    if is_out_of_memory(error):
        return "refused", (
            f"Out of memory ({str(error).strip() or 'on the host'}). Lower dataset.batch_size and raise "
            "optimization.update_freq, or try common.checkpoint_activations=true, smaller formats or comm=fsdp. "
            "For a Hugging Face model, `halfstep-plan MODEL --memory SIZE` says which settings fit."
        )
    if isinstance(error, FloatingPointError):
        return "diverged", str(error)
    if isinstance(error, OSError):
        return "interrupted", f"{error}. The last good checkpoint, if there was one, is intact."
    return None


class Job:
    def __init__(self, directory: RunDirectory, sweep_subdir: str, swept_keys: list[str]) -> None:
        self.status = "interrupted"
        self.signal: Signals | None = None
        self._reason: str | None = "Still running, or killed."
        self._directory = directory
        self._sweep_subdir = sweep_subdir
        self._swept_keys = swept_keys
        self._run: Assembly | None = None

    def train(self, composed: DictConfig) -> None:
        with ExitStack() as stack:
            with ranks.failing_together():
                config = parse_config(composed)
                load_plugins(config.common.user_dir)  # a launcher may have started this job in a new process
                checkpoint = self._save_dir(config) / LAST_CHECKPOINT
                if ranks.rank() == 0 and not config.checkpoint.no_save:
                    stack.enter_context(claim_directory(checkpoint.parent))
                self._directory.write_summary(self.summary())
            _require_same_settings(config)

            self._run = run = assemble(config, checkpoint, self._swept_keys)
            describe(run)
            if run.state.is_complete:
                self._only_validate(run)
                return
            with closing(self._open_records(run)) as metrics, StopRequest() as stop:
                Loop(run, metrics, checkpoint, stop).train()
                # One that came during the last save must still end a sweep.
                self.signal = next(filter(None, ranks.gather(stop.signal)), None)

        if self.signal is None or run.state.is_complete:
            self.end("finished", None)
            return
        advice = "" if config.checkpoint.no_save else f" To resume, add checkpoint.save_dir={self._resume_dir(config)}"
        self.end("interrupted", f"Stopped by {self.signal.name} at update {run.state.progress.updates}.{advice}")

    def end(self, status: str, reason: str | None) -> None:
        self.status, self._reason = status, reason
        summary = self.summary()
        if status == "finished":
            with ranks.failing_together():
                self._directory.write_summary(summary)
            log.info(
                "Finished %(updates)d updates, %(skipped)d skipped: validation loss %(valid_loss).4f, "
                "%(bytes_per_param).2f bytes per parameter, %(step_time_ms).1f ms per step",
                summary,
            )
            log.info("Results are in %s", self._directory.path)
        else:
            log.error("%s: %s", status.capitalize(), reason)
            with suppress(OSError):  # the disk may be the reason
                self._directory.write_summary(summary)
        if self._directory.earlier_status is not None:
            log.info("The records in %s are still those of the earlier run", self._directory.path)

    def summary(self) -> dict[str, Any]:
        state = self._run.state if self._run else None
        optional = {"valid_loss_averaged": state.valid_loss_averaged, "changed": state.history} if state else {}
        return {
            "status": self.status,
            "reason": self._reason,
            "valid_loss": state.progress.valid_loss if state else None,
            "updates": state.progress.updates if state else 0,
            "skipped": state.progress.skipped if state else 0,
            "backend": state.updater.adapter.backend if state else None,
            "bytes_per_param": state.updater.bytes_per_param() if state else None,
            "step_time_ms": state.progress.step_time_ms if state else None,
            **{key: value for key, value in optional.items() if value not in (None, [])},
        }

    def _open_records(self, run: Assembly) -> Metrics:
        config, progress = run.state.config, run.state.progress
        with ranks.failing_together():
            metrics = Metrics(self._directory.path, config.common, config.optimization.max_update)
            self._directory.take_over()
            self._directory.write_summary(self.summary())
            metrics.start(progress.steps, progress.updates)
        return metrics

    def _only_validate(self, run: Assembly) -> None:
        """For a checkpoint that has all its updates. If the settings differ, its loss is not this job's result."""
        loss = validate(run)["valid_loss"]
        if run.state.changes:
            self.end(
                "validated",
                f"Nothing was trained. The checkpoint, whose validation loss is {loss:.4f}, is already at update "
                f"{run.state.progress.updates}, and was trained with other settings: {'; '.join(run.state.changes)}. "
                "To train with these, use a new folder or raise optimization.max_update.",
            )
            return
        if self._directory.earlier_status != "finished":
            self._open_records(run).close()
        self.end("finished", None)

    def _save_dir(self, config: RunConfig) -> Path:
        if config.checkpoint.save_dir is None:
            return self._directory.path
        return Path(os.path.abspath(os.path.expanduser(config.checkpoint.save_dir))) / self._sweep_subdir

    def _resume_dir(self, config: RunConfig) -> str:
        """The `checkpoint.save_dir` that leads back to this job's checkpoint."""
        return shlex.quote(str(self._save_dir(config)).removesuffix(f"{os.sep}{self._sweep_subdir}"))


def _require_same_settings(config: RunConfig) -> None:
    shared = {key: value for key, value in vars(config).items() if key not in ("common", "checkpoint", "task")}
    shared.update(seed=config.common.seed, log_interval=config.common.log_interval)
    shared.update({key: vars(config.checkpoint)[key] for key in ("no_save", "save_interval_updates", "sharded")})
    for rank, theirs in enumerate(everyone := ranks.gather(shared)):
        for key, value in theirs.items():
            if value != everyone[0][key]:
                message = (
                    f"Ranks 0 and {rank} differ in {key}: {everyone[0][key]} and {value}. "
                    "Give every node the same command, and a random sweeper a seed."
                )
                raise ranks.on_every_rank(ConfigError(message))
