"""Turns accumulated gradients into one update, whatever the optimizer can do by itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.errors import ConfigError
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers import OPTIMIZERS, FusedOptimizer, build_optimizer, state_bytes
from halfstep.scalers import MasterWeights, build_scaler
from halfstep.training.config import RunConfig


@dataclass(frozen=True)
class Update:
    """What a step left on the device."""

    grad_norm: Tensor
    loss_scale: Tensor
    skipped: Tensor


class Updater:
    """The run's optimizer and scaler. By default, an optimizer that is not fused gets `MasterWeights`."""

    def __init__(self, model: nn.Module, config: RunConfig, device: torch.device) -> None:
        named = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
        self.params = dict(named)
        entry, settings = OPTIMIZERS.resolve(config.optimizer)
        self.rule = entry.cls.__name__
        self.scaler = build_scaler(config.scaler)
        self._configured_keys = {*settings.keywords(), "max_grad_norm"}
        self._clip_outside: float | None = None
        lr, clip_norm = config.optimization.lr_by_epoch()[0], config.optimization.clip_norm

        if getattr(settings, "lr", None) != getattr(entry.dataclass, "lr", None):
            raise ConfigError("optimizer.lr has no effect. A run sets this as optimization.lr.")

        self.optimizer: Optimizer
        if issubclass(entry.cls, FusedOptimizer):
            options: dict[str, Any] = {} if clip_norm is None else {"max_grad_norm": clip_norm}
            if device.type == "xla" and config.optimizer.get("backend") == "auto":
                options["backend"] = "portable"
            self.optimizer = _build(config.optimizer, named, lr=lr, seed=config.common.seed, **options)
        elif config.optimization.master_weights:
            self.optimizer = MasterWeights(
                named, lambda groups: _build(config.optimizer, groups, lr=lr), max_grad_norm=clip_norm
            )
        else:
            self.optimizer = _build(config.optimizer, list(self.params.values()), lr=lr)
            self._clip_outside = clip_norm
        self.is_fused = isinstance(self.optimizer, FusedOptimizer)
        if isinstance(self.optimizer, FusedOptimizer):
            self.optimizer.prepare()

    @property
    def backend(self) -> str:
        if isinstance(self.optimizer, FusedOptimizer):
            return self.optimizer.backend
        return "torch+masters" if isinstance(self.optimizer, MasterWeights) else "torch"

    def bytes_per_param(self) -> float:
        """Weight, gradient and state. An optimizer that is not fused has no state to count before its first step."""
        if isinstance(self.optimizer, (FusedOptimizer, MasterWeights)):
            return self.optimizer.bytes_per_param()
        parts = [local_part(param) for param in self.params.values()]
        return (2 * sum(part.nbytes for part in parts) + state_bytes(self.optimizer)) / sum(map(torch.numel, parts))

    def step(self, lr: Tensor, batches: int) -> Update:
        """The caller then calls `scaler.update()`, which may raise."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr if self.is_fused else float(lr)
        scale, unclipped_norm = self.scaler.scale_tensor, None
        if self._clip_outside:
            self.scaler.unscale_(self.optimizer)
            unclipped_norm = nn.utils.clip_grad_norm_(self.params.values(), self._clip_outside * batches)
        self.scaler.step(self.optimizer, batches=batches)
        self.optimizer.zero_grad()
        result = self.scaler.last_step
        assert result is not None and result.grad_norm is not None
        norm = result.grad_norm if unclipped_norm is None else local_part(unclipped_norm).float() / batches
        return Update(norm, scale, result.skipped)

    def underflow_share(self) -> Tensor:
        """The share of this rank's scaled gradient values below fp16's normal range, zeros included."""
        grads = [local_part(param.grad) for param in self.params.values() if param.grad is not None]
        counts = [(grad.abs() < torch.finfo(torch.float16).tiny).sum() for grad in grads]
        return torch.stack(counts).sum() / max(sum(map(torch.numel, grads)), 1)

    def full_precision(self) -> dict[str, Tensor]:
        """The fp32 values of the 16-bit weights, as far as the optimizer knows them."""
        if not isinstance(self.optimizer, (FusedOptimizer, MasterWeights)):
            return {}
        narrow = {name: param for name, param in self.params.items() if param.element_size() < 4}
        return {name: self.optimizer.full_precision(param) for name, param in narrow.items()}

    def set_full_precision(self, name: str, value: Tensor) -> None:
        if isinstance(self.optimizer, (FusedOptimizer, MasterWeights)):
            self.optimizer.set_full_precision(self.params[name], value)

    def load_optimizer_state(self, state_dict: dict[str, Any]) -> None:
        """Loads the state, and keeps this run's betas, eps, decay and clip norm."""
        configured = [
            {key: value for key, value in group.items() if key in self._configured_keys}
            for group in self.optimizer.param_groups
        ]
        self.optimizer.load_state_dict(state_dict)
        for group, settings in zip(self.optimizer.param_groups, configured, strict=True):
            group.update(settings)


def _build(config: dict[str, Any], params: Any, **settings: Any) -> Optimizer:
    """A downstream optimizer refuses a value with torch's `ValueError`, which must not end a sweep."""
    try:
        return build_optimizer(config, params, **settings)
    except ConfigError as error:
        raise ConfigError(f"optimizer={config['_name']}: {error}") from error
    except (ValueError, TypeError) as error:
        raise ConfigError(f"optimizer={config['_name']}: {type(error).__name__}: {error}") from error
