"""Chooses the device, and hides what XLA does differently."""

from __future__ import annotations

import os

import numpy as np
import torch

from halfstep.errors import ConfigError
from halfstep.training.settings.config import CommonConfig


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


def describe_device(device: torch.device) -> str:
    return f"{device} ({xla_hardware()})" if device.type == "xla" else str(device)


def xla_hardware() -> str:
    """ "TPU" or "CPU". Without libtpu, XLA falls back to the CPU even on a TPU machine."""
    import torch_xla.runtime

    return str(torch_xla.runtime.device_type())


def require_room(size: float, device: torch.device, what: str) -> None:
    """Refuses a size beyond the host's memory. Unlike a GPU, the host would grant it and later kill the process."""
    if device.type != "cpu" or "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", ()):
        return
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > total:
        raise ConfigError(
            f"{what} would take {size / 2**30:,.1f} GiB, and this machine has {total / 2**30:,.1f} GiB of memory. "
            "Use a smaller model, smaller formats, or comm=fsdp on several machines."
        )


def is_out_of_memory(error: BaseException) -> bool:
    on_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_host or isinstance(error, (MemoryError, torch.OutOfMemoryError))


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
        raise ConfigError(
            f"common.tpu=true needs torch-xla ({error}). Install halfstep's `tpu` extra, or its `xla` extra to try "
            "XLA on a CPU."
        ) from None
    return torch_xla.device()


def _xla_device(requested: str) -> torch.device:
    if requested not in ("auto", "xla"):
        raise ConfigError(f"common.tpu=true contradicts common.device={requested}. Drop one of them.")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise ConfigError("common.tpu=true trains in one process. Start it without torchrun.")
    return start_xla()
