"""Takes each gradient from its parameter during backward, and passes them on in buckets."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from halfstep.ops.step.launch import Step
from halfstep.ops.step.plan import Selection
from halfstep.ops.step.ranks import family_of
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.common.parameters import group_numbers
from halfstep.optimizers.gradients.mode import GradientMode
from halfstep.optimizers.gradients.open_step import Bucket, OpenStep, Place
from halfstep.optimizers.gradients.planner import Planner
from halfstep.optimizers.gradients.replicas import check_ranks
from halfstep.optimizers.gradients.streams import Streams, is_capturing, is_offloaded
from halfstep.optimizers.gradients.worker import Worker
from halfstep.optimizers.state.store import StateStore
from halfstep.torch_compat import current_backward

# A bucket is full at this share of the trained elements, so its gradients cost about 0.06 bytes for each.
_BUCKETS = 32
_SMALLEST_BUCKET = 1 << 17
_LARGEST_BUCKET = 1 << 25
_WORKER_BACKLOG = 24  # the worker may fall behind by this share

_requires_grad = attrgetter("requires_grad")


class HookedGradients(GradientMode, ABC):
    """A subclass says how a step begins and goes on, and what to do with a full bucket."""

    open: OpenStep | None

    def __init__(self, optimizer: Any, store: StateStore) -> None:
        super().__init__(optimizer, store)
        self.lock = threading.RLock()  # autograd has a thread for each device
        self.streams = Streams()
        self.worker = Worker()
        self.params: list[Tensor] = []
        self.places: dict[int, Place] = {}  # by position
        self._by_id: dict[int, Place] = {}
        self._handles: dict[int, RemovableHandle] = {}
        self._buckets: list[Bucket] = []
        self._copies: list[Any] = []  # the events of gradients that are on their way to the host
        self._outline: object = None
        self._checked = False
        self._detached = False
        weakref.finalize(self, _leave_parameters, self._by_id, self._handles).atexit = False

    @abstractmethod
    def begin(self, scale: float | Tensor | None) -> None:
        """Called before the first gradient of a step is taken. `scale` is that of `step()`, if that comes first."""

    @abstractmethod
    def reenter(self, step: OpenStep, position: int) -> None:
        """Called when another pass, or a second gradient for this position, finds the step open."""

    @abstractmethod
    def leave(self, step: OpenStep) -> None:
        """Called when a backward pass ends or fails."""

    @abstractmethod
    def drop(self, step: OpenStep, positions: list[int]) -> None:
        """Called for gradients that were cleared after they were taken."""

    @abstractmethod
    def consume(self, grads: dict[int, Tensor], batch: int) -> None:
        """Uses the gradients of a bucket. `batch` counts from 1."""

    def attach(self) -> None:
        if self._detached:
            raise RuntimeError(
                f"A newer optimizer has taken over parameters of this one, which has gradients={self.name!r}. "
                f"To take them back, set optimizer.gradients = {self.name!r}."
            )
        params = self.store.params
        outline = list(map(id, params)), list(map(_requires_grad, params)), self.store.norm_ranks
        if outline == self._outline:
            return
        if self.open is not None:
            self._check_positions(params)
            self.flush()
            self.join_worker()
        self.lay_out(params)
        self._outline = None if any(map(is_lazy, params)) else outline

    def detach(self) -> None:
        self.abandon()
        self._detached = True
        _leave_parameters(self._by_id, self._handles)

    def check_whole(self) -> None:
        self.join_worker()
        super().check_whole()

    def join_worker(self) -> None:
        try:
            self.worker.join()
        except Exception:
            self.half_written = True  # it has dropped gradients
            raise

    def stop_work(self) -> None:
        self.worker.wait()

    def abandon(self) -> None:
        self.worker.cancel()
        for bucket in self._buckets:
            bucket.clear()
        for position in self.open.covered if self.open else ():
            place = self.places[position]
            if place.param.grad is place.placeholder:
                place.param.grad = None
        self._copies = []
        self.open = None

    def bucket_bytes(self) -> int:
        sizes = Counter[Bucket]()
        held = 0
        for place in filter(attrgetter("elements"), self.places.values()):
            sizes[place.bucket] += place.elements
            held += local_part(place.param).nbytes
        return sum(min(size, bucket.capacity) for bucket, size in sizes.items()) * held // max(sizes.total(), 1)

    def take(self, param: Tensor) -> None:
        with self.lock:
            step = self.open
            place = self._by_id[id(param)]
            if step is None or step.backward != current_backward() or place.position in step.covered:
                if param.grad is None:
                    return
                step = self._enter_pass(place.position)
            if id(param) in self._by_id:
                self._collect(step, place)

    def select(
        self, planner: Planner, step: Step, sources: Mapping[int, Tensor], grads: Mapping[int, Tensor]
    ) -> Selection:
        for stream in self.streams.follow_all():
            planner.use_on(stream)
        return super().select(planner, step, sources, grads)

    def resume(self, scale: float | Tensor | None) -> OpenStep:
        """The step that `step()` is to finish."""
        self.check_whole()
        self.notice_edits()
        self.attach()
        if self.open is None and self.waiting() and is_capturing(self.store.device):
            raise self._capture_refusal()
        return self._open_step(scale)

    def waiting(self) -> dict[int, Tensor]:
        """The real gradients in `.grad`, which no hook has taken: they were assigned or added by hand."""
        covered = self.open.covered if self.open else ()
        uncovered = (position for position in range(len(self.params)) if position not in covered)
        return {position: grad for position in uncovered if (grad := self.params[position].grad) is not None}

    def drain(self, step: OpenStep) -> None:
        """Consumes every gradient that is left."""
        for position in self.waiting():
            self._collect(step, self.places[position])
        self.flush()
        self.check_whole()

    def flush(self) -> None:
        for bucket in self._buckets:  # in the same order on every rank
            if bucket.grads:
                self.pass_on(bucket)

    def notice_edits(self) -> None:
        """Drops the gradients whose placeholder was zeroed or replaced, and leaves in `.grad` what was added to one."""
        step = self.open
        if step is not None:
            places = (self.places[position] for position in step.covered)
            self.uncover(step, [place for place in places if place.edits or place.param.grad is not place.placeholder])

    def uncover(self, step: OpenStep, places: list[Place]) -> None:
        cleared = [place.position for place in places if place.uncover()]
        step.covered.difference_update([place.position for place in places])
        if cleared:
            self.drop(step, cleared)

    def cover(self, step: OpenStep, place: Place) -> None:
        """Leaves the placeholder in `.grad`."""
        place.edits.clear()
        step.covered.add(place.position)
        try:
            place.param.grad = place.placeholder
        except RuntimeError:  # the parameter has another shape, dtype or device than it had
            place.placeholder = None
        if place.placeholder is None:
            name = self.store.describe(place.position)
            place.make_placeholder(f"With gradients={self.name!r}, backward has taken the gradient of the {name}.")
            place.param.grad = place.placeholder

    def pass_on(self, bucket: Bucket) -> None:
        """A bucket that is refused keeps its gradients."""
        assert self.open is not None
        batch = max(map(self.open.batches.__getitem__, bucket.grads))
        job = partial(self._consume, bucket.grads, batch, self._copies)
        if bucket.overlaps:
            self.worker.submit(job, bucket.elements, self._backlog)
        else:
            self.join_worker()
            job()
        self._copies = []
        bucket.clear()

    def _consume(self, grads: dict[int, Tensor], batch: int, copies: list[Any]) -> None:
        for event in copies:
            event.synchronize()
        with torch.no_grad():
            self.consume(grads, batch)
        grads.clear()
        self.half_written = False

    def _enter_pass(self, position: int) -> OpenStep:
        if self.open is not None:
            self.reenter(self.open, position)
        if self.open is None:
            self.attach()
        step = self._open_step(None)
        step.enter(current_backward(), self._leave_pass)
        return step

    def _leave_pass(self, step: OpenStep) -> None:
        with self.lock:
            if step is self.open:
                self.leave(step)

    def _open_step(self, scale: float | Tensor | None) -> OpenStep:
        device = self.store.device
        captured = is_capturing(device)
        if self.open is None:
            self.streams.begin(captured, device)
            self.begin(scale)
            self.open = OpenStep(captured)
        elif self.open.captured != captured:
            raise self._capture_refusal()
        return self.open

    def _collect(self, step: OpenStep, place: Place) -> None:
        bucket = place.bucket
        position = place.position
        grad = place.param.grad
        if grad is None:
            return
        if not self._checked:  # now, because a framework may wrap the model after the optimizer is built
            check_ranks(self.store, self.name)
            self._checked = True
        if position in bucket.grads:  # from the last batch
            self.pass_on(bucket)
        if bucket.offloaded:
            self._copies.append(torch.cuda.current_stream().record_event())
        elif grad.is_cuda:
            self.streams.follow(grad.device)
        self.cover(step, place)
        step.batches[position] = step.batches.get(position, 0) + 1
        bucket.grads[position] = grad
        bucket.elements += place.elements
        if bucket.elements >= bucket.capacity:
            self.pass_on(bucket)

    def lay_out(self, params: list[Tensor]) -> None:
        buckets: dict[object, Bucket] = {}
        self.params = params
        self.trained = [param.requires_grad and not is_lazy(param) for param in params]
        self.places = {}
        for position, (param, number) in enumerate(zip(params, group_numbers(self.store.groups), strict=True)):
            if is_lazy(param):
                continue
            offloaded = is_offloaded(param)
            # The ranks that sum a bucket's norms must have filled it with the same tensors. Vectors have buckets of
            # their own: their formats are wider, so each would cost its bucket another launch.
            key = family_of(param, self.store.norm_ranks.covers(number)), param.dim() < 2, offloaded
            # Collectives from the worker's thread would come in another order on each rank.
            overlaps = offloaded and (self.accumulates or param.device_mesh.size() == 1)  # type: ignore[attr-defined]
            bucket = buckets.setdefault(key, Bucket(offloaded, overlaps))
            place = self.places[position] = self._by_id.setdefault(id(param), Place(param, position, 0, bucket))
            place.position = position
            place.bucket = bucket
            place.elements = param.numel() * param.requires_grad
            bucket.capacity += place.elements
            if param.requires_grad and id(param) not in self._handles:
                self._handles[id(param)] = param.register_post_accumulate_grad_hook(self.hook)
        for gone in self._by_id.keys() - set(map(id, params)):
            del self._by_id[gone]
            if gone in self._handles:
                self._handles.pop(gone).remove()
        self._buckets = list(buckets.values())
        self._backlog = sum(bucket.capacity for bucket in self._buckets) // _WORKER_BACKLOG
        for bucket in self._buckets:
            bucket.capacity = min(max(bucket.capacity // _BUCKETS, _SMALLEST_BUCKET), _LARGEST_BUCKET)
        self._checked = False

    def _check_positions(self, params: list[Tensor]) -> None:
        """Gradients wait under their positions. Only a mode that accumulates can take more parameters at the end."""
        kept = params[: len(self.params)] if self.accumulates else params
        if list(map(id, kept)) != list(map(id, self.params)):
            raise RuntimeError(
                f"With gradients={self.name!r} a step begins in backward, so the optimizer's parameters cannot change "
                "between backward() and step(). Change them after step() or abandon_step()."
            )

    def _capture_refusal(self) -> RuntimeError:
        return RuntimeError(
            f"With gradients={self.name!r}, a step begins in backward and frees its gradients. So a CUDA graph must "
            "capture backward() and step() together."
        )


def _leave_parameters(places: dict[int, Place], handles: dict[int, RemovableHandle]) -> None:
    for place in places.values():
        if place.param.grad is place.placeholder:
            place.param.grad = None
    for handle in handles.values():
        handle.remove()
    places.clear()
    handles.clear()
