"""`gradients="release"`: backward updates each weight and frees its gradient, and `step()` only finishes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from halfstep.ops.errors import warn_once
from halfstep.ops.step import phases
from halfstep.ops.step.result import StepResult, scalar_dtype
from halfstep.ops.step.shares import Shares
from halfstep.ops.tensors import memory
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.common.naming import describe_parameter
from halfstep.optimizers.common.parameters import is_trainable, parameters_of
from halfstep.optimizers.gradients.hooks import HookedGradients, hooked
from halfstep.optimizers.gradients.plain import Settings
from halfstep.optimizers.state import weights

if TYPE_CHECKING:
    from halfstep.optimizers.base import FusedOptimizer

SHARE_KEY = "grad_share"

#: Each is called with the optimizer before a step's first update, which comes before the hooks of `step()`.
before_first_update: list[Callable[[Any], None]] = []
_loss_scale: Tensor | None = None


def announce_scale(scaled_loss: Tensor, divisor: Callable[[], Tensor]) -> None:
    """For a loss scaler. It meets the optimizer only at `step()`, too late for updates made during backward."""

    def announce(_: Tensor) -> None:
        global _loss_scale
        _loss_scale = divisor()
        # Queued twice, to come after FSDP2's own callback, which delivers the last gradients.
        queue = torch.autograd.Variable._execution_engine.queue_callback
        queue(lambda: queue(_withdraw_scale))

    if scaled_loss.requires_grad and any(isinstance(mode, ReleasedGradients) for mode in hooked):
        scaled_loss.register_hook(announce)


def _withdraw_scale() -> None:
    global _loss_scale
    _loss_scale = None


@dataclass
class _OpenStep:
    """From the first gradient of a backward pass to `step()`."""

    params: list[Tensor]
    settings: Settings
    shares: Shares | None
    sharers: dict[int, Tensor]  # the parameters that keep a share, by position
    seen: set[int] = field(default_factory=set)  # ids of parameters


class ReleasedGradients(HookedGradients):
    name = "release"

    def __init__(self, optimizer: FusedOptimizer) -> None:
        super().__init__(optimizer)
        self._open: _OpenStep | None = None

    def detach(self) -> None:
        if self._open is not None and not self._replaced:
            raise RuntimeError("Backward has already updated some weights. Call step() before changing `gradients`.")
        super().detach()

    def add_state(self, param: Tensor) -> None:
        if self.optimizer.max_grad_norm:
            state, device = self.optimizer.state[param], local_part(param).device
            share = state.get(SHARE_KEY)
            if not (isinstance(share, Tensor) and (share.device, share.dtype) == (device, torch.float32)):
                state[SHARE_KEY] = memory.zeros((), torch.float32, device)
                state[SHARE_KEY].add_(float(share or 0))

    def bytes_for(self, param: Tensor) -> int:
        return 0

    def arrive(self, param: Tensor, index: int) -> None:
        self._open = self._open or self._begin(_loss_scale)
        if id(param) in self._open.seen:
            raise RuntimeError(
                f"The {describe_parameter(self.optimizer.param_groups, index)} got a second gradient before step(), "
                "but gradients='release' has already applied the first. To accumulate batches, use gradients='int8'. "
                "For a weight that checkpointed blocks share, pass use_reentrant=False. After a batch that failed or "
                "was dropped, call step() to finish it."
            )
        self._open.seen.add(id(param))

    def consume(self, grads: dict[int, Tensor]) -> None:
        assert self._open is not None
        self._check_unchanged(self._open)
        settings = self._open.settings
        selection, sources = self.planner.select(settings.recipes, grads)
        step = phases.Step(selection, sources, settings.hypers, shares=self._open.shares)
        step.transform = self.optimizer.transform_directions
        step.run(phases.RELEASED)

    def step(self, scale: float | Tensor | None) -> StepResult:
        weights.refuse_while_averaged(self.optimizer)
        with self.lock:
            try:
                self.attach()
                current = self._open = self._open or self._begin(scale)
                self._check_unchanged(current)
                self._compare(current.settings, scale)
                self.take_leftovers()
                self.flush()
                return self._conclude(current)
            finally:
                self._open = None
                _withdraw_scale()  # in case backward has failed
                self.buckets.clear()

    @torch.no_grad()
    def _begin(self, scale: float | Tensor | None) -> _OpenStep:
        params = parameters_of(self.optimizer.param_groups)
        if before_first_update:
            # They may write a weight's own value back, which autograd would take for a change.
            with torch.autograd._unsafe_preserve_version_counter(tuple(filter(is_trainable, params))):
                for callback in before_first_update:
                    callback(self.owner())
        settings = self.optimizer._settings(scale)
        if scale is None and not settings.max_norm:
            return _OpenStep(params, settings, None, {})
        device, history = self.device, None
        sharers = {index: param for index, param in enumerate(params) if settings.max_norm and is_trainable(param)}
        if settings.max_norm:
            zero, absent = (torch.full((), value, dtype=torch.float32, device=device) for value in (0, -1))
            states = {index: self.optimizer.state.get(param, {}) for index, param in sharers.items()}
            known = [states[i].get(SHARE_KEY, zero) if i in states else absent for i in range(len(params))]
            history = torch.stack([local_part(share).to(device) for share in known] or [absent])
        divisor, even = 1.0 if scale is None else scale, self._even_shares(device)
        shares = Shares(max(len(params), 1), device, divisor, settings.max_norm, history, self.total, even)
        return _OpenStep(params, settings, shares, sharers)

    def _even_shares(self, device: torch.device) -> Tensor | None:
        """Where ranks hold different parameters, shares that sum to 1 over them all, found without asking them."""
        groups, ranks = self.optimizer.param_groups, self.optimizer._norm_ranks
        counts = list(map(ranks.count, range(len(groups))))
        if max(counts) == 1:
            return None
        parts = []
        for group, count in zip(groups, counts, strict=True):
            sharers = len(groups) * count * max(sum(map(is_trainable, group["params"])), 1)
            parts.append(torch.full((len(group["params"]),), 1 / sharers, dtype=scalar_dtype(device), device=device))
        return torch.cat(parts)

    def _check_unchanged(self, current: _OpenStep) -> None:
        if list(map(id, current.params)) != list(map(id, parameters_of(self.optimizer.param_groups))):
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
        rates = [
            (hyper.lr, group["lr"]) for hyper, group in zip(used.hypers, self.optimizer.param_groups, strict=False)
        ]
        if any(isinstance(then, float) and isinstance(now, float) and then != now for then, now in rates):
            warn_once(
                "With gradients='release', a learning rate that is set between backward() and step() takes effect "
                "one step late. Set it before backward()."
            )

    def _conclude(self, current: _OpenStep) -> StepResult:
        if current.shares is None:
            return StepResult.unmeasured(self.device)
        result, history = current.shares.conclude()
        stepped = {index: param for index, param in current.sharers.items() if self.optimizer.state.get(param)}
        if history is not None and stepped:
            for param in stepped.values():
                self.add_state(param)
            values = history.float().unbind()
            shares = [local_part(self.optimizer.state[param][SHARE_KEY]) for param in stepped.values()]
            torch._foreach_copy_(shares, [values[index] for index in stepped])
        return result
