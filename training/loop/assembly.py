"""Builds a run's parts from its config, and restores them if there is a checkpoint."""

from __future__ import annotations

import logging
import math
import numbers
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from halfstep.errors import ConfigError
from halfstep.integrations.full_precision import load_full_precision
from halfstep.integrations.saving.reading import reading
from halfstep.training import ranks
from halfstep.training.checkpoint.state import TrainingState
from halfstep.training.loop.batches import Batches
from halfstep.training.model.building import build_model, forget_low_bits
from halfstep.training.model.devices import (
    choose_device,
    describe_device,
    launch_pending,
    require_room,
    seed_device,
    xla_hardware,
)
from halfstep.training.model.execution import set_up_execution
from halfstep.training.model.precision import Precision
from halfstep.training.optimization.updater import Updater
from halfstep.training.ranks.strategies import build_strategy
from halfstep.training.schedules import SCHEDULES
from halfstep.training.settings.config import RunConfig
from halfstep.training.tasks import TASKS

log = logging.getLogger("halfstep")

_NOT_THE_FILES_FAULT = (MemoryError, RuntimeError)  # torch runs out of memory with the second


@dataclass(frozen=True)
class Assembly:
    state: TrainingState
    module: torch.nn.Module  # the model as the strategy wrapped it
    batches: Batches
    lr_of: Callable[[int], float]
    precision: Precision
    device: torch.device
    notes: list[str]  # on compiling and recomputing, for the log


def assemble(config: RunConfig, checkpoint: Path, swept_keys: list[str]) -> Assembly:
    with ranks.failing_together():
        device = choose_device(config.common)
        precision = Precision(config.precision, device)
        streams = config.common.stream_weights and device.type == "cuda"
        strategy = build_strategy(config.comm, config.optimizer.get("gradients"), streams)
        if strategy.ranks_differ and config.checkpoint.sharded:
            raise ConfigError("Under comm=bmuf each rank has its own weights, so checkpoint.sharded must be false.")
        # The same seed gives every rank the same first weights.
        seed_device(device, config.common.seed)
        entry, settings = TASKS.resolve(config.task)
        task = entry.cls(**settings.keywords())
        batches = Batches(task, config.dataset, config.common.seed, device)
        lr_of = _build_schedule(config, len(batches.train_samples))

    model = build_model(task, precision.weights, device, strategy)
    with ranks.failing_together():
        notes = set_up_execution(model, task.layers(model), config.common, device, strategy.shards)
    module = strategy.wrap(model, device)
    found = ranks.gather(checkpoint.exists())
    with ranks.failing_together():
        if len(set(found)) > 1:
            raise ConfigError(f"Only some ranks can see {checkpoint}. Put checkpoint.save_dir on a shared file system.")
        updater = Updater(model, config, device, strategy)
        require_room(updater.bytes_per_param() * updater.local_size, device, "Weights, gradients and optimizer state")
        if not found[0]:
            load_full_precision(model, updater.optimizer)
        forget_low_bits(model)
        strategy.attach(updater.optimizer)
    state = TrainingState(config, task, model, updater, strategy)

    with ranks.failing_together():
        if found[0]:
            with reading(checkpoint, passing=_NOT_THE_FILES_FAULT):
                state.resume(checkpoint, swept_keys)
        elif config.checkpoint.finetune_from_model is not None:
            source = Path(os.path.expanduser(config.checkpoint.finetune_from_model))
            with reading(source, passing=_NOT_THE_FILES_FAULT):
                state.load_weights(source)
            forget_low_bits(model)
        updater.adapter.prepare()
    launch_pending(device)
    return Assembly(state, module, batches, lr_of, precision, device, notes)


def describe(run: Assembly) -> None:
    config, updater = run.state.config, run.state.updater
    cost = f", {updater.bytes_per_param():.2f} bytes per parameter" if updater.adapter.is_fused else ""
    log.info("Optimizer %s on the %s backend%s", config.optimizer["_name"], updater.adapter.backend, cost)
    size = sum(param.numel() for param in updater.params.values())
    details = "; ".join([str(run.precision), f"scaler {config.scaler['_name']}", *run.notes])
    log.info("%s parameters on %s: %s", f"{size:,}", describe_device(run.device), details)
    for line in updater.describe():
        log.info("%s", line)
    spread = f" on {ranks.count()} ranks, comm={config.comm['_name']}" if ranks.count() > 1 else ""
    log.info(
        "%s training samples, %d per update%s", f"{len(run.batches.train_samples):,}", global_batch(config), spread
    )
    if not ranks.is_distributed() and config.comm["_name"] != "flat":
        log.warning("comm=%s has no effect without torchrun", config.comm["_name"])
    if config.common.tpu and (hardware := xla_hardware()) != "TPU":
        log.warning(
            "common.tpu=true, but XLA runs on the %s. On a TPU machine, install halfstep's `tpu` extra", hardware
        )


def global_batch(config: RunConfig) -> int:
    return config.dataset.batch_size * config.optimization.update_freq * ranks.count()


def _build_schedule(config: RunConfig, epoch_size: int) -> Callable[[int], float]:
    entry, settings = SCHEDULES.resolve(config.lr_scheduler)
    schedule = entry.cls(config.optimization.max_update, **settings.keywords())
    peaks, batch = config.optimization.lr_by_epoch(), global_batch(config)

    def lr_of(update: int) -> float:
        lr = schedule(update, peaks[min((update - 1) * batch // epoch_size, len(peaks) - 1)])
        if not (isinstance(lr, numbers.Real) and 0 <= float(lr) < math.inf):
            message = f"lr_scheduler={entry.name} gave {lr!r} for update {update}, not a finite number of at least 0."
            raise ranks.on_every_rank(ConfigError(message))
        return float(lr)

    return lr_of
