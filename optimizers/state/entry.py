"""One parameter's dict in `optimizer.state`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from halfstep.ops.offload.host_dict import on_host
from halfstep.ops.tensors.sharding import local_part

State = dict[str, Any]


class StateError(ValueError):
    """State that does not fit its parameter. The message continues a sentence that names the parameter."""


class Entry(State):
    """One parameter's state. When it is cleared or garbage-collected, it hands its low bits back to the parameter.

    Its copies are plain dicts.
    """

    hand_back: Callable[[Entry], None] | None = None
    #: The moments' formats when it was last in order. Nothing else tells fp16 codes from floats in place of int8 ones.
    formats: Any = ()
    wait: Callable[[], None]  # only of an OffloadedEntry

    def clear(self) -> None:
        if self.hand_back is not None and not sys.is_finalizing():
            self.hand_back(self)
        super().clear()

    __del__ = clear

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class OffloadedEntry(Entry):
    """Waits for the copies between the host and the GPU before it shows a tensor, and keeps its tensors on the host."""

    def __getitem__(self, key: str) -> Any:
        if _is_on_host(super().get(key)):
            self.wait()
        return super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        """Lightning moves each tensor to the GPU after loading, where all of them would not fit."""
        old = self.get(key)
        super().__setitem__(key, on_host(value) if _is_on_host(old) and old.dim() else value)

    def pop(self, *arguments: Any) -> Any:
        self.wait()
        return super().pop(*arguments)

    def __iter__(self) -> Iterator[str]:  # so that `dict(entry)` and `entry.copy()` ask for each value
        return super().__iter__()

    # These go through the methods above, which dict's own would not.
    get: Any = MutableMapping.get
    setdefault: Any = MutableMapping.setdefault
    items: Any = MutableMapping.items
    values: Any = MutableMapping.values


def state_bytes(optimizer: Any) -> int:
    """The memory that any optimizer's state takes on this rank."""
    values = (value for state in optimizer.state.values() if isinstance(state, Mapping) for value in state.values())
    return sum(local_part(value).nbytes for value in values if isinstance(value, Tensor))


def _is_on_host(value: Any) -> bool:
    return getattr(local_part(value), "is_cpu", False)
