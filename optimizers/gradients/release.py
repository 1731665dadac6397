"""`gradients="release"`: backward updates each weight and frees its gradient, and `step()` only finishes."""

from __future__ import annotations

import functools
import weakref

import torch
from torch import Tensor

from halfstep.ops.step import phases
from halfstep.ops.step.launch import Step
from halfstep.ops.step.result import StepResult, scalar_dtype
from halfstep.ops.step.shares import Shares
from halfstep.optimizers.common.parameters import is_trainable
from halfstep.optimizers.gradients.history import History
from halfstep.optimizers.gradients.hooks import HookedGradients
from halfstep.optimizers.gradients.open_step import Bucket, OpenStep, Place
from halfstep.optimizers.gradients.recomputation import guarded_subclass, unguard
from halfstep.optimizers.gradients.scales import announced_scale
from halfstep.optimizers.state.store import StateStore
from halfstep.torch_compat import current_backward, version_of


class ReleasedGradients(HookedGradients):
    name = "release"
    accumulates = False

    def __init__(self, store: StateStore) -> None:
        super().__init__(store)
        self._history = History(store, self.streams)
        self._updated: list[Tensor] = []  # by the pass that is running
        self._guarded_subclass = functools.cache(functools.partial(guarded_subclass, weakref.proxy(store)))

    def forget(self) -> None:
        self.abandon()  # a rollback after a batch that went wrong
        super().forget()

    def abandon(self) -> None:
        unguard(self._updated)
        super().abandon()

    def add_state(self, param: Tensor) -> None:
        if self.store.groups[0]["max_grad_norm"]:
            self._history.add_to_state(param)

    def bytes_for(self, param: Tensor, offloaded: bool) -> int:
        return 0

    @torch.no_grad()
    def begin(self, scale: float | Tensor | None) -> None:
        device = self.store.device
        step = self._step = self.new_step(announced_scale(device) if scale is None else scale)
        self._settings = _settings_of(step)
        if step.measures:
            history = self._history.read(self.params, self.trained) if step.max_norm else None
            count = max(len(self.params), 1)
            step.shares = Shares(count, device, step.divisor, step.max_norm, history, self._even_shares(device))

    def reenter(self, step: OpenStep, place: Place) -> None:
        if not (step.failed or place in step.taken or step.ended not in (None, current_backward())):
            return
        if step.failed:
            self.notice_edits()
        if step is self.open:
            raise self._second_gradient(place)

    def leave(self, step: OpenStep) -> None:
        if step.ended is not None or step.failed:
            unguard(self._updated)

    def drop(self, step: OpenStep, places: list[Place]) -> None:
        is_forgiven = step.failed and len(places) == len(step.taken)
        self.abandon()
        if not is_forgiven:
            raise RuntimeError(
                f"The gradient of the {self.store.describe(places[0].position)} was cleared before step(), but with "
                "gradients='release' backward applies it. To be able to drop a gradient, use gradients='int8'."
            )

    def pass_on(self, bucket: Bucket) -> None:
        params = [self.params[position] for position in bucket.grads]
        super().pass_on(bucket)
        if current_backward() is not None:
            for param in params:
                self._updated.append(param)
                param.__class__ = self._guarded_subclass(type(param))

    def consume(self, grads: dict[int, Tensor], batch: int) -> None:
        step = self._step
        selection = self.planner.point(step, grads)
        if step.shares:
            phases.measure_by_shares(selection, step, step.shares)
        self.write(selection, step)

    def step(self, scale: float | Tensor | None) -> Step:
        self.store.refuse_while_averaged()
        with self.lock:
            unguard(self._updated)
            open_step = self.resume(scale)
            try:
                self._check_unchanged(open_step, scale)
            except RuntimeError:
                self.abandon()
                raise
            self.drain(open_step)
            step = self._step
            step.positions = [place.position for place in open_step.taken]
            self.half_written = True
            self._conclude(step)
            self.abandon()
            return step

    def _second_gradient(self, place: Place) -> RuntimeError:
        return RuntimeError(
            f"The {self.store.describe(place.position)} got a second gradient, or one from a second backward(), before "
            "step(). But gradients='release' has already applied the first. To accumulate batches, use "
            "gradients='int8'. For a weight that checkpointed blocks share, pass use_reentrant=False. After a batch "
            "that failed or was dropped, call step() to finish it, or abandon_step()."
        )

    def _even_shares(self, device: torch.device) -> Tensor | None:
        """Where ranks hold different parameters, shares that sum to 1 over them all, found without asking them."""
        groups = self.store.groups
        counts = [self.store.norm_ranks.count(number) for number in range(len(groups))]
        if max(counts) == 1:
            return None
        parts = []
        for group, count in zip(groups, counts, strict=True):
            sharers = len(groups) * count * max(sum(map(is_trainable, group["params"])), 1)
            parts.append(torch.full((len(group["params"]),), 1 / sharers, dtype=scalar_dtype(device), device=device))
        return torch.cat(parts)

    def _check_unchanged(self, open_step: OpenStep, scale: float | Tensor | None) -> None:
        """What `step()` is told comes too late for the weights that backward has updated."""
        if (self._step.scale is None) != (scale is None):
            knew = "backward" if scale is None else "step()"
            raise RuntimeError(
                f"With gradients='release', backward updates the weights, but only {knew} knew the loss scale. "
                "Use one of halfstep's scalers: scaler.scale(loss).backward(), then scaler.step(optimizer)."
            )
        if _settings_of(self.new_step(scale)) != self._settings:
            raise RuntimeError(
                "The learning rate or another option changed between backward() and step(), but with "
                "gradients='release' backward has already updated the weights. Set it before backward()."
            )
        for place in open_step.taken.keys() - open_step.covered:  # something was added to its placeholder
            raise self._second_gradient(place)

    def _conclude(self, step: Step) -> None:
        if step.shares is None:
            step.result = StepResult.unmeasured(self.store.device)
            return
        self.streams.record(vars(step.shares).values())  # the step may end on another stream than it began on
        step.sums = step.shares.sums
        step.result, history = step.shares.conclude(self.total)
        if history is not None:
            self._history.write(self.params, self.trained, history)


def _settings_of(step: Step) -> list[object]:
    """To compare with later. A tensor's version stands for its value, which the host would have to wait for."""
    values = [value for hyper in step.hypers for value in vars(hyper).values()]
    return [
        step.max_norm,
        *((id(value), version_of(value)) if isinstance(value, Tensor) else value for value in values),
    ]
