"""What every strategy shares: GradScaler's calls, over state that stays on the device."""

from __future__ import annotations

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep.errors import ConfigError
from halfstep.ops.polling import PATIENCE
from halfstep.ops.step.result import StepResult
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.common.any_optimizer import step_unless, takes_scale
from halfstep.optimizers.gradients.scales import announce_scale
from halfstep.scalers.gradients import InPlaceUnscaler, refuse_underflow
from halfstep.scalers.settings import checked_count, checked_scale
from halfstep.scalers.watchdog import Attempt, Watchdog

STATE_VERSION = 1

State = dict[str, Tensor]


@dataclass
class _Progress:
    """How far one optimizer has come since the last `update()`."""

    result: StepResult
    stepped: bool


class LossScaler(ABC):
    """Scales the loss, skips the steps that overflow, and adapts the scale.

        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    A strategy implements `advance`. `min_scale=None` declares a fixed scale, and `counters` gives the first
    value of each integer that the strategy keeps.
    """

    def __init__(self, init_scale: float, min_scale: float | None, counters: Mapping[str, int] | None = None) -> None:
        init_scale = checked_scale("init_scale", init_scale)
        self._fixed = min_scale is None
        self._floor = init_scale if min_scale is None else checked_scale("min_scale", min_scale)
        if init_scale < self._floor:
            raise ConfigError(f"init_scale ({init_scale:g}) must be at least min_scale ({self._floor:g}).")
        self.last_step: StepResult | None = None
        self._device: torch.device | None = None
        self._state = self._as_state(init_scale, {**(counters or {}), "stuck_steps": 0})
        self._loss_finite: Tensor | None = None  # only to explain an endless overflow
        self._progress: dict[Optimizer, _Progress] = {}
        self._unscaler = InPlaceUnscaler()
        self._watchdog = Watchdog()

    @abstractmethod
    def advance(self, state: State, overflow: Tensor) -> State:
        """The next `"scale"` and counters, all 0-d tensors. Choose with `torch.where`, and change nothing in place.

        The caller keeps the scale finite and no lower than `min_scale`.
        """

    @property
    def scale_tensor(self) -> Tensor:
        """The scale, on the device. `update()` replaces this tensor, so it is safe to keep for logging."""
        return self._state["scale"]

    def get_scale(self) -> float:
        """The scale as a number. This waits for the device."""
        return float(self.scale_tensor)

    def is_enabled(self) -> bool:
        return True

    def scale(self, loss: Any) -> Any:
        """The loss times the scale, in at least fp32. Takes a tensor, or lists and tuples of them."""
        if isinstance(loss, (list, tuple)):
            return type(loss)(self.scale(item) for item in loss)
        if not isinstance(loss, Tensor):
            raise TypeError(f"scale() takes a tensor, or lists and tuples of tensors, not {type(loss).__name__}.")
        self._settle_on(loss.device)
        finite = local_part(loss.detach()).isfinite().all()
        # A non-finite loss can have finite gradients. Making them NaN skips just the optimizers that the loss reaches,
        # on every rank and with no collective, and `zero_grad()` drops the batch without a trace.
        factor = torch.where(finite, self.scale_tensor.to(loss.device), math.nan)
        finite = finite.to(self._device)
        self._loss_finite = finite if self._loss_finite is None else self._loss_finite & finite
        scaled = loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor
        announce_scale(scaled, self, lambda: torch.where(self._may_step(), self.scale_tensor, math.nan))
        return scaled

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divides the gradients in place, for code that reads or edits them before `step()`."""
        if (mode := getattr(optimizer, "gradients", None)) in ("int8", "release"):
            raise ConfigError(f"gradients={mode!r} leaves nothing in .grad to unscale. Clip with max_grad_norm.")
        if optimizer in self._progress:
            earlier = "step()" if self._progress[optimizer].stepped else "unscale_()"
            raise RuntimeError(f"unscale_() cannot follow {earlier} on the same optimizer; call update() first.")
        self._settle_on(_device_of(optimizer))
        result = self._unscale(optimizer, self.scale_tensor, self._may_step())
        self._progress[optimizer] = _Progress(result, stepped=False)

    def step(self, optimizer: Any, batches: int = 1) -> None:
        """Steps on the gradients divided by the scale and by `batches`, unless there was an overflow."""
        if checked_count("batches", batches) > 1 and getattr(optimizer, "gradients", None) == "release":
            raise ConfigError("gradients='release' steps on one batch. To accumulate, use gradients='int8'.")
        unscaled = self._progress.get(optimizer)
        if unscaled is not None and unscaled.stepped:
            raise RuntimeError("step() was already called on this optimizer; call update() first.")
        self._settle_on(_device_of(optimizer))
        if unscaled is None:
            divisor, allowed = self.scale_tensor * batches, self._may_step()
        else:
            divisor, allowed = torch.full_like(self.scale_tensor, batches), ~unscaled.result.skipped.to(self._device)

        if takes_scale(optimizer):
            optimizer.step(scale=torch.where(allowed, divisor, math.nan))
            result = optimizer.last_step
        else:
            result = self._unscale(optimizer, divisor if unscaled is None or batches > 1 else None, allowed)
            step_unless(optimizer, result.skipped)

        if unscaled is not None:
            # Clipping may have hidden the bad value since, or spread it to every tensor.
            before = unscaled.result.first_bad
            result = replace(result, first_bad=torch.where(before >= 0, before, result.first_bad))
        self._progress[optimizer] = _Progress(result, stepped=True)
        self.last_step = result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adapts the scale to this step, or sets it. Raises `FloatingPointError` if overflow will not stop."""
        if new_scale is not None:
            self._set_scale(float(new_scale))
            self._progress, self._loss_finite = {}, None
            return
        if not self._progress:
            raise RuntimeError("update() must follow step() or unscale_() on at least one optimizer.")
        if self.scale_tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("A loss scaler cannot be captured in a CUDA graph: replays would not adapt the scale.")
        results = {optimizer: progress.result for optimizer, progress in self._progress.items()}
        overflow, *others = (result.skipped.to(self._device) for result in results.values())
        for other in others:
            overflow = overflow | other

        state = dict(self._state)
        scale, stuck_steps = state["scale"], state.pop("stuck_steps")
        state.update(self.advance(state, overflow))
        if not self._fixed:
            state["scale"] = torch.where(state["scale"] < math.inf, state["scale"].clamp(min=self._floor), scale)
        state["stuck_steps"] = (stuck_steps + 1) * (overflow & (scale <= self._floor))

        attempt = Attempt(scale, self._loss_finite, [(weakref.ref(o), r.first_bad) for o, r in results.items()])
        self._state, self._progress, self._loss_finite = state, {}, None
        if self._watchdog.observe(attempt, state["stuck_steps"]):
            self.check()

    def check(self) -> None:
        """Waits for the device, and raises now the `FloatingPointError` that `update()` would raise a little late."""
        stuck_steps = int(self._state["stuck_steps"])
        if stuck_steps >= PATIENCE:
            message = self._watchdog.explain(stuck_steps, self._fixed)
            # Whoever catches the error and mends its cause may go on.
            self._state["stuck_steps"] = torch.zeros_like(self._state["stuck_steps"])
            self._watchdog = Watchdog()
            raise FloatingPointError(message)

    def state_dict(self) -> dict[str, Any]:
        """The scale and the counters as plain numbers. Options are not saved: those of the loading scaler hold."""
        numbers = {name: value.item() for name, value in self._state.items()}
        return {"version": STATE_VERSION, "strategy": type(self).__name__, **numbers}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "_growth_tracker" in state_dict:
            raise ValueError("This is the state of torch's GradScaler, which the dynamic and jukebox scalers load.")
        for key, expected in (("version", STATE_VERSION), ("strategy", type(self).__name__)):
            if state_dict.get(key) != expected:
                raise ValueError(f"The scaler state has {key} {state_dict.get(key)!r}; expected {expected!r}.")
        for name in self._state:
            value = state_dict.get(name)
            if not isinstance(value, (int, float) if name == "scale" else int):
                raise ValueError(f"The scaler state has {value!r} for {name!r}; expected a number.")
        scale = checked_scale("The saved scale", state_dict["scale"])
        counters = {name: state_dict[name] for name in self._state if name != "scale"}
        # A run saved after the device gave up, but before the host knew, gets one more try.
        counters["stuck_steps"] = min(counters["stuck_steps"], PATIENCE - 1)
        # A fixed scale is an option, not state: lowering it is how one resumes a run that overflowed.
        self._state = self._as_state(self._floor if self._fixed else max(scale, self._floor), counters)
        self._progress, self._loss_finite, self._watchdog = {}, None, Watchdog()

    def _unscale(self, optimizer: Optimizer, divisor: Tensor | None, allowed: Tensor) -> StepResult:
        if not self._fixed or self._floor > 1:
            refuse_underflow(optimizer)
        return self._unscaler(optimizer, divisor, allowed)

    def _may_step(self) -> Tensor:
        # Once patience has run out every step is skipped, so the weights do not depend on when the host learns.
        return self._state["stuck_steps"] < PATIENCE

    def _set_scale(self, scale: float) -> None:
        scale = checked_scale("new_scale", scale)
        if self._fixed:
            self._floor = scale
        self._state.update(self._as_state(max(scale, self._floor), {"stuck_steps": 0}))
        self._watchdog = Watchdog()

    def _settle_on(self, device: torch.device) -> None:
        if self._device is None:
            self._device = device
            self._state = {name: value.to(device) for name, value in self._state.items()}

    def _as_state(self, scale: float, counters: Mapping[str, int]) -> State:
        state = {name: torch.tensor(value, dtype=torch.int64, device=self._device) for name, value in counters.items()}
        return {"scale": torch.tensor(scale, dtype=torch.float32, device=self._device), **state}


def _device_of(optimizer: Optimizer) -> torch.device:
    return next((p.device for group in optimizer.param_groups for p in group["params"]), torch.device("cpu"))
