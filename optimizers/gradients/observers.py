"""Calls that expect gradients in `.grad`. torch gives no other word of them, so they are watched for.

Each observer is installed once, by the first optimizer that frees `.grad`, and does nothing while there is none.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from halfstep.errors import ConfigError
from halfstep.optimizers.common.parameters import parameters_of
from halfstep.optimizers.gradients.mode import GradientMode, attached
from halfstep.torch_compat import never_compiled


def takers() -> list[GradientMode]:
    return [mode for mode in list(attached) if mode.frees_grad]


@functools.cache
def observe_other_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_any_step)


@functools.cache
def observe_zero_grad() -> None:
    """Makes `model.zero_grad()` drop the gradients that an optimizer has taken, as it would drop them from `.grad`."""
    original = nn.Module.zero_grad

    @functools.wraps(original)
    def zero_grad(self: nn.Module, *arguments: Any, **keywords: Any) -> None:
        original(self, *arguments, **keywords)
        _drop_gradients_of(self)

    nn.Module.zero_grad = zero_grad  # type: ignore[method-assign]


@never_compiled
def _drop_gradients_of(model: nn.Module) -> None:
    if modes := [mode for mode in takers() if mode.is_open]:
        ids = set(map(id, model.parameters()))
        for mode in modes:
            if mode.has_any(ids):
                mode.zero_grad(ids)


@never_compiled
def _before_any_step(optimizer: Optimizer, *_: Any) -> None:
    """Any other optimizer of the same parameters would find no gradients, and train nothing without a word."""
    for mode in takers():
        if any(group is mode.store.groups[0] for group in optimizer.param_groups if mode.store.groups):
            continue  # it is the mode's own optimizer, or wraps it
        if mode.has_any(set(map(id, parameters_of(optimizer.param_groups)))):
            raise ConfigError(
                f"This {type(optimizer).__name__} gets no gradients, because a {mode.store.name} with "
                f"gradients={mode.name!r} takes them during backward. Set its gradients to 'native' first."
            )
