"""Everything that a run must save to continue exactly, and what a checkpoint must match to be loaded."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from halfstep.errors import ConfigError
from halfstep.ops.tensors.sharding import is_sharded, placed_like
from halfstep.training import ranks
from halfstep.training.checkpoint.file import LAST_CHECKPOINT, read_checkpoint, write_checkpoint
from halfstep.training.config import RunConfig
from halfstep.training.strategies import Strategy
from halfstep.training.tasks import Task
from halfstep.training.updater import Updater

log = logging.getLogger("halfstep")

_SECTIONS = {
    "model",
    "optimizer",
    "scaler",
    "comm",
    "full_precision",
    "other_ranks",
    "progress",
    "requires",
    "settings",
}


@dataclass
class Progress:
    steps: int = 0  # attempted
    updates: int = 0  # applied; under BMUF, attempted
    skipped: int = 0
    samples: int = 0  # the position in the stream of training samples
    valid_loss: float | None = None
    step_time_ms: float | None = None


@dataclass
class TrainingState:
    config: RunConfig
    task: Task
    model: nn.Module
    updater: Updater
    strategy: Strategy
    progress: Progress = field(default_factory=Progress)

    def save(self, path: Path) -> None:
        """Every rank calls this, and rank 0 writes one file."""
        own = {
            "model": self.model.state_dict(),
            "optimizer": self.updater.optimizer.state_dict(),
            "scaler": self.updater.scaler.state_dict(),
            "comm": self.strategy.state_dict(),
        }
        first = ranks.rank() == 0
        own = _gather_to_host(own, keep=first or self.strategy.ranks_differ)
        full_precision = _gather_to_host(self.updater.full_precision(), keep=first)
        other_ranks = ranks.gather_on_first(None if first else own)[1:] if self.strategy.ranks_differ else []
        contents = {
            **own,
            "full_precision": full_precision,
            "other_ranks": other_ranks,
            "progress": dataclasses.asdict(self.progress),
            "requires": self._requirements(),
            "settings": dict(_flatten(dataclasses.asdict(self.config))),
        }
        with ranks.failing_together():
            if first:
                write_checkpoint(path, contents)

    def resume(self, path: Path, swept_keys: list[str]) -> None:
        saved = self._read(path)
        for what, value in self._requirements().items():
            if saved["requires"][what] != value:
                raise ConfigError(
                    f"Cannot resume from {path}: its {what} is {saved['requires'][what]}, and this run's is {value}. "
                    "To take only its weights, give it as checkpoint.finetune_from_model, with a new save_dir."
                )
        settings = dict(_flatten(dataclasses.asdict(self.config)))
        changes = {
            key: f"{key}, from {saved['settings'][key]} to {value}"
            for key, value in settings.items()
            if saved["settings"].get(key, value) != value
        }
        for key, change in changes.items():
            # Jobs are numbered, so other values or another order would pass one job's result off as another's.
            if any(f"{key}.".startswith(f"{swept.lstrip('+')}.") for swept in swept_keys):
                raise ConfigError(
                    f"{path} belongs to a job of another sweep: a swept setting differs ({change}). "
                    "Sweep the same values in the same order, or use a new folder."
                )
        own = [saved, *saved["other_ranks"]][ranks.rank() if self.strategy.ranks_differ else 0]
        self._load_model(own["model"])
        try:
            self.updater.load_optimizer_state(self._sharded_optimizer_state(own["optimizer"]))
            self.strategy.load_state_dict(own["comm"])
            if "scaler._name" not in changes:
                self.updater.scaler.load_state_dict(own["scaler"])
        except ValueError as error:
            raise ConfigError(f"Cannot resume from {path}: {error}") from None
        self.progress = Progress(**saved["progress"])
        log.info("Resumed from %s at update %d", path, self.progress.updates)
        for key, change in changes.items():
            if key != "checkpoint.save_dir":
                log.info("Changed since the checkpoint: %s", change)

    def load_weights(self, path: Path) -> None:
        """Takes the weights, low bits included, and nothing else."""
        path = path / LAST_CHECKPOINT if path.is_dir() else path
        saved = self._read(path)
        weights = dict(saved["model"])
        # A tied weight is saved under each of its names, but its fp32 value only under the first.
        first_names = {param: name for name, param in self.model.named_parameters()}
        for name, param in self.model.named_parameters(remove_duplicate=False):
            weights[name] = saved["full_precision"].get(first_names[param], weights[name])
        self._load_model(weights)
        for name, param in self.updater.params.items():
            self.updater.set_full_precision(name, placed_like(weights[name].float().to(param.device), param))
        log.info("Took the weights of %s, from its update %d", path, saved["progress"]["updates"])

    def _requirements(self) -> dict[str, str]:
        masters = " with master weights" if self.updater.backend == "torch+masters" else ""
        replicas = f"BMUF on {ranks.count()} ranks" if self.strategy.ranks_differ else "one set of weights"
        return {
            "optimizer": self.updater.rule + masters,
            "precision.weights": self.config.precision.weights,
            "comm": replicas,
        }

    def _read(self, path: Path) -> dict[str, Any]:
        saved = read_checkpoint(path, mmap=ranks.count() > 1)
        missing = _SECTIONS - saved.keys()
        if missing:
            raise ConfigError(f"{path} is not a checkpoint of this trainer: it lacks {', '.join(sorted(missing))}.")
        difference = next(self._model_differences(saved), None)
        if difference is not None:
            raise ConfigError(
                f"The checkpoint {path} is of a different model: {difference}. "
                "Use the task settings that it was saved with, or another checkpoint.save_dir."
            )
        return saved

    def _model_differences(self, saved: dict[str, Any]) -> Iterator[str]:
        theirs, ours = (
            {name: list(value.shape) for name, value in state.items() if isinstance(value, Tensor)}
            for state in (saved["model"], self.model.state_dict())
        )
        for name in {**theirs, **ours}:
            if theirs.get(name) != ours.get(name):
                yield f"{name} is {theirs.get(name, 'absent')} there and {ours.get(name, 'absent')} here"
        for key, value in _flatten({"task": {key: self.config.task[key] for key in self.task.model_keys}}):
            if saved["settings"].get(key, value) != value:
                yield f"{key} is {saved['settings'][key]} there and {value} here"

    def _load_model(self, weights: Mapping[str, Any]) -> None:
        current = self.model.state_dict()
        self.model.load_state_dict({name: placed_like(value, current[name]) for name, value in weights.items()})

    def _sharded_optimizer_state(self, saved: dict[str, Any]) -> dict[str, Any]:
        params = list(self.updater.params.values())
        state = {
            index: {
                key: placed_like(value, params[index]) if isinstance(value, Tensor) and value.dim() else value
                for key, value in entry.items()
            }
            for index, entry in saved["state"].items()
        }
        return {**saved, "state": state}


def _gather_to_host(state: Any, keep: bool) -> Any:
    """`state` with whole CPU tensors. Every rank must call this; those that do not `keep` it get Nones."""

    def gather(tensor: Any) -> Tensor | None:
        whole = tensor.full_tensor() if is_sharded(tensor) else tensor
        return whole.detach().cpu() if keep else None

    return tree_map_only(Tensor, gather, state)


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Dotted keys and their values as text, so that no object of a plugin's config reaches a checkpoint."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", str(value)
