"""Mixes the trained model into TRL's synced reference model in fp32. In 16 bits the reference would stop moving."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from halfstep.errors import ConfigError
from halfstep.integrations.full_precision import load_full_precision, weight_reader
from halfstep.integrations.saving.widening import reshard
from halfstep.integrations.wrappers import plain_model


def synced_models(trainer: Any) -> list[nn.Module]:
    return [plain_model(callback.ref_model) for callback in _syncing_callbacks(trainer)]


def sync_every_bit(trainer: Any) -> None:
    """Gives each syncing callback of this trainer our way of mixing. It still decides when, and how much."""
    for callback in _syncing_callbacks(trainer):
        if any(param.itemsize == 2 for param in callback.ref_model.parameters()):
            callback.sync_target_model = functools.partial(_mix, trainer)


def check_followers(trainer: Any) -> None:
    """Refuses the other copies that would follow a cast model in 16 bits."""
    if getattr(trainer.args, "sync_ref_model", False) and not _syncing_callbacks(trainer):
        raise ConfigError(
            f"{type(trainer).__name__} syncs its reference model in its own way, which would stall in 16 bits. "
            "Turn sync_ref_model off, or leave dtype out."
        )
    for cls in map(type, trainer.callback_handler.callbacks):
        if cls.__module__.startswith("trl.") and "EMA" in cls.__name__:
            raise ConfigError(
                f"{cls.__name__} averages the weights in their own dtype, which would stall in 16 bits. "
                "Use ema_decay in its place, or leave dtype out."
            )


def _syncing_callbacks(trainer: Any) -> list[Any]:
    callbacks = [callback for callback in trainer.callback_handler.callbacks if hasattr(callback, "sync_target_model")]
    return [callback for callback in callbacks if isinstance(getattr(callback, "ref_model", None), nn.Module)]


@torch.no_grad()
def _mix(trainer: Any, policy: nn.Module, reference: nn.Module, share: float) -> None:
    policy = plain_model(policy)
    reference = plain_model(reference)
    reshard(policy)
    reshard(reference)
    read_policy = weight_reader(policy, trainer.optimizer)
    read_reference = weight_reader(reference)
    for (name, own), trained in zip(reference.named_parameters(), policy.parameters(), strict=True):
        mixed = read_reference(own).lerp_(read_policy(trained).to(own.device), share)
        load_full_precision(reference, None, {name: mixed}, strict=False)
