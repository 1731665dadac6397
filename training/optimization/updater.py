"""Builds a run's optimizer and scaler, and turns accumulated gradients into one update."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.errors import ConfigError
from halfstep.integrations.accumulation import GradientSums, plan_accumulation
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers import OPTIMIZERS, FusedOptimizer, Muon, build_optimizer
from halfstep.optimizers.gradients.placeholder import Placeholder
from halfstep.optimizers.muon import MuonConfig
from halfstep.scalers import build_scaler
from halfstep.training.optimization.adapters import FusedAdapter, MastersAdapter, OptimizerAdapter, PlainAdapter
from halfstep.training.optimization.param_groups import check_options, describe_groups, plan_groups
from halfstep.training.ranks.strategies import Strategy
from halfstep.training.settings.config import OptimizationConfig, RunConfig

_ALWAYS_CONFIGURED = ("max_grad_norm", "ema_decay", "name", "algorithm")


@dataclass(frozen=True)
class Update:
    """The results of one step, still on the device."""

    grad_norm: Tensor
    loss_scale: Tensor
    skipped: Tensor


class Updater:
    """Owns the optimizer and the scaler. By default, an optimizer that is not fused is wrapped in `MasterWeights`."""

    def __init__(self, model: nn.Module, config: RunConfig, device: torch.device, strategy: Strategy) -> None:
        optimization = config.optimization
        self.params = {name: param for name, param in model.named_parameters() if param.requires_grad}
        entry, settings = OPTIMIZERS.resolve(config.optimizer)
        if getattr(settings, "lr", None) != getattr(entry.dataclass, "lr", None):
            raise ConfigError("optimizer.lr has no effect. A run sets this as optimization.lr.")
        self.rule = entry.cls.__name__
        self.scaler = build_scaler(config.scaler)
        # Each group's rate is later scaled from this one, so it must not be zero.
        lr = next(filter(None, optimization.lr_by_epoch()), 1.0)
        is_muon = issubclass(entry.cls, Muon)
        muon = settings if isinstance(settings, MuonConfig) else MuonConfig()  # a plugin may have its own config
        groups = plan_groups(model, optimization, lr, muon if is_muon else None)
        #: The keys of a group that this run's settings decide, whatever a checkpoint says.
        self.configured_keys = {*settings.keywords(), *_ALWAYS_CONFIGURED, *(key for group in groups for key in group)}

        is_fused, self._batches = issubclass(entry.cls, FusedOptimizer), optimization.update_freq
        narrow = [param for param in self.params.values() if param.itemsize < 4]
        gradients = getattr(settings, "gradients", None) if is_fused else None
        can_widen_grad = is_fused and strategy.allows_wide_grad and device.type != "xla"
        _check_accumulation(optimization, gradients)
        self._accumulation = plan_accumulation(
            gradients,
            self._batches,
            is_16_bit=bool(narrow),
            can_widen=can_widen_grad,
            exact=optimization.exact_accumulation,
        )
        self.sums = GradientSums(narrow if self._accumulation.keeps_sums else ())

        options: dict[str, Any] = {"lr": lr}
        kind: type[FusedAdapter | MastersAdapter | PlainAdapter]
        if is_fused:
            kind, options["seed"] = FusedAdapter, config.common.seed
            if device.type == "xla" and config.optimizer.get("backend") == "auto":
                options["backend"] = "portable"
            if gradients == "fp32":
                options["gradients"] = "native"  # widened below, where that can work
        else:
            kind = MastersAdapter if optimization.master_weights else PlainAdapter
        if is_muon and config.optimizer.get("adjust_lr_fn", "") is None:
            options["adjust_lr_fn"] = "match_rms_adamw"  # the default for a whole model, with or without groups
        build = functools.partial(_build, config.optimizer, **options)
        params: Any = groups or (model if is_muon else list(self.params.items()))
        self.adapter: OptimizerAdapter = kind(build, params, optimization.clip_norm)
        self.optimizer = self.adapter.optimizer
        if self._accumulation.widens_grad:
            self.adapter.widen_grad()
        check_options(optimization, self.optimizer, is_fused)
        self._base_lr = lr
        self._lr_scales = self._read_lr_scales()

    def adopt_saved_split(self, state_dict: dict[str, Any]) -> None:
        """Lets Muon go on with the algorithm that a checkpoint of an earlier release has for each parameter."""
        if isinstance(self.optimizer, Muon):
            self.optimizer.adopt_saved_split(state_dict)
            self._lr_scales = self._read_lr_scales()

    def describe(self) -> Iterator[str]:
        yield from describe_groups(self.optimizer, self._lr_scales)
        if self.optimizer.defaults.get("relative_step"):
            yield "optimizer.relative_step=true sets its own rate, so optimization.lr and lr_scheduler have no effect"
        if self._accumulation.is_exact and self._batches > 1:
            place = "beside .grad" if self._accumulation.keeps_sums else "as optimizer.gradients=fp32 does"
            yield f"Summing the gradients of {self._batches} batches in fp32, {place}, because a 16-bit sum would drift"

    @property
    def local_size(self) -> int:
        return sum(local_part(param).numel() for param in self.params.values())

    def bytes_per_param(self) -> float:
        return self.adapter.bytes_per_param() + self.sums.nbytes / max(self.local_size, 1)

    def set_lr(self, lr: Tensor) -> None:
        rate = lr if self.adapter.is_fused else float(lr)
        scaled = {scale: rate if scale == 1 else rate * scale for scale in set(self._lr_scales)}
        # A group that the optimizer has added since follows the schedule.
        for number, group in enumerate(self.optimizer.param_groups):
            group["lr"] = scaled[self._lr_scales[number]] if number < len(self._lr_scales) else rate

    def step(self, batches: int) -> Update:
        """The caller then calls `scaler.update()`, which may raise."""
        scale, unclipped_norm = self.scaler.scale_tensor, self.adapter.clip(self.scaler, batches)
        self.scaler.step(self.optimizer, batches=batches)
        self.optimizer.zero_grad()
        result = self.scaler.last_step
        assert result is not None and result.grad_norm is not None
        return Update(result.grad_norm if unclipped_norm is None else unclipped_norm, scale, result.skipped)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, the model holds the weights that the optimizer means to be validated and saved."""
        self.adapter.set_mode("eval")
        yield
        self.adapter.set_mode("train")

    def underflow_share(self) -> Tensor | None:
        """The share of this rank's scaled gradient values below fp16's normal range, zeros included."""
        grads = [local_part(param.grad) for param in self.params.values() if param.grad is not None]
        grads = [grad for grad in grads if not isinstance(grad, Placeholder)]
        counts = [(grad.abs() < torch.finfo(torch.float16).tiny).sum() for grad in grads]
        return torch.stack(counts).sum() / max(sum(map(torch.numel, grads)), 1) if grads else None

    def full_precision(self) -> Iterator[tuple[str, Tensor]]:
        """The fp32 values of the 16-bit weights, as far as the optimizer knows them, made one at a time."""
        for name, param in self.params.items():
            if param.itemsize < 4 and (value := self.adapter.full_precision(param)) is not None:
                yield name, value

    def averages(self) -> Iterator[tuple[str, Tensor]]:
        """The moving averages, in fp32, of the weights that have one."""
        averaged = {param for group in self.adapter.averaged_groups() for param in group["params"]}
        for name, param in self.params.items():
            if param in averaged and (value := self.adapter.full_precision(param, averaged=True)) is not None:
                yield name, value

    def _read_lr_scales(self) -> list[float]:
        """Each group's rate as a multiple of the run's. Call it before the schedule has changed them."""
        rates = (group.get("lr") for group in self.optimizer.param_groups)
        return [1.0 if rate is None else float(rate) / self._base_lr for rate in rates]


def _check_accumulation(config: OptimizationConfig, gradients: str | None) -> None:
    if gradients == "release" and config.update_freq > 1:
        raise ConfigError(
            "optimizer.gradients=release applies each gradient at once, so optimization.update_freq must be 1. "
            "To accumulate in little memory, use optimizer.gradients=int8."
        )
    if gradients == "int8" and config.update_freq > 1 and config.exact_accumulation:
        raise ConfigError("optimization.exact_accumulation=true contradicts optimizer.gradients=int8. Drop one.")


def _build(config: dict[str, Any], params: Any, **settings: Any) -> Optimizer:
    """Turns the `ValueError` with which a plugin's optimizer refuses a value into a refusal, so a sweep goes on."""
    try:
        return build_optimizer(config, params, **settings)
    except ConfigError as error:
        raise ConfigError(f"optimizer={config['_name']}: {error}") from error
    except (ValueError, TypeError) as error:
        raise ConfigError(f"optimizer={config['_name']}: {type(error).__name__}: {error}") from error
