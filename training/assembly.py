"""Builds a run's parts from its config, and restores them if there is a checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from halfstep.errors import ConfigError
from halfstep.training import ranks
from halfstep.training.batches import Batches
from halfstep.training.checkpoint.state import TrainingState
from halfstep.training.config import RunConfig
from halfstep.training.devices import choose_device, launch_pending, move_model, seed_device
from halfstep.training.precision import Precision
from halfstep.training.schedules import SCHEDULES
from halfstep.training.strategies import build_strategy
from halfstep.training.tasks import TASKS
from halfstep.training.updater import Updater

log = logging.getLogger("halfstep")


@dataclass(frozen=True)
class Run:
    state: TrainingState
    module: torch.nn.Module  # the model as the strategy wrapped it
    batches: Batches
    lr_of: Callable[[int], float]
    precision: Precision
    device: torch.device


def assemble(config: RunConfig, checkpoint: Path, swept_keys: list[str]) -> Run:
    with ranks.failing_together():
        device = choose_device(config.common)
        precision = Precision(config.precision, device)
        strategy = build_strategy(config.comm)
        # The same seed gives every rank the same first weights.
        seed_device(device, config.common.seed)
        entry, settings = TASKS.resolve(config.task)
        task = entry.cls(**settings.keywords())
        batches = Batches(task, config.dataset, config.common.seed, device)
        lr_of = _build_schedule(config, len(batches.train_samples))
        model = task.build_model()
        move_model(model, device, precision.weights)

    module = strategy.wrap(model, device)
    with ranks.failing_together():
        updater = Updater(model, config, device)
    strategy.attach(updater.optimizer)
    state = TrainingState(config, task, model, updater, strategy)

    found = ranks.gather(checkpoint.exists())
    if len(set(found)) > 1:
        raise ConfigError(f"Only some ranks can see {checkpoint}. Put checkpoint.save_dir on a shared file system.")
    with ranks.failing_together():
        if found[0]:
            state.resume(checkpoint, swept_keys)
        elif config.checkpoint.finetune_from_model is not None:
            state.load_weights(Path(config.checkpoint.finetune_from_model).expanduser())
    launch_pending(device)
    return Run(state, module, batches, lr_of, precision, device)


def describe(run: Run) -> None:
    config, updater = run.state.config, run.state.updater
    cost = f", {updater.bytes_per_param():.2f} bytes per parameter" if updater.is_fused else ""
    log.info("Optimizer %s on the %s backend%s", config.optimizer["_name"], updater.backend, cost)
    size = sum(param.numel() for param in updater.params.values())
    log.info("%s parameters on %s: %s; scaler %s", f"{size:,}", run.device, run.precision, config.scaler["_name"])
    spread = f" on {ranks.count()} ranks, comm={config.comm['_name']}" if ranks.is_distributed() else ""
    log.info(
        "%s training samples, %d per update%s", f"{len(run.batches.train_samples):,}", global_batch(config), spread
    )
    if not ranks.is_distributed() and config.comm["_name"] != "flat":
        log.warning("comm=%s has no effect without torchrun", config.comm["_name"])


def global_batch(config: RunConfig) -> int:
    return config.dataset.batch_size * config.optimization.update_freq * ranks.count()


def _build_schedule(config: RunConfig, epoch_size: int) -> Callable[[int], float]:
    entry, settings = SCHEDULES.resolve(config.lr_scheduler)
    schedule = entry.cls(config.optimization.max_update, **settings.keywords())
    peaks, batch = config.optimization.lr_by_epoch(), global_batch(config)
    return lambda update: schedule(update, peaks[min((update - 1) * batch // epoch_size, len(peaks) - 1)])
