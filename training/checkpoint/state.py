"""Everything that a run must save to continue exactly, and what a checkpoint must match to be loaded."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from halfstep.errors import ConfigError
from halfstep.integrations.full_precision import load_full_precision
from halfstep.training import ranks
from halfstep.training.checkpoint.optimizer_state import is_regrouped, load_optimizer, names_by_group
from halfstep.training.checkpoint.store import Checkpoint, CheckpointWriter
from halfstep.training.model.building import tied_names
from halfstep.training.optimization.updater import Updater
from halfstep.training.ranks.strategies import Strategy
from halfstep.training.settings.config import RunConfig
from halfstep.training.settings.dotted import BOOKKEEPING, EXECUTION, as_text, changes_between, flatten
from halfstep.training.tasks import Task

log = logging.getLogger("halfstep")


@dataclass
class Progress:
    steps: int = 0  # attempted
    updates: int = 0  # applied; under BMUF, attempted
    skipped: int = 0
    samples: int = 0  # the position in the stream of training samples
    valid_loss: float | None = None
    step_time_ms: float | None = None

    def __post_init__(self) -> None:
        counts = (self.steps, self.updates, self.skipped, self.samples)
        has_counts = all(isinstance(count, int) and 0 <= count < 2**63 for count in counts)
        if not has_counts or not all(isinstance(each, float | None) for each in (self.valid_loss, self.step_time_ms)):
            raise ValueError("its progress is not a set of counts")


@dataclass
class TrainingState:
    config: RunConfig
    task: Task
    model: nn.Module
    updater: Updater
    strategy: Strategy
    progress: Progress = field(default_factory=Progress)
    valid_loss_averaged: float | None = None
    #: The settings that differ from those of the checkpoint that this run resumed, bookkeeping aside.
    changes: list[str] = field(default_factory=list)
    #: Every setting that has changed in the course of training, and when.
    history: list[str] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return self.progress.updates >= self.config.optimization.max_update

    def save(self, path: Path) -> None:
        """Every rank calls this."""
        first, sharded = ranks.rank() == 0, self.config.checkpoint.sharded
        sharded = self.strategy.shards if sharded is None else sharded
        writer = CheckpointWriter(path, sharded, keep=first or self.strategy.ranks_differ)
        optimizer = dict(self.updater.optimizer.state_dict())
        entries = optimizer.pop("state")
        state = {key: writer.add(f"optimizer.state.{key}", entry.items()) for key, entry in entries.items()}
        weights = self.model.state_dict()  # updated in place, because it also carries the modules' versions
        weights.update(writer.add("model", weights.items()))
        own = {
            "model": weights,
            "optimizer": {"state": state, **writer.on_host(optimizer)},
            "scaler": self.updater.scaler.state_dict(),
            "comm": writer.on_host(self.strategy.state_dict()),
        }
        contents = {
            **own,
            "full_precision": writer.add("full_precision", self.updater.full_precision()),
            "other_ranks": ranks.gather_on_first(None if first else own)[1:] if self.strategy.ranks_differ else [],
            "progress": dataclasses.asdict(self.progress),
            "requires": self._requirements(),
            "settings": as_text(self.config),
            # Checkpoints of the first release lack these.
            "averaged": writer.add("averaged", self.updater.averages()),
            "history": self.history,
            "optimizer_names": names_by_group(self.updater),
            "tied": tied_names(self.model),
        }
        writer.commit(contents)

    def resume(self, path: Path, swept_keys: list[str]) -> None:
        checkpoint = self._open(path)
        saved = checkpoint.contents
        for what, value in self._requirements().items():
            if saved["requires"][what] != value:
                raise ConfigError(
                    f"Cannot resume from {path}: its {what} is {saved['requires'][what]}, and this run's is {value}. "
                    "To take only its weights, give it as checkpoint.finetune_from_model, with a new save_dir."
                )
        changes = changes_between(saved["settings"], as_text(self.config))
        for key, change in changes.items():
            # Jobs are numbered, so other values or another order would pass one job's result off as another's.
            if any(f"{key}.".startswith(f"{swept.lstrip('+')}.") for swept in swept_keys):
                raise ConfigError(
                    f"{path} belongs to a job of another sweep: a swept setting differs ({change}). "
                    "Sweep the same values in the same order, or use a new folder."
                )
        own = [saved, *saved["other_ranks"]][ranks.rank() if self.strategy.ranks_differ else 0]
        self.model.load_state_dict(checkpoint.fetch("model", own["model"], self.model.state_dict()))
        try:
            if not is_regrouped(changes) and not changes.keys() & {"optimizer.adamw", "optimizer.split"}:
                self.updater.adopt_saved_split(own["optimizer"])
            load_optimizer(self.updater, checkpoint, own["optimizer"], changes)
            self.strategy.load_state_dict(own["comm"])
            if "scaler._name" not in changes:
                self.updater.scaler.load_state_dict(own["scaler"])
        except ValueError as error:
            raise ConfigError(f"Cannot resume from {path}: {error}") from None
        self.progress = Progress(**saved["progress"])
        log.info("Resumed from %s at update %d", path, self.progress.updates)
        self._note(changes, saved.get("history", []))

    def load_weights(self, path: Path) -> None:
        """Takes the weights, low bits included, and nothing else."""
        checkpoint = self._open(path)
        weights = checkpoint.weights(self.model.state_dict(), tied_names(self.model))
        load_full_precision(self.model, self.updater.optimizer, weights)
        log.info("Took the weights of %s, from its update %d", path, checkpoint.contents["progress"]["updates"])

    def _note(self, changes: dict[str, str], history: list[str]) -> None:
        self.history = list(map(str, history))
        for key, change in changes.items():
            if key != "checkpoint.save_dir":
                log.info("Changed since the checkpoint: %s", change)
            if key not in BOOKKEEPING and key != "dataset.max_valid_samples":
                self.changes.append(change)
                if key not in EXECUTION and not self.is_complete:
                    self.history.append(f"{change} after update {self.progress.updates}")

    def _requirements(self) -> dict[str, str]:
        masters = " with master weights" if self.updater.adapter.backend == "torch+masters" else ""
        replicas = f"BMUF on {ranks.count()} ranks" if self.strategy.ranks_differ else "one set of weights"
        return {
            "optimizer": self.updater.rule + masters,
            "precision.weights": self.config.precision.weights,
            "comm": replicas,
        }

    def _open(self, path: Path) -> Checkpoint:
        checkpoint = Checkpoint(path)
        difference = next(self._model_differences(checkpoint.contents), None)
        if difference is not None:
            raise ConfigError(
                f"The checkpoint {checkpoint.path} is of a different model: {difference}. "
                "Use the task settings that it was saved with, or another checkpoint.save_dir."
            )
        return checkpoint

    def _model_differences(self, saved: dict[str, Any]) -> Iterator[str]:
        theirs, ours = (
            {name: list(value.shape) for name, value in state.items() if isinstance(value, Tensor)}
            for state in (saved["model"], self.model.state_dict())
        )
        for name in {**theirs, **ours}:
            if theirs.get(name) != ours.get(name):
                yield f"{name} is {theirs.get(name, 'absent')} there and {ours.get(name, 'absent')} here"
        for key, value in flatten({"task": {key: self.config.task[key] for key in self.task.model_keys}}):
            if saved["settings"].get(key, str(value)) != str(value):
                yield f"{key} is {saved['settings'][key]} there and {value} here"
