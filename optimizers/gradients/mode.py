"""`gradients="native"`, where gradients wait in `.grad` as in torch, and what the other modes share with it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from halfstep.ops.formats.gradients import plain_gradient
from halfstep.ops.formats.moments import MomentFormat
from halfstep.ops.step import phases
from halfstep.ops.step.launch import Step
from halfstep.ops.step.plan import Selection
from halfstep.ops.step.result import StepResult, decide, scalar_dtype
from halfstep.ops.step.slot import Stage
from halfstep.ops.tensors.sharding import local_part
from halfstep.ops.tracing.rules import refuse_changed_formula
from halfstep.optimizers.common import callers
from halfstep.optimizers.common.options import clip_norm_of, hyper_of
from halfstep.optimizers.gradients.planner import Planner
from halfstep.optimizers.gradients.streams import Streams
from halfstep.optimizers.gradients.worker import Worker
from halfstep.optimizers.state import low_bits
from halfstep.optimizers.state.store import StateStore
from halfstep.torch_compat import accumulation_hooks, never_compiled_hook


class GradientMode:
    name: ClassVar[str] = "native"
    #: Whether one step may follow several backward passes.
    accumulates: ClassVar[bool] = True
    #: The step that backward has begun, in the modes that take gradients from `.grad`.
    open: Any = None

    def __init__(self, store: StateStore) -> None:
        self.store = store
        self.streams = Streams()
        self.worker = Worker()
        self.planner = Planner(store, self.streams)
        self.hook = partial(_after_accumulation, weakref.ref(self))
        #: Set before the first write, and cleared once the gradients can no longer be applied twice.
        self.half_written = False

    def step(self, scale: float | Tensor | None) -> Step:
        return self.update_all(self.new_step(scale), self.waiting())

    def attach(self) -> None:
        """Puts its hook on the parameters that lack it."""

    def detach(self) -> None:
        """Gives way to another mode or optimizer."""
        self.abandon()
        self.leave_parameters()

    def leave_parameters(self) -> None:
        """Leaves them as it found them."""

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():
            self.leave_parameters()

    def take(self, param: Tensor) -> None:
        """Called by the hook, after autograd has added to the parameter's `.grad`."""

    def check_idle(self) -> None:
        """Refuses to be replaced in the middle of a step."""
        self.check_whole()

    def finish_work(self) -> Exception | None:
        """Waits for the worker, and returns its error."""
        error = self.worker.finish()
        self.half_written |= error is not None  # it has dropped gradients
        return error

    def check_whole(self) -> None:
        """Waits for the worker, and refuses to go on from a step that failed half way."""
        if error := self.finish_work():
            raise error
        if self.half_written:
            raise RuntimeError(
                "The last step failed while it was writing, so some weights and moments have moved and others have "
                "not. Load a checkpoint, or call optimizer.abandon_step() to go on from there."
            )

    def abandon(self) -> None:
        """Drops whatever waits for a step, apart from real gradients in `.grad`."""
        self.finish_work()

    def forget(self) -> None:
        """Called after the state was loaded."""
        self.half_written = False
        self.planner.forget()

    def add_state(self, param: Tensor) -> None:
        """Makes the state that this mode keeps."""

    def stages_in_backward(self, param: Tensor) -> list[Stage]:
        """The kernels that this mode needs beside those of the update."""
        return []

    def format_for(self, param: Tensor) -> MomentFormat:
        return plain_gradient(gradient_dtype(param))

    def bytes_for(self, param: Tensor, offloaded: bool) -> int:
        """Of a gradient that waits for the step, on the device."""
        return local_part(param).numel() * self.format_for(param).dtype.itemsize

    def bucket_bytes(self) -> int:
        return 0

    def waiting(self) -> dict[int, Tensor]:
        """The gradients in `.grad`, by position."""
        return {position: grad for position, param in enumerate(self.store.params) if (grad := param.grad) is not None}

    def new_step(self, scale: float | Tensor | None) -> Step:
        """Reads the groups' options, and checks all that a step can refuse before it has seen a gradient."""
        self.check_whole()
        self.store.begin_step()
        groups = self.store.groups
        recipes = []
        hypers = []
        for group in groups:
            self.store.rules.check_group(group)
            recipes.append(recipe := self.store.rules.recipe_for(group))
            refuse_changed_formula(recipe.rule, group["backend"])
            hypers.append(hyper_of(group, recipe.rule))
        step = Step(hypers, scale, clip_norm_of(groups))
        if step.measures:
            callers.refuse_hidden_shards(groups)
        elif any(recipe.rule.layerwise for recipe in recipes):
            callers.refuse_flat_shards(groups)
        self.planner.follow_groups(recipes)
        return step

    def total(self, values: Tensor) -> Tensor:
        """Sums one value for each parameter, over the ranks that hold other parameters too."""
        return self.store.norm_ranks.total(values, self.store.group_sizes)

    def update_all(self, step: Step, grads: Mapping[int, Tensor], coded: bool = False) -> Step:
        """Measures the gradients together, and applies them."""
        step.positions = tuple(grads)
        if not grads:
            self._decide_without_gradients(step)
            return step
        selection = self.planner.point(step, grads, coded)
        if step.measures:
            phases.measure(selection, step, self.total if self.store.norm_ranks else None)
        step.result = step.result or selection.unmeasured
        self.write(selection, step)
        return step

    def write(self, selection: Selection, step: Step) -> None:
        """Moves the weights."""
        self.half_written = True
        try:
            phases.update(selection, step)
            if selection.two_stage:
                self.store.rules.transform_directions(selection.two_stage, phases.Stages(self.planner.plan, step))
        finally:
            step.sources = {}
            torch.autograd.graph.increment_version(selection.params)  # the kernels write behind autograd's back
            low_bits.note_update(selection.with_low_bits)

    def _decide_without_gradients(self, step: Step) -> None:
        device = self.store.device
        step.result = StepResult.unmeasured(device)
        if step.measures:
            padded = torch.zeros(len(self.store.params) + 1, dtype=scalar_dtype(device), device=device)
            step.sums = padded[:-1]
            step.result = decide(padded, step.divisor, step.max_norm or 0, self.total(step.sums))  # for other ranks


def modes_of(param: Tensor) -> list[GradientMode]:
    """Those that have their hook on this parameter."""
    hooks = [hook for hook in accumulation_hooks(param).values() if getattr(hook, "func", None) is _after_accumulation]
    return [mode for hook in hooks if (mode := hook.args[0]()) is not None]


def detach_others(params: Iterable[Tensor], newer: GradientMode) -> None:
    """An optimizer that its user has dropped may live on in a scheduler, and must not go on with its hooks."""
    for mode in {mode for param in params for mode in modes_of(param)} - {newer}:
        mode.detach()


def gradient_dtype(param: Tensor) -> torch.dtype:
    """The dtype of the parameter's `.grad` after backward."""
    is_widened = param.dtype.itemsize == 2 and any(mode.name == "fp32" for mode in modes_of(param))
    return torch.float32 if is_widened else getattr(param, "grad_dtype", None) or param.dtype


@never_compiled_hook
def _after_accumulation(reference: weakref.ref[GradientMode], param: Tensor) -> None:
    if (mode := reference()) is not None:
        mode.take(param)
