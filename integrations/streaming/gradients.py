"""Lets backward go on while a gradient travels to the host. FSDP2 would wait for each one that has a hook."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.torch_compat import (
    accumulation_hooks,
    default_reduce_scatter,
    tree_map_only,
    wrapper_tensor,
)


def copy_without_waiting(unit: Any) -> None:
    """Has a unit of FSDP2 reduce its gradients into a buffer whose copies to the host make nobody wait."""

    def allocate(size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        buffer = torch.empty(*size, dtype=dtype, device=device)
        # Gradients that no hook takes stay until the step. Pinned, each would be rounded up to a power of two.
        return buffer.as_subclass(_Reduced) if any(map(accumulation_hooks, unit.parameters())) else buffer

    collective = default_reduce_scatter()
    collective.allocate = allocate
    unit.set_custom_reduce_scatter(collective)


class _Reduced(Tensor):
    """Gradients on the GPU, which FSDP2 is about to move with `to`."""

    def to(self, target: Any, **options: Any) -> Tensor:  # type: ignore[override]
        if target != torch.device("cpu"):
            return super().to(target, **options)
        source = self.as_subclass(Tensor)
        try:
            values = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
        except RuntimeError:  # the system pins no more
            return source.cpu()
        values.copy_(source, non_blocking=True)
        return _Arriving(values, torch.cuda.current_stream().record_event())


class _Arriving(Tensor):
    """A gradient on its way to the host. Whoever uses its values first waits for them."""

    _buffer: Tensor
    _event: Any

    __torch_function__ = torch.nn.Parameter.__torch_function__  # type: ignore[assignment]  # which does nothing

    def __new__(cls, values: Tensor, event: Any) -> _Arriving:
        tensor = wrapper_tensor(cls, values)
        tensor._buffer = values
        tensor._event = event
        return tensor

    def wait(self) -> Tensor:
        """Returns the plain tensor, once it is complete. torch's own tensors in flight have the same method."""
        if (event := self._event) is not None:
            event.synchronize()
            self._event = None
        return self._buffer

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0]._buffer, args[0]._event)
        args, kwargs = tree_map_only(cls, cls.wait, (args, kwargs or {}))
        return func(*args, **kwargs)
