"""Finds the model and the optimizer inside the wrappers that torch and the frameworks put around them."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from halfstep.errors import ConfigError

# What torch.compile and activation checkpointing add to a name, at any depth.
_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
_REPLICATORS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def plain_model(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a model (a torch.nn.Module), not {type(model).__name__}.")
    if isinstance(model, _REPLICATORS):
        return plain_model(model.module)
    for name in ("_orig_mod", "_original_module"):  # torch.compile's and Lightning Fabric's
        if (inner := model._modules.get(name)) is not None:
            return plain_model(inner)
    return model


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def unwrap_optimizer(optimizer: Any) -> Any:
    """The optimizer inside Accelerate's or Lightning's wrapper, where `last_step` and `averaged_weights` are.

    Any other optimizer is returned as it is.
    """
    members = getattr(optimizer, "__dict__", {})
    if "_optimizer" in members:  # Lightning's wrappers, which also inherit from the class that they wrap
        return unwrap_optimizer(members["_optimizer"])
    if "optimizer" in members and not holds_low_bits(optimizer):  # Accelerate's, and not MasterWeights
        return unwrap_optimizer(members["optimizer"])
    return optimizer


def holds_low_bits(optimizer: Any) -> bool:
    return hasattr(type(optimizer), "set_full_precision")


def matching_parameters(model: nn.Module, patterns: str | Iterable[str], argument: str) -> set[int]:
    """The ids of the parameters that these shell-style patterns name, or whose modules they name."""
    named = [(plain_name(name), param) for name, param in model.named_parameters(remove_duplicate=False)]
    found: set[int] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = {id(param) for name, param in named if is_named_by(name, pattern)}
        if not matches:
            examples = ", ".join(name for name, _ in named[:3])
            raise ConfigError(f"{argument} has {pattern!r}, which names no parameter. Their names begin: {examples}.")
        found |= matches
    return found


def is_named_by(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
