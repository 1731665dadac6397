"""One parameter's dict in `optimizer.state`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Entry(dict[str, Any]):
    """A dict that says when it goes, so that the weight can keep the low bits in it. Its copies are plain dicts."""

    before_going: Callable[[Entry], None] | None = None

    def __del__(self) -> None:
        if self.before_going is not None:
            self.before_going(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())
