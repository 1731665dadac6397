"""`gradients="release"`: backward updates each weight and frees its gradient, and `step()` only finishes."""

from __future__ import annotations

import torch
from torch import Tensor

from halfstep.ops.errors import warn_once
from halfstep.ops.step import phases
from halfstep.ops.step.result import StepResult, scalar_dtype
from halfstep.ops.step.shares import Shares
from halfstep.optimizers.common.callers import grad_scaler_refusal
from halfstep.optimizers.common.parameters import is_trainable
from halfstep.optimizers.engine.interrupts import uninterrupted
from halfstep.optimizers.engine.outcome import Outcome
from halfstep.optimizers.gradients import scales
from halfstep.optimizers.gradients.history import History
from halfstep.optimizers.gradients.hooks import HookedGradients
from halfstep.optimizers.gradients.observers import takers
from halfstep.optimizers.gradients.open_step import OpenStep
from halfstep.optimizers.gradients.recomputation import UpdatedWeights, guarded_class
from halfstep.optimizers.state.store import Settings, StateStore


class _ReleasedStep(OpenStep):
    def __init__(self, captured: bool, params: list[Tensor], settings: Settings, updated: UpdatedWeights) -> None:
        super().__init__(captured)
        self.params, self.settings, self.updated = params, settings, updated
        self.trained = list(map(is_trainable, params))
        self.scaler: object = None
        self.shares: Shares | None = None
        self.applied: set[int] = set()  # positions

    def close(self) -> None:
        self.updated.unguard()


class ReleasedGradients(HookedGradients[_ReleasedStep]):
    name, accumulates = "release", False

    def __init__(self, store: StateStore) -> None:
        super().__init__(store)
        self._guarded_class = guarded_class(store.weak_namer())
        self._history = History(store)
        scales.observe_grad_scaler()

    def check_idle(self) -> None:
        if self.open is not None:
            raise RuntimeError("Backward has already updated some weights. Call step() before changing `gradients`.")

    def zero_grad(self, ids: set[int] | None = None) -> None:
        """A batch whose backward pass has ended is already applied, so the next one is refused until `step()`."""
        if self.open is not None and self.open.has_failed:
            self.abandon()

    def forget(self) -> None:
        super().forget()
        self.abandon()  # a rollback after a batch that went wrong

    def add_state(self, param: Tensor) -> None:
        if self.store.groups[0]["max_grad_norm"]:
            self._history.add_to_state(param)

    def bytes_for(self, param: Tensor, offloaded: bool) -> int:
        return 0

    @torch.no_grad()
    def begin(self, captured: bool, scale: float | Tensor | None) -> _ReleasedStep:
        announcement = scales.announced_here(self.store.device) if scale is None else None
        if announcement is not None and announcement.divisor is None:
            raise grad_scaler_refusal(self.name)
        settings = self.store.settings(announcement.divisor if announcement else scale)
        self.planner.follow_groups(settings.recipes)
        step = _ReleasedStep(captured, self.store.params, settings, UpdatedWeights(self._guarded_class))
        step.scaler, step.shares = announcement and announcement.scaler, self._shares(step)
        return step

    def enter_backward(self, step: _ReleasedStep) -> None:
        self._check_unchanged(step)
        announcement = scales.announced_here(self.store.device)
        if (announcement and announcement.scaler) is not step.scaler:
            raise RuntimeError(
                "With gradients='release', the backward passes of one step must all be scaled by the same scaler, or "
                "by none. After a batch that failed or was dropped, call step() to finish it."
            )

    def arrive(self, step: _ReleasedStep, param: Tensor, position: int) -> None:
        if position in step.applied or step.holds(param):
            raise self._second_gradient(position)

    def consume(self, step: _ReleasedStep, grads: dict[int, Tensor]) -> None:
        selection, sources = self.planner.select(grads)
        run = phases.Step(selection, sources, step.settings.hypers, shares=step.shares)
        run.transform, positions = self.store.rules.transform_directions, set(grads)
        self.before_running(selection, sources)
        try:
            self.planner.run(run, phases.RELEASED, grads)
        finally:
            step.applied |= positions - grads.keys()
        if step.backward != -1:
            step.updated.guard(selection.params)

    def step(self, scale: float | Tensor | None) -> Outcome:
        self.store.refuse_while_averaged()
        with self.lock:
            if self.open is not None:
                self.open.updated.unguard()
            step = self.resume(scale)
            step.backward = -1
            try:
                self._check_unchanged(step)
                self._compare(step.settings, scale)
                for position in self.waiting():
                    self.arrive(step, step.params[position], position)
            except RuntimeError:
                self.abandon()
                raise
            self.drain(step)
            return uninterrupted(lambda: self._conclude(step))

    def _second_gradient(self, position: int) -> RuntimeError:
        return RuntimeError(
            f"The {self.store.describe(position)} got a second gradient before step(), but gradients='release' has "
            "already applied the first. To accumulate batches, use gradients='int8'. For a weight that checkpointed "
            "blocks share, pass use_reentrant=False. After a batch that failed or was dropped, call step() to "
            "finish it."
        )

    def _shares(self, step: _ReleasedStep) -> Shares | None:
        settings, device, history = step.settings, self.store.device, None
        if not settings.measures:
            return None
        if settings.max_norm:
            history = self._history.read(step.params, step.trained)
        divisor, even = 1.0 if settings.scale is None else settings.scale, self._even_shares(device)
        return Shares(max(len(step.params), 1), device, divisor, settings.max_norm, history, self.store.total, even)

    def _even_shares(self, device: torch.device) -> Tensor | None:
        """Where ranks hold different parameters, shares that sum to 1 over them all, found without asking them."""
        groups, ranks = self.store.groups, self.store.norm_ranks
        counts = list(map(ranks.count, range(len(groups)))) if ranks else [1]
        if max(counts) == 1:
            return None
        parts = []
        for group, count in zip(groups, counts, strict=True):
            sharers = len(groups) * count * max(sum(map(is_trainable, group["params"])), 1)
            parts.append(torch.full((len(group["params"]),), 1 / sharers, dtype=scalar_dtype(device), device=device))
        return torch.cat(parts)

    def _check_unchanged(self, step: _ReleasedStep) -> None:
        if list(map(id, step.params)) != list(map(id, self.store.params)):
            raise RuntimeError(
                "With gradients='release' a step begins in backward, so the optimizer's parameters cannot change "
                "between backward() and step(). Add or remove them after step()."
            )

    def _compare(self, used: Settings, scale: float | Tensor | None) -> None:
        """What `step()` is told comes too late for the weights that backward has updated."""
        if (used.scale is None) != (scale is None):
            knew = "backward" if scale is None else "step()"
            raise RuntimeError(
                f"With gradients='release', backward updates the weights, but only {knew} knew the loss scale. "
                "Use one of halfstep's scalers: scaler.scale(loss).backward(), then scaler.step(optimizer)."
            )
        rates = [(hyper.lr, group["lr"]) for hyper, group in zip(used.hypers, self.store.groups, strict=False)]
        if any(isinstance(then, float) and isinstance(now, float) and then != now for then, now in rates):
            warn_once(
                "With gradients='release', a learning rate that is set between backward() and step() takes effect "
                "one step late. Set it before backward()."
            )

    def _conclude(self, step: _ReleasedStep) -> Outcome:
        shares = step.shares
        if shares is None:
            self.abandon()
            return Outcome(StepResult.unmeasured(self.store.device))
        for stream in self.streams.last.values():
            shares.record_stream(stream)
        result, history = shares.conclude()
        if history is not None:
            self._history.write(step.params, step.trained, history)
        self.abandon()
        return Outcome(result, shares.sums, shares.scale, step.applied)


def refuse_other_scaler(optimizer: torch.optim.Optimizer, scaler: object) -> None:
    """For a scaler that is about to finish this optimizer's step."""
    for mode in takers():
        step = (
            mode.open if isinstance(mode, ReleasedGradients) and mode.store.groups is optimizer.param_groups else None
        )
        if step is not None and step.scaler not in (None, scaler):
            raise RuntimeError("Another scaler has scaled this step's loss. Call step() on the scaler that did.")
