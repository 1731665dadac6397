"""Takes each gradient from its parameter during backward, and passes them on in buckets, so that launches stay few."""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from halfstep.ops.errors import warn_once
from halfstep.ops.step.plan import Selection
from halfstep.ops.step.ranks import family_of
from halfstep.ops.tensors.sharding import is_sharded, local_part
from halfstep.optimizers.common.options import clip_norm_of
from halfstep.optimizers.engine.planner import Planner
from halfstep.optimizers.gradients import observers
from halfstep.optimizers.gradients.mode import GradientMode, attached
from halfstep.optimizers.gradients.open_step import Bucket, OpenStep
from halfstep.optimizers.gradients.replicas import check_ranks
from halfstep.optimizers.gradients.streams import Streams, is_capturing, wait_for_offloaded_gradient
from halfstep.optimizers.state.store import StateStore
from halfstep.torch_compat import current_backward, never_compiled

# A bucket is full at this share of the trained elements, so its gradients cost about 0.06 bytes for each.
_BUCKETS = 32
_SMALLEST_BUCKET, _LARGEST_BUCKET = 1 << 17, 1 << 25

_traits = attrgetter("requires_grad", "__class__")  # a lazy parameter changes its class when it gets a shape

Step = TypeVar("Step", bound=OpenStep)


class _Place(NamedTuple):
    position: int
    family: object
    elements: int  # not this rank's part, so that all ranks agree
    offloaded: bool  # by FSDP2


class HookedGradients(GradientMode, Generic[Step]):
    """A subclass says how a step begins, what to do when a gradient arrives, and what with a full bucket."""

    frees_grad = True

    def __init__(self, store: StateStore) -> None:
        super().__init__(store)
        self.open: Step | None = None
        self.lock = threading.RLock()  # autograd has a thread for each device
        self.streams = Streams()
        self._handles: dict[int, tuple[Tensor, Any]] = {}
        self._places: dict[int, _Place] = {}
        self._capacities: dict[object, int] = {}
        self._bucket_elements = 0
        self._outline: object = None
        self._checked = self._replaced = False
        weakref.finalize(self, _remove_hooks, self._handles)
        attached.add(self)
        observers.observe_other_optimizers()
        observers.observe_zero_grad()

    @abstractmethod
    def begin(self, captured: bool, scale: float | Tensor | None) -> Step:
        """`scale` is that of `step()`, if no backward pass has come before."""

    @abstractmethod
    def enter_backward(self, step: Step) -> None:
        """Called before the first gradient of each backward pass is taken, and may refuse it."""

    @abstractmethod
    def arrive(self, step: Step, param: Tensor, position: int) -> None:
        """Called before a gradient joins its bucket."""

    @abstractmethod
    def consume(self, step: Step, grads: dict[int, Tensor]) -> None:
        """Removes the gradients from `grads` as it uses them."""

    def attach(self) -> None:
        if self._replaced:
            raise RuntimeError(
                f"A newer optimizer has taken over parameters of this one, which has gradients={self.name!r}. "
                f"To take them back, set optimizer.gradients = {self.name!r}."
            )
        params = self.store.params
        outline = list(map(id, params)), list(map(_traits, params)), self.store.norm_ranks
        if outline != self._outline:
            self._lay_out(params, [param.requires_grad and not is_lazy(param) for param in params])
            self._outline, self._checked = outline, False

    def detach(self) -> None:
        self.abandon()
        _remove_hooks(self._handles)
        attached.discard(self)

    def give_up(self) -> None:
        self._replaced = True
        self.detach()

    def has_any(self, ids: set[int]) -> bool:
        return not ids.isdisjoint(self._handles)

    @property
    def is_open(self) -> bool:
        return self.open is not None

    def look_again(self) -> None:
        with self.lock:
            if self.open is not None and self.open.backward == current_backward():
                self.open.backward = -1

    def abandon(self) -> None:
        super().abandon()
        if self.open is not None:
            self.open.close()
        self.open = None

    def bucket_bytes(self) -> int:
        params = [param for param in self.store.params if param.requires_grad and not is_lazy(param)]
        held, elements = sum(local_part(param).nbytes for param in params), sum(map(Tensor.numel, params))
        return self._bucket_elements * held // max(elements, 1)

    def before_running(
        self, selection: Selection, sources: Mapping[int, Tensor], planner: Planner | None = None
    ) -> None:
        self.streams.follow_all()
        for stream in self.streams.last.values():
            (planner or self.planner).use_on(stream, sources)

    def resume(self, scale: float | Tensor | None) -> Step:
        """The step that `step()` is to finish."""
        self.attach()
        if self.open is None and self.waiting() and is_capturing(self.store.device):
            raise self._capture_refusal()
        self._check_capture()
        self.open = self.open or self._begin(scale)
        self.streams.follow_all()
        return self.open

    def drain(self, step: Step) -> None:
        """Passes on the buckets, and gradients that no hook has taken: assigned by hand, or of a failed bucket."""
        step.interrupted, params = True, self.store.params  # until the caller closes it
        try:
            for position in self.waiting():
                self._collect(step, params[position], params[position].grad)
            self.flush(step)
        finally:
            while step.buckets:
                _give_back(step.buckets.popitem()[1].grads.values())

    def flush(self, step: Step) -> None:
        for family in [*self._capacities, *step.buckets]:  # in the same order on every rank
            if family in step.buckets:
                self._pass_on(step, step.buckets.pop(family))

    def _lay_out(self, params: list[Tensor], trained: list[bool]) -> None:
        ranks = self.store.norm_ranks
        apart = [ranks.covers(number) for number, group in enumerate(self.store.groups) for _ in group["params"]]
        self._places = {id(param): _place_of(param, n, apart[n]) for n, param in enumerate(params)}
        for gone in self._handles.keys() - self._places.keys():
            self._handles.pop(gone)[1].remove()
        sizes, method = Counter[object](), weakref.WeakMethod(self._take)
        for param in itertools.compress(params, trained):
            sizes[self._places[id(param)].family] += param.numel()
            if id(param) not in self._handles:
                handle = param.register_post_accumulate_grad_hook(lambda param: (take := method()) and take(param))
                self._handles[id(param)] = param, handle
        self._capacities = {
            family: min(max(size // _BUCKETS, _SMALLEST_BUCKET), _LARGEST_BUCKET) for family, size in sizes.items()
        }
        self._bucket_elements = sum(min(size, self._capacities[family]) for family, size in sizes.items())

    @never_compiled
    def _take(self, param: Tensor) -> None:
        with self.lock:
            if (grad := param.grad) is None:
                return
            step, backward = self.open, current_backward()
            if step is None or step.backward != backward:
                if step is None or self.accumulates:
                    self.attach()
                if id(param) not in self._places:
                    return
                self._check_capture()
                step = self.open = step or self._begin(None)
                self.enter_backward(step)
                step.enter(backward)
            self._collect(step, param, grad)

    def _collect(self, step: Step, param: Any, grad: Any) -> None:
        key = id(param)
        position, family, elements, offloaded = self._places[key]
        if not self._checked:
            self._check_setting()
        if offloaded:
            wait_for_offloaded_gradient(param)
        elif grad.is_cuda:
            self.streams.follow(grad.device)
        self.arrive(step, param, position)
        bucket = step.buckets.get(family) or step.buckets.setdefault(family, Bucket())
        param.grad, bucket.grads[key] = None, (param, grad)
        bucket.elements += elements
        if bucket.elements >= self._capacities.get(family, _SMALLEST_BUCKET):
            self._pass_on(step, step.buckets.pop(family))

    def _pass_on(self, step: Step, bucket: Bucket) -> None:
        """What fails, or is no longer this optimizer's, goes back to `.grad`."""
        places, members = self._places, bucket.grads
        keys = {places[key].position: key for key in members if key in places}
        grads = {position: members[keys[position]][1] for position in sorted(keys)}
        try:
            if grads:
                with torch.no_grad():
                    self.consume(step, grads)
        finally:
            _give_back(map(members.__getitem__, members.keys() - places.keys() | set(map(keys.__getitem__, grads))))

    def _begin(self, scale: float | Tensor | None) -> Step:
        captured = is_capturing(self.store.device)
        self.streams.begin(captured)
        if (device := self.store.device).type == "cuda":
            self.streams.follow(device)
        return self.begin(captured, scale)

    def _check_capture(self) -> None:
        if self.open is not None and self.open.captured != is_capturing(self.store.device):
            raise self._capture_refusal()

    def _capture_refusal(self) -> RuntimeError:
        return RuntimeError(
            f"With gradients={self.name!r}, a step begins in backward and frees its gradients. So a CUDA graph must "
            "capture backward() and step() together."
        )

    def _check_setting(self) -> None:
        """At the first gradient, because a framework may wrap the model after the optimizer is built."""
        check_ranks(self.store, self.name)
        accelerate = sys.modules.get("accelerate.state")
        if accelerate and accelerate.is_initialized() and not clip_norm_of(self.store.groups):
            warn_once(
                f"gradients={self.name!r} frees .grad during backward, so Accelerate's clip_grad_norm_ clips nothing. "
                "Pass max_grad_norm to the optimizer. max_grad_norm=math.inf says that you want no clipping."
            )
        self._checked = True


def _place_of(param: Tensor, position: int, apart: bool) -> _Place:
    """Vectors have buckets of their own. Their formats are wider, so each would cost its bucket another launch."""
    if is_lazy(param):
        return _Place(position, None, 0, False)
    offloaded = is_sharded(param) and local_part(param).device.type != param.device_mesh.device_type  # type: ignore[attr-defined]
    return _Place(position, (family_of(param, apart), param.dim() < 2), param.numel(), offloaded)


def _give_back(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    for param, grad in pairs:
        param.grad = grad if param.grad is None else param.grad + grad


def _remove_hooks(handles: dict[int, tuple[Tensor, Any]]) -> None:
    for _, handle in handles.values():
        handle.remove()
    handles.clear()
