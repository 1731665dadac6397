"""Takes each gradient from its parameter during backward, and passes them on in buckets."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from halfstep.ops.step.ranks import family_of
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.gradients.mode import GradientMode
from halfstep.optimizers.gradients.open_step import Bucket, OpenStep, Place
from halfstep.optimizers.gradients.replicas import check_ranks
from halfstep.optimizers.gradients.streams import is_capturing, is_offloaded
from halfstep.optimizers.state.store import StateStore
from halfstep.torch_compat import current_backward

# A bucket is full at this share of the trained elements, so its gradients cost about 0.06 bytes for each.
_BUCKETS = 32
_SMALLEST_BUCKET = 1 << 17
_LARGEST_BUCKET = 1 << 25
WORKER_BACKLOG = 24  # the worker may fall behind by this share


class HookedGradients(GradientMode, ABC):
    """A subclass says how a step begins and goes on, and what to do with a full bucket."""

    open: OpenStep | None
    _checked: bool

    def __init__(self, store: StateStore) -> None:
        super().__init__(store)
        self.lock = threading.RLock()  # autograd has a thread for each device
        self.places: list[Place] = []
        self._handles: dict[int, RemovableHandle] = {}  # by the id of the parameter
        self._buckets: list[Bucket] = []
        self._copies: list[Any] = []  # the events of gradients that are on their way to the host
        self._outline: Any = None
        self._is_detached = False

    @abstractmethod
    def begin(self, scale: float | Tensor | None) -> None:
        """Called before the first gradient of a step is taken. `scale` is that of `step()`, if that comes first."""

    @abstractmethod
    def reenter(self, step: OpenStep, place: Place) -> None:
        """Called when another pass, or a second gradient for this place, finds the step open."""

    @abstractmethod
    def leave(self, step: OpenStep) -> None:
        """Called when a backward pass ends or fails."""

    @abstractmethod
    def drop(self, step: OpenStep, places: list[Place]) -> None:
        """Called for gradients that were cleared after they were taken."""

    @abstractmethod
    def consume(self, grads: dict[int, Tensor], batch: int) -> None:
        """Uses the gradients of a bucket, which are given by position. `batch` counts from 1."""

    def attach(self) -> None:
        if self._is_detached:
            raise RuntimeError(
                f"A newer optimizer has taken over parameters of this one, which has gradients={self.name!r}. "
                f"To take them back, set optimizer.gradients = {self.name!r}."
            )
        params = self.store.params
        identities = list(map(id, params))
        if self.open is None:
            trained = [param.requires_grad and not is_lazy(param) for param in params]
            if self._outline != (outline := (identities, trained, self.store.norm_ranks)):
                self._lay_out(params, trained)
                self._outline = outline
        elif identities != self._outline[0]:
            raise RuntimeError(
                f"With gradients={self.name!r} a step begins in backward, so the optimizer's parameters cannot change "
                "between backward() and step(). Change them after step() or abandon_step()."
            )

    def leave_parameters(self) -> None:
        self._is_detached = True
        for place in self.places:
            place.remove_placeholder()
        for handle in self._handles.values():
            handle.remove()

    def check_idle(self) -> None:
        super().check_idle()
        self.notice_edits()
        if self.open is not None:
            raise RuntimeError(f"Backward has begun a step with gradients={self.name!r}. Call step() before this.")

    def abandon(self) -> None:
        super().abandon()
        for bucket in self._buckets:
            bucket.clear()
        for place in self.open.covered if self.open else ():
            place.remove_placeholder()
        self.open = None

    def bucket_bytes(self) -> int:
        return sum(bucket.nbytes for bucket in self._buckets)

    def take(self, param: Tensor) -> None:
        with self.lock:
            if param.grad is None:
                return
            step = self.open
            place = self._by_id[id(param)]
            if step is None or step.backward != current_backward() or place in step.covered:
                if step is not None:
                    self.reenter(step, place)
                step = self._opened(None)
                step.enter(current_backward(), self._leave_pass)
                if not (place := self._by_id.get(id(param))):  # type: ignore[assignment]
                    return
            self._collect(step, place)

    def resume(self, scale: float | Tensor | None) -> OpenStep:
        """The step that `step()` is to finish."""
        self.check_whole()
        self.notice_edits()
        self.attach()
        if self.open is None and is_capturing(self.store.device) and self.waiting():
            raise self._capture_refusal()
        step = self._opened(scale)
        self.streams.follow_all()
        return step

    def drain(self, step: OpenStep) -> None:
        """Consumes every gradient that is left."""
        for place in self.places:
            if place not in step.covered and place.param.grad is not None:  # assigned or added by hand
                self._collect(step, place)
        self.flush()
        self.check_whole()

    def flush(self) -> None:
        for bucket in self._buckets:  # in the same order on every rank
            if bucket.grads:
                self.pass_on(bucket)

    def notice_edits(self) -> None:
        """Drops the gradients whose placeholder was zeroed or replaced, and leaves in `.grad` what was added to one."""
        if step := self.open:
            edited = [place for place in step.covered if place.edits or place.param.grad is not place.placeholder]
            self.uncover(step, edited)

    def uncover(self, step: OpenStep, places: list[Place]) -> None:
        step.covered.difference_update(places)
        if cleared := [place for place in places if place.uncover()]:
            self.drop(step, cleared)

    def cover(self, step: OpenStep, place: Place) -> None:
        if not place.cover():
            name = self.store.describe(place.position)
            place.make_placeholder(f"With gradients={self.name!r}, backward has taken the gradient of the {name}.")
        step.covered.add(place)

    def pass_on(self, bucket: Bucket) -> None:
        """A bucket that is refused keeps its gradients."""
        assert self.open is not None
        job = partial(self._consume, bucket.grads, self.open.batch, self._copies)
        if bucket.overlaps:
            self.worker.submit(job, bucket.elements, self._backlog)
        else:
            self.check_whole()
            self.streams.follow_all()
            job()
        self._copies = []
        bucket.clear()

    @torch.no_grad()
    def _consume(self, grads: dict[int, Tensor], batch: int, copies: list[Any]) -> None:
        for event in copies:
            event.synchronize()
        self.consume(grads, batch)
        grads.clear()
        self.half_written = False

    def _leave_pass(self, step: OpenStep) -> None:
        with self.lock:
            if step is self.open:
                self.leave(step)

    def _opened(self, scale: float | Tensor | None) -> OpenStep:
        device = self.store.device
        captured = is_capturing(device)
        if self.open is None:
            self.attach()
            self.streams.begin(captured, device)
            self.begin(scale)
            self.open = OpenStep(captured)
        elif self.open.captured != captured:
            raise self._capture_refusal()
        return self.open

    def _collect(self, step: OpenStep, place: Place) -> None:
        if not self._checked:  # now, because a framework may wrap the model after the optimizer is built
            check_ranks(self.store, self.name)
            self._checked = True
        bucket = place.bucket
        grad = place.param.grad
        if step.taken.get(place) == step.batch:
            self.flush()
            step.batch += 1
        if bucket.offloaded:
            self._copies.append(torch.cuda.current_stream().record_event())
        elif grad.is_cuda:
            self.streams.follow(grad.device)
        step.taken[place] = step.batch
        bucket.grads[place.position] = grad
        bucket.elements += place.elements
        self.cover(step, place)
        if bucket.elements >= bucket.capacity:
            self.pass_on(bucket)

    def _lay_out(self, params: list[Tensor], trained: list[bool]) -> None:
        buckets: dict[object, Bucket] = {}
        self.params = params
        self.trained = trained
        self.places.clear()
        apart = self.store.norm_ranks.apart(self.store.groups)
        for position, param in enumerate(params):
            offloaded = is_offloaded(param)
            # Collectives from the worker's thread would come in another order on each rank.
            overlaps = offloaded and (self.accumulates or param.device_mesh.size() == 1)  # type: ignore[attr-defined]
            # The ranks that sum a bucket's norms must have filled it with the same tensors. Vectors have buckets of
            # their own: their formats are wider, so each would cost its bucket another launch.
            key = family_of(param, position in apart), trained[position] and param.dim() < 2, offloaded
            place = Place(param, position, buckets.setdefault(key, Bucket(offloaded, overlaps)))
            self.places.append(place)
            if trained[position]:
                place.elements = param.numel()
                place.bucket.capacity += param.numel()
                place.bucket.nbytes += local_part(param).nbytes
                if id(param) not in self._handles:
                    self._handles[id(param)] = param.register_post_accumulate_grad_hook(self.hook)
        self._by_id = {id(place.param): place for place in self.places}
        for gone in self._handles.keys() - self._by_id.keys():
            self._handles.pop(gone).remove()
        self._buckets = list(buckets.values())
        self._backlog = sum(place.elements for place in self.places) // WORKER_BACKLOG
        for bucket in self._buckets:
            whole = max(bucket.capacity, 1)
            bucket.capacity = min(max(whole // _BUCKETS, _SMALLEST_BUCKET), _LARGEST_BUCKET)
            bucket.nbytes = bucket.nbytes * min(bucket.capacity, whole) // whole
        self._checked = False

    def _capture_refusal(self) -> RuntimeError:
        return RuntimeError(
            f"With gradients={self.name!r}, a step begins in backward and frees its gradients. So a CUDA graph must "
            "capture backward() and step() together."
        )
