"""Chooses the device, and hides what XLA does differently."""

from __future__ import annotations

import os

import numpy as np
import torch

from halfstep.errors import ConfigError
from halfstep.training.config import CommonConfig


def choose_device(config: CommonConfig) -> torch.device:
    if config.tpu or config.device == "xla":
        return _xla_device(config.device)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    name = ("cuda" if gpus else "cpu") if config.device == "auto" else config.device
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    available = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    if torch.backends.mps.is_available():
        available.append("mps")
    if name not in available:
        raise ConfigError(
            f"common.device={config.device} asks for {name}, which this machine lacks. "
            f"Choose from: auto, {', '.join(available)}."
        )
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def move_model(model: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Casts the parameters only: buffers such as rotary frequencies need their precision."""
    first_names = {param: name for name, param in model.named_parameters()}
    aliases = {name: first_names[param] for name, param in model.named_parameters(remove_duplicate=False)}
    for param in model.parameters():
        if param.is_floating_point():
            param.data = param.data.to(dtype)
    model.to(device)
    # A move to XLA makes new parameters, one for each use of a tied weight.
    for name, first_name in aliases.items():
        if name != first_name:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(first_name))


def seed_device(device: torch.device, *key: int) -> None:
    """Seeds dropout from `key` alone, which spares checkpoints the generators' state."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "xla":
        import torch_xla

        torch_xla.manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def launch_pending(device: torch.device) -> None:
    """Ends XLA's graph here and starts it, without waiting. Other devices run as they go."""
    if device.type == "xla":
        import torch_xla

        torch_xla.sync()


def start_xla() -> torch.device:
    """Must precede the first backward pass of the process, at which autograd counts the devices for good."""
    try:
        import torch_xla
    except ImportError as error:
        raise ConfigError(f"common.tpu=true needs torch-xla ({error}). Install halfstep's `xla` extra.") from None
    return torch_xla.device()


def _xla_device(requested: str) -> torch.device:
    if requested not in ("auto", "xla"):
        raise ConfigError(f"common.tpu=true contradicts common.device={requested}. Drop one of them.")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise ConfigError("common.tpu=true trains in one process. Start it without torchrun.")
    return start_xla()
