"""One flat buffer that carries the gradients of several parameters."""

from __future__ import annotations

import torch
from torch import Tensor

from halfstep.ops.copy import TensorCopier
from halfstep.optimizers.gradients.mode import gradient_dtype

_ALIGNMENT = 8  # elements, so that every slot starts on a 16-byte boundary


class Bucket:
    """`flat` holds a slot for each parameter, then a `tail` of `extra` elements for the owner's use."""

    def __init__(self, params: list[Tensor], dtype: torch.dtype, extra: int, views: bool, backend: str) -> None:
        self.params = params
        sizes = [-(-param.numel() // _ALIGNMENT) * _ALIGNMENT for param in params]
        self.flat = torch.zeros(sum(sizes) + extra, dtype=dtype, device=params[0].device)
        *pieces, self.tail = self.flat.split([*sizes, extra])
        self._slots = [piece[: p.numel()].view(p.shape) for piece, p in zip(pieces, params, strict=True)]
        # A gradient must keep its dtype, and torch's fused optimizers also assume its parameter's strides.
        self._as_view = [views and gradient_dtype(p) == dtype and p.is_contiguous() for p in params]
        self._packer, self._unpacker = TensorCopier(backend), TensorCopier(backend)

    def pack(self, factor: float) -> None:
        grads, slots = [], []
        for param, slot in zip(self.params, self._slots, strict=True):
            if param.grad is None:
                slot.zero_()
            else:
                grads.append(param.grad)
                slots.append(slot)
        if grads:
            self._packer(grads, slots, factor)

    def unpack(self, unused: set[Tensor]) -> None:
        """Gives every parameter its gradient, except those that are `unused` on all ranks."""
        slots, grads = [], []
        for param, slot, as_view in zip(self.params, self._slots, self._as_view, strict=True):
            if unused and param in unused:
                continue
            if as_view:
                # A fresh alias, because zero_grad() and autograd may detach or replace the data of a .grad.
                param.grad = slot.detach()
                continue
            if param.grad is None:
                param.grad = torch.empty_like(param, dtype=gradient_dtype(param))
            slots.append(slot)
            grads.append(param.grad)
        if grads:
            self._unpacker(slots, grads)
