"""Shares a plain list of tensors out among the backends, and keeps the tables while the list stays alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import Tensor

from halfstep.ops import backends
from halfstep.ops.kernels.lists import ListKernels
from halfstep.ops.kernels.tables import SelectionTable
from halfstep.ops.runtimes.base import Runtime
from halfstep.ops.tensors.fingerprint import Fingerprint

Tensors = Mapping[int, Tensor]


class ListCache:
    """Tensors are named by their position in a list. There are no destinations, or one for each source."""

    def __init__(self, backend: str) -> None:
        self.backend = backends.checked_backend(backend)
        self.portable: list[int] = []
        self._outline: object = None
        self._known = Fingerprint([])
        self._shares: list[tuple[ListKernels, SelectionTable]] = []

    def fits(self, sources: Tensors, destinations: Tensors, count: int) -> bool:
        tensors = [*sources.values(), *destinations.values()]
        return (count, list(sources)) == self._outline and self._known.matches(tensors)

    def rebuild(self, sources: Tensors, destinations: Tensors, count: int) -> None:
        self._outline, self._shares = None, []
        indices: dict[Runtime | None, list[int]] = defaultdict(list)
        for index, source in sources.items():
            indices[backends.select(self.backend, [source, destinations.get(index, source)])].append(index)
        self.portable = indices.pop(None, [])
        for runtime, share in indices.items():
            assert runtime is not None
            kernels = ListKernels(runtime, count)
            for index in share:
                kernels.bind(index, sources[index], destinations.get(index))
            self._shares.append((kernels, SelectionTable(runtime, share, map(kernels.chunks.__getitem__, share))))
        self._outline, self._known = (count, list(sources)), Fingerprint([*sources.values(), *destinations.values()])

    def pointed_at(self, sources: Tensors, destinations: Tensors) -> Iterator[tuple[ListKernels, SelectionTable]]:
        for kernels, selection in self._shares:
            sides = [list(map(side.__getitem__, selection.indices)) for side in (sources, destinations) if side]
            selection.point_at(*sides)
            yield kernels, selection
