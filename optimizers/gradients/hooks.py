"""Takes each gradient from its parameter during backward, and passes them on in buckets, so that launches stay few."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from halfstep.errors import ConfigError
from halfstep.ops.step.ranks import family_of
from halfstep.ops.tensors.sharding import is_sharded, local_part
from halfstep.optimizers.common.parameters import parameters_of
from halfstep.optimizers.gradients.plain import NativeGradients
from halfstep.optimizers.gradients.replicas import refuse_replicas

if TYPE_CHECKING:
    from halfstep.optimizers.base import FusedOptimizer

# A bucket is full at this share of the trained elements, so its gradients cost about 0.06 bytes for each.
_BUCKETS = 32
_SMALLEST_BUCKET, _LARGEST_BUCKET = 1 << 17, 1 << 25

hooked: weakref.WeakSet[HookedGradients] = weakref.WeakSet()


@dataclass
class _Bucket:
    grads: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # with their parameters, by the id of those
    elements: int = 0


class HookedGradients(NativeGradients):
    """A subclass says what to do when a gradient arrives, and with a full bucket."""

    takes_gradients = True

    def __init__(self, optimizer: FusedOptimizer) -> None:
        super().__init__(optimizer)
        # One for each family: the ranks that sum a bucket's norms must have filled it with the same tensors.
        self.buckets: dict[object, _Bucket] = {}
        self.owner = weakref.ref(optimizer)
        self.lock = threading.RLock()  # autograd has a thread for each device
        self._handles: dict[int, tuple[Tensor, Any]] = {}
        self._positions: dict[int, int] = {}
        self._families: dict[int, object] = {}
        self._capacities: dict[object, int] = {}
        self._ids: list[int] = []
        self._trained: list[bool] = []
        self._ranks = optimizer._norm_ranks
        self._checked_for_replicas = self._replaced = False
        weakref.finalize(self, _remove_hooks, self._handles)
        hooked.add(self)
        _watch_other_optimizers()

    def arrive(self, param: Tensor, index: int) -> None:
        """Called before the gradient of the parameter at this position joins a bucket."""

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
        trained = [param.requires_grad and not is_lazy(param) for param in params]
        if trained != self._trained or not self._knows(params):
            self._lay_out(params, trained)

    def detach(self) -> None:
        _remove_hooks(self._handles)
        hooked.discard(self)

    def give_up(self, params: list[Tensor]) -> None:
        """An optimizer that its user has dropped may live on in a scheduler, and must not go on taking gradients."""
        if self.takes_any(params):
            self._replaced = True
            self.detach()

    def takes_any(self, params: list[Tensor]) -> bool:
        return not self._handles.keys().isdisjoint(map(id, params))

    def holds(self, param: Tensor) -> bool:
        return any(id(param) in bucket.grads for bucket in self.buckets.values())

    def flush(self) -> None:
        for family in [*self._capacities, *self.buckets]:  # in the same order on every rank
            if family in self.buckets:
                self._pass_on(self.buckets.pop(family))

    def take_leftovers(self) -> None:
        """Gradients that no hook has seen: assigned by hand, or of parameters that were frozen until now."""
        params = parameters_of(self.optimizer.param_groups)
        for index in self.waiting():
            self._take(params[index])

    def _knows(self, params: list[Tensor]) -> bool:
        """Users edit the groups in place, and a stale position would give a gradient to another parameter."""
        return list(map(id, params)) == self._ids and self._ranks is self.optimizer._norm_ranks

    def _lay_out(self, params: list[Tensor], trained: list[bool]) -> None:
        ranks, groups = self.optimizer._norm_ranks, self.optimizer.param_groups
        self._checked_for_replicas &= ranks is self._ranks
        self._ids, self._trained, self._ranks = list(map(id, params)), trained, ranks
        self._positions = {key: index for index, key in enumerate(self._ids)}
        self._families = {id(p): family_of(p, ranks.covers(n)) for n, g in enumerate(groups) for p in g["params"]}
        for gone in self._handles.keys() - self._positions.keys():
            self._handles.pop(gone)[1].remove()
        sizes, method = Counter[object](), weakref.WeakMethod(self._take)
        for param in itertools.compress(params, trained):
            sizes[self._families[id(param)]] += param.numel()  # not this rank's part, so that all ranks agree
            if id(param) not in self._handles:
                handle = param.register_post_accumulate_grad_hook(lambda param: (take := method()) and take(param))
                self._handles[id(param)], self._checked_for_replicas = (param, handle), False
        self._capacities = {
            family: min(max(size // _BUCKETS, _SMALLEST_BUCKET), _LARGEST_BUCKET) for family, size in sizes.items()
        }

    @torch._disable_dynamo
    def _take(self, param: Any) -> None:
        with self.lock:
            if self._ranks is not self.optimizer._norm_ranks:
                self.attach()
            if id(param) not in self._positions or param.grad is None:
                return
            if not self._checked_for_replicas and dist.is_available() and dist.is_initialized():
                refuse_replicas(self.optimizer.param_groups, self.optimizer._norm_ranks, self.name)
                self._checked_for_replicas = True
            if is_sharded(param) and param.device_mesh.device_type == "cuda" and local_part(param).is_cpu:
                torch.cuda.current_stream().synchronize()  # FSDP2 is still copying this gradient to the host
            family = self._families[id(param)]
            self.arrive(param, self._positions[id(param)])
            bucket = self.buckets.setdefault(family, _Bucket())
            bucket.grads[id(param)], param.grad = (param, param.grad), None
            bucket.elements += param.numel()
            if bucket.elements >= self._capacities.get(family, _SMALLEST_BUCKET):
                self._pass_on(self.buckets.pop(family))

    @torch.no_grad()
    def _pass_on(self, bucket: _Bucket) -> None:
        """What is refused, or is no longer this optimizer's, goes back to `.grad`."""
        try:
            if not self._knows(parameters_of(self.optimizer.param_groups)):
                self.attach()
            ours = sorted((self._positions[key], key) for key in bucket.grads if key in self._positions)
            if ours:
                self.consume({index: bucket.grads[key][1] for index, key in ours})
            for _, key in ours:
                del bucket.grads[key]
        finally:
            for param, grad in bucket.grads.values():
                param.grad = grad if param.grad is None else param.grad + grad


@functools.cache
def _watch_other_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_starved)


@torch._disable_dynamo
def _refuse_starved(optimizer: Optimizer, *_: Any) -> None:
    """Any other optimizer of the same parameters would find no gradients, and train nothing without a word."""
    for mode in list(hooked):
        owner = mode.owner()
        wraps_it = owner is None or any(group is owner.param_groups[0] for group in optimizer.param_groups)
        if not wraps_it and mode.takes_any(parameters_of(optimizer.param_groups)):
            raise ConfigError(
                f"This {type(optimizer).__name__} gets no gradients, because a {type(owner).__name__} with "
                f"gradients={mode.name!r} takes them during backward. Set its gradients to 'native' first."
            )


def _remove_hooks(handles: dict[int, tuple[Tensor, Any]]) -> None:
    for _, handle in handles.values():
        handle.remove()
    handles.clear()
