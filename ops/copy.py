"""Copy, cast, multiply and check a list of tensors in one pass."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.ops.list_cache import ListCache
from halfstep.ops.portable.lists import copy_scaled
from halfstep.ops.tensors.layout import overlaps_itself


class TensorCopier:
    """Keeps its tables from call to call, so use one for each list.

    A destination may be its own source, but must not overlap any other tensor of the call.
    """

    def __init__(self, backend: str = "auto") -> None:
        self._cache = ListCache(backend)

    def __reduce__(self) -> tuple[type[TensorCopier], tuple[str]]:
        return TensorCopier, (self._cache.backend,)

    @torch.no_grad()
    def __call__(
        self,
        sources: Sequence[Tensor],
        destinations: Sequence[Tensor],
        factor: float | Tensor = 1.0,
        found_inf: Tensor | None = None,
    ) -> None:
        """Sets `found_inf`, an fp32 scalar, to 1 if any value stored is not finite."""
        if len(sources) != len(destinations):
            raise ValueError(f"There are {len(sources)} sources for {len(destinations)} destinations.")
        sides = dict(enumerate(sources)), dict(enumerate(destinations))
        if not self._cache.fits(*sides, len(sources)):
            _check_pairs(sources, destinations)
            self._cache.rebuild(*sides, len(sources))
        for kernels, selection in self._cache.pointed_at(*sides):
            flag, device = found_inf, kernels.runtime.device
            if flag is not None and (flag.device, flag.dtype) != (device, torch.float32):
                flag = torch.zeros((), dtype=torch.float32, device=device)
            kernels.copy(selection, factor, flag)
            if found_inf is not None and flag is not None and flag is not found_inf:
                found_inf.masked_fill_(flag.bool().to(found_inf.device), 1)
        for index in self._cache.portable:
            copy_scaled(sources[index], destinations[index], factor, found_inf)
        torch.autograd.graph.increment_version(destinations)


def _check_pairs(sources: Sequence[Tensor], destinations: Sequence[Tensor]) -> None:
    for index, (source, destination) in enumerate(zip(sources, destinations, strict=True)):
        if source.numel() != destination.numel():
            raise ValueError(f"Tensor {index} has {source.numel()} elements, its destination {destination.numel()}.")
        if overlaps_itself(destination):
            raise ValueError(f"Destination {index} has elements that share memory, as after expand().")
