"""Takes each gradient from its parameter during backward, and passes them on in buckets, so that launches stay few."""

from __future__ import annotations

import gc
import threading
import weakref
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from halfstep.errors import ConfigError
from halfstep.ops.tensors.sharding import is_sharded, local_part
from halfstep.optimizers.common import callers
from halfstep.optimizers.common.naming import describe_parameter
from halfstep.optimizers.common.parameters import parameters_of
from halfstep.optimizers.gradients.plain import NativeGradients

if TYPE_CHECKING:
    from halfstep.optimizers.base import FusedOptimizer

# A bucket is full at this share of the trained elements, so its gradients cost about 0.08 bytes for each.
_BUCKETS = 24
_SMALLEST_BUCKET, _LARGEST_BUCKET = 1 << 17, 1 << 25

hooked: weakref.WeakSet[HookedGradients] = weakref.WeakSet()


class HookedGradients(NativeGradients):
    """A subclass says what to do when a gradient arrives, and with a full bucket."""

    takes_gradients = True

    def __init__(self, optimizer: FusedOptimizer) -> None:
        super().__init__(optimizer)
        self.bucket: dict[int, Tensor] = {}
        self.lock = threading.RLock()  # autograd has a thread for each device
        self._handles: dict[int, tuple[Tensor, Any]] = {}
        self._positions: dict[int, int] = {}
        self._filled = self._capacity = 0
        self._checked_for_replicas: object = None
        self._replaced = False
        weakref.finalize(self, _remove_hooks, self._handles)
        hooked.add(self)

    def arrive(self, index: int) -> None:
        """Called before the gradient at this position joins the bucket."""

    def consume(self, grads: dict[int, Tensor]) -> None:
        raise NotImplementedError

    def attach(self) -> None:
        if self.optimizer._inside_zero:
            raise ConfigError(
                f"ZeroRedundancyOptimizer needs the gradients that gradients={self.name!r} frees. Use FSDP2."
            )
        if self._replaced:
            raise RuntimeError(
                f"A newer optimizer has taken over parameters of this one, which has gradients={self.name!r}. "
                f"To take them back, set optimizer.gradients = {self.name!r}."
            )
        params = parameters_of(self.optimizer.param_groups)
        self._positions = {id(param): index for index, param in enumerate(params)}
        trained = [param for param in params if param.requires_grad and not is_lazy(param)]
        # Whole sizes, not this rank's parts, so that every rank fills its buckets alike.
        self._capacity = min(max(sum(map(torch.numel, trained)) // _BUCKETS, _SMALLEST_BUCKET), _LARGEST_BUCKET)
        method = weakref.WeakMethod(self._take)
        for param in trained:
            if id(param) not in self._handles:
                handle = param.register_post_accumulate_grad_hook(lambda param: (take := method()) and take(param))
                self._handles[id(param)] = param, handle

    def detach(self) -> None:
        _remove_hooks(self._handles)
        hooked.discard(self)

    def give_up(self, params: list[Tensor]) -> None:
        """An optimizer that its user has dropped may live on in a scheduler, and must not go on taking gradients."""
        if any(id(param) in self._handles for param in params):
            self._replaced = True
            self.detach()

    def flush(self) -> None:
        grads, self.bucket, self._filled = self.bucket, {}, 0
        if grads:
            with torch.no_grad():
                self.consume(dict(sorted(grads.items())))

    def take_leftovers(self) -> None:
        """Gradients that no hook has seen: assigned by hand, or of parameters that were frozen until now."""
        params = parameters_of(self.optimizer.param_groups)
        for index in self.waiting():
            self._take(params[index])

    def drop_bucket(self) -> None:
        self.bucket, self._filled = {}, 0

    @torch._disable_dynamo
    def _take(self, param: Any) -> None:
        index = self._positions.get(id(param))
        if index is None or param.grad is None:
            return
        with self.lock:
            self._refuse_replicas()
            if is_sharded(param) and param.device_mesh.device_type == "cuda" and local_part(param).is_cpu:
                torch.cuda.current_stream().synchronize()  # FSDP2 is still copying this gradient to the host
            self.arrive(index)
            self.bucket[index], param.grad = param.grad, None
            self._filled += param.numel()
            if self._filled >= self._capacity:
                self.flush()

    def _refuse_replicas(self) -> None:
        """These hooks run before DDP's, so each replica would learn from its own batches alone."""
        situation = (len(self._handles), id(self.optimizer._norm_ranks))
        if situation == self._checked_for_replicas or not (dist.is_available() and dist.is_initialized()):
            return
        groups = self.optimizer.param_groups
        callers.refuse_flat_shards(groups)
        wrappers = [found for found in gc.get_objects() if DistributedDataParallel in type(found).__mro__]
        wrapped = {id(param) for wrapper in wrappers if hasattr(wrapper, "module") for param in wrapper.parameters()}
        members = [(number, param) for number, group in enumerate(groups) for param in group["params"]]
        for index, (number, param) in enumerate(members):
            alone = is_sharded(param) or dist.get_world_size() == 1 or self.optimizer._norm_ranks.covers(number)
            if param.requires_grad and (id(param) in wrapped or not alone):
                raise ConfigError(
                    f"gradients={self.name!r} frees each gradient before DDP or GradReducer could average it, so "
                    f"replicas of the {describe_parameter(groups, index)} would drift apart. Shard the model with "
                    "FSDP2, or use gradients='native'. If the ranks are no replicas, say so with sum_norm_over()."
                )
        self._checked_for_replicas = situation


def _remove_hooks(handles: dict[int, tuple[Tensor, Any]]) -> None:
    for _, handle in handles.values():
        handle.remove()
    handles.clear()
