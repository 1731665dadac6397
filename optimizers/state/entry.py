"""One parameter's dict in `optimizer.state`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from halfstep.ops.tensors.sharding import local_part


class Entry(dict[str, Any]):
    """A dict that says when it goes, so that the weight can keep the low bits in it. Its copies are plain dicts."""

    before_going: Callable[[Entry], None] | None = None

    def __del__(self) -> None:
        if self.before_going is not None:
            self.before_going(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class OffloadedEntry(Entry):
    """Waits for the copies between the host and the GPU before it shows a tensor."""

    wait: Callable[[], None]

    def __getitem__(self, key: str) -> Any:
        return self._arrived(super().__getitem__(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self._arrived(super().get(key, default))

    def pop(self, key: str, *default: Any) -> Any:
        return self._arrived(super().pop(key, *default))

    def setdefault(self, key: str, default: Any = None) -> Any:
        return self._arrived(super().setdefault(key, default))

    def __iter__(self) -> Iterator[str]:  # so that `dict(entry)` and `entry.copy()` ask for each value
        return super().__iter__()

    def items(self) -> Any:
        self.wait()
        return super().items()

    def values(self) -> Any:
        self.wait()
        return super().values()

    def _arrived(self, value: Any) -> Any:
        if getattr(local_part(value), "is_cpu", False):
            self.wait()
        return value
