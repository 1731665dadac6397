"""Gradients that wait in `.grad`, as in torch."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from halfstep.ops.formats.gradients import plain_gradient
from halfstep.ops.formats.moments import MomentFormat
from halfstep.ops.rule import Hyper
from halfstep.ops.step import phases
from halfstep.ops.step.result import StepResult, decide, scalar_dtype
from halfstep.ops.step.slot import Stage
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.common.parameters import gradient_dtype, parameters_of
from halfstep.optimizers.common.planner import Planner
from halfstep.optimizers.state.recipe import Recipe

if TYPE_CHECKING:
    from halfstep.optimizers.base import FusedOptimizer

_grad = attrgetter("grad")


class Settings(NamedTuple):
    """The groups' options as they are now, one of each for each group, and what all groups share."""

    recipes: Sequence[Recipe]
    hypers: Sequence[Hyper]
    scale: float | Tensor | None
    max_norm: float | None


class NativeGradients:
    """In the weight's dtype. The other modes override what they do differently."""

    name: ClassVar[str] = "native"
    #: Whether `.grad` is None after backward, so that nothing outside the optimizer can unscale, clip or reduce it.
    takes_gradients: ClassVar[bool] = False

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self.optimizer: Any = weakref.proxy(optimizer)
        self.planner = Planner(optimizer)

    def attach(self) -> None:
        """Takes up any parameters that are new."""

    def detach(self) -> None:
        """Leaves the parameters as it found them."""

    def discard(self) -> None:
        """Does what `zero_grad` does to `.grad`."""

    def add_state(self, param: Tensor) -> None:
        """Makes the state that this mode keeps."""

    def stages_in_backward(self, param: Tensor) -> list[Stage]:
        """The kernels that this mode needs beside those of the update."""
        return []

    def format_for(self, param: Tensor) -> MomentFormat:
        return plain_gradient(gradient_dtype(param))

    def bytes_for(self, param: Tensor) -> int:
        return local_part(param).numel() * gradient_dtype(param).itemsize

    def step(self, scale: float | Tensor | None) -> StepResult:
        return self.whole_step(self.optimizer._settings(scale), self.waiting())

    def waiting(self) -> dict[int, Tensor]:
        """The gradients in `.grad`, by position."""
        grads = list(map(_grad, parameters_of(self.optimizer.param_groups)))
        return dict(compress(enumerate(grads), map(is_not, grads, repeat(None))))

    def whole_step(self, settings: Settings, grads: Mapping[int, Tensor]) -> StepResult:
        if not grads:
            return self._step_without_gradients(settings)
        selection, sources = self.planner.select(settings.recipes, grads)
        step = phases.Step(selection, sources, settings.hypers, settings.scale, settings.max_norm)
        step.transform = self.optimizer.transform_directions
        return step.run(phases.ORDINARY).result or selection.unmeasured

    @property
    def device(self) -> torch.device:
        params = (param for group in self.optimizer.param_groups for param in group["params"] if not is_lazy(param))
        return next((local_part(param).device for param in params), torch.device("cpu"))

    def total(self, values: Tensor) -> Tensor:
        """Sums one value for each parameter, over the ranks that hold other parameters too."""
        return self.optimizer._norm_ranks.total(values, [len(group["params"]) for group in self.optimizer.param_groups])

    def _step_without_gradients(self, settings: Settings) -> StepResult:
        if settings.scale is None and not settings.max_norm:
            return StepResult.unmeasured(self.device)
        count, device = len(parameters_of(self.optimizer.param_groups)), self.device
        sums = torch.zeros(count + 1, dtype=scalar_dtype(device), device=device)
        scale = 1.0 if settings.scale is None else settings.scale
        return decide(sums, scale, settings.max_norm or 0, self.total(sums[:count]))  # other ranks may have some
