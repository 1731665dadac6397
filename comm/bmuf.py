"""Blockwise model-update filtering (Chen and Huo, 2016): ranks train alone and merge their weights now and then."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from halfstep.comm.flat import flat_collective, plan_buckets
from halfstep.errors import ConfigError
from halfstep.ops.tensors.sharding import is_sharded
from halfstep.optimizers.common.any_optimizer import average_moments, read_weight, reset_moments, write_weight
from halfstep.optimizers.common.parameters import full_dtype, parameters_of

STATE_VERSION = 1
_TENSOR_KEYS = ("global_weights", "smoothed_updates")
_BUCKET_CAP_MB = 25


class BMUF:
    """Call `step()` on every rank after each attempted optimizer step, whether or not it was skipped.

    After `warmup_iterations` steps, rank 0 broadcasts its weights and the moments are reset. From then on, whenever
    the step count is a multiple of `global_sync_iter`:

        G = mean over ranks of (W_global - W)      S <- block_momentum S + block_lr G      W <- W_global - S

    `use_nbm` subtracts a further `block_momentum S`; then W_global <- W. With `average_sync` the moments are
    averaged at every sync, the first included. The weights are the full-precision ones, low bits and all.

    With no warm-up the constructor makes the first broadcast, so build this before loading a checkpoint. One rank
    alone has nothing to merge, so it never ends the warm-up and trains as it would without this.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        group: dist.ProcessGroup | None = None,
        global_sync_iter: int = 50,
        warmup_iterations: int = 500,
        block_momentum: float = 0.875,
        block_lr: float = 1.0,
        use_nbm: bool = False,
        average_sync: bool = False,
    ) -> None:
        for name, count, least in (
            ("global_sync_iter", global_sync_iter, 1),
            ("warmup_iterations", warmup_iterations, 0),
        ):
            if not isinstance(count, int) or count < least:
                raise ConfigError(f"{name} must be an integer of at least {least}, not {count!r}.")
        if not 0 <= block_momentum < 1:
            raise ConfigError(f"block_momentum must be at least 0 and below 1, not {block_momentum!r}.")
        if not 0 < block_lr < math.inf:
            raise ConfigError(f"block_lr must be a positive number, not {block_lr!r}.")
        if not (dist.is_available() and dist.is_initialized()):
            raise ConfigError("BMUF needs a process group: start with torchrun and call init_process_group().")
        if any(is_sharded(param) for param in parameters_of(optimizer.param_groups)):
            raise ConfigError("BMUF needs the whole model on every rank, but the parameters are DTensors.")
        self.optimizer = optimizer
        self.group = group
        self.global_sync_iter = global_sync_iter
        self.warmup_iterations = warmup_iterations
        self.block_momentum = block_momentum
        self.block_lr = block_lr
        self.use_nbm = use_nbm
        self.average_sync = average_sync
        self.steps = 0
        self._global_weights: list[Tensor] = []
        self._smoothed_updates: list[Tensor] = []
        if self._is_warm():
            self._adopt_rank_zero()

    def step(self) -> bool:
        """Counts a step, and syncs if one is due. Returns whether it did."""
        self.steps += 1
        if not self._global_weights:
            if not self._is_warm():
                return False
            self._adopt_rank_zero()
            if not self.average_sync:
                reset_moments(self.optimizer)
        elif self.steps % self.global_sync_iter == 0:
            self._merge_block()
        else:
            return False
        if self.average_sync:
            average_moments(self.optimizer, self.group)
        return True

    def state_dict(self) -> dict[str, Any]:
        """Equal on all ranks. Between syncs the model and the optimizer are not: each rank must save its own."""
        # Zeros stand in during the warm-up, because a distributed checkpoint loads only the tensors it is shown.
        waiting = parameters_of(self.optimizer.param_groups)[len(self._global_weights) :]
        tensors = {
            key: [*map(torch.clone, held), *(torch.zeros_like(param, dtype=full_dtype(param)) for param in waiting)]
            for key, held in zip(_TENSOR_KEYS, (self._global_weights, self._smoothed_updates), strict=True)
        }
        return {"version": STATE_VERSION, "steps": self.steps, "synced_params": len(self._global_weights), **tensors}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict.get("version") != STATE_VERSION:
            raise ValueError(f"The BMUF state has version {state_dict.get('version')!r}; expected {STATE_VERSION}.")
        if missing := {"steps", "synced_params", *_TENSOR_KEYS} - set(state_dict):
            raise ValueError(f"The BMUF state lacks {', '.join(sorted(missing))}.")
        params, loaded = parameters_of(self.optimizer.param_groups), []
        for key in _TENSOR_KEYS:
            if [tensor.shape for tensor in state_dict[key]] != [param.shape for param in params]:
                raise ValueError(f"The shapes of the BMUF state's {key} are not those of the optimizer's parameters.")
            pairs = zip(state_dict[key], params[: state_dict["synced_params"]], strict=False)
            loaded.append([tensor.to(param.device, full_dtype(param), copy=True) for tensor, param in pairs])
        self.steps = int(state_dict["steps"])
        self._global_weights, self._smoothed_updates = loaded

    def _is_warm(self) -> bool:
        return self.steps >= self.warmup_iterations and dist.get_world_size(self.group) > 1

    @torch.no_grad()
    def _adopt_rank_zero(self) -> None:
        """Broadcasts the parameters that have no global copy yet: all of them, or a group added later."""
        params = parameters_of(self.optimizer.param_groups)[len(self._global_weights) :]
        weights = [read_weight(self.optimizer, param) for param in params]
        flat_collective(weights, lambda flat: dist.broadcast(flat, group=self.group, group_src=0), _BUCKET_CAP_MB)
        for param, weight in zip(params, weights, strict=True):
            self._write(param, weight)
            self._global_weights.append(weight)
            self._smoothed_updates.append(torch.zeros_like(weight))

    @torch.no_grad()
    def _merge_block(self) -> None:
        params, ranks = parameters_of(self.optimizer.param_groups), dist.get_world_size(self.group)
        dtypes = [weight.dtype for weight in self._global_weights]
        # A bucket at a time, so that no further copy of the model is alive.
        for indices in plan_buckets(self._global_weights, dtypes, _BUCKET_CAP_MB):
            updates = [(self._global_weights[i] - read_weight(self.optimizer, params[i])).div_(ranks) for i in indices]
            flat_collective(updates, lambda flat: dist.all_reduce(flat, group=self.group), _BUCKET_CAP_MB)
            for index, update in zip(indices, updates, strict=True):
                weight, smoothed = self._global_weights[index], self._smoothed_updates[index]
                smoothed.mul_(self.block_momentum).add_(update, alpha=self.block_lr)
                weight.sub_(smoothed, alpha=1 + self.block_momentum if self.use_nbm else 1)
                self._write(params[index], weight)
        self._adopt_rank_zero()

    def _write(self, param: Tensor, weight: Tensor) -> None:
        """Stores the weight, then reads it back: rounding must not count as the next block's progress."""
        # fp32 cannot hold every integer, so frozen integers that agree with their copy are left as they are.
        if param.is_floating_point() or not torch.equal(read_weight(self.optimizer, param), weight):
            write_weight(self.optimizer, param, weight)
        weight.copy_(read_weight(self.optimizer, param))
