"""Many tensors as one: flatten, unflatten, scale with an overflow flag, and a collective over a list."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.ops.copy import TensorCopier
from halfstep.ops.tensors.sharding import is_sharded
from halfstep.torch_compat import copy_all


@torch.no_grad()
def flatten(tensors: Iterable[Tensor], dtype: torch.dtype | None = None) -> Tensor:
    """A new 1-D tensor that holds the values of all the tensors, which must share a dtype unless one is given."""
    tensors = _plain(tensors)
    if not tensors:
        raise ValueError("flatten() needs at least one tensor.")
    dtypes = {tensor.dtype for tensor in tensors}
    if dtype is None and len(dtypes) > 1:
        raise ValueError(f"Cannot flatten a mix of {', '.join(sorted(map(str, dtypes)))} without `dtype`.")
    flat = torch.empty(sum(t.numel() for t in tensors), dtype=dtype or tensors[0].dtype, device=tensors[0].device)
    _copy(tensors, unflatten(flat, tensors))
    return flat


def unflatten(flat: Tensor, like: Iterable[Tensor]) -> list[Tensor]:
    """Views of `flat`, one with the shape of each tensor in `like`."""
    like = list(like)
    sizes = [tensor.numel() for tensor in like]
    if flat.shape != (sum(sizes),):
        raise ValueError(f"Expected a 1-D tensor of {sum(sizes)} elements, not one of shape {tuple(flat.shape)}.")
    return [piece.view(tensor.shape) for piece, tensor in zip(flat.split(sizes), like, strict=True)]


@torch.no_grad()
def scale_tensors(
    tensors: Iterable[Tensor], factor: float | Tensor, out: Iterable[Tensor] | None = None, backend: str = "auto"
) -> Tensor:
    """Multiplies the tensors in place, or into `out`, of any floating dtypes, in one pass.

    Returns a flag on the device: whether any value stored is not finite.
    """
    sources = _plain(dict.fromkeys(tensors) if out is None else tensors)
    destinations = sources if out is None else _plain(out)
    if [t.shape for t in sources] != [t.shape for t in destinations]:
        raise ValueError("`out` must hold one tensor of the same shape for each input.")
    for tensor in (*sources, *destinations):
        if not tensor.is_floating_point():
            raise TypeError(f"scale_tensors() takes floating-point tensors, not {tensor.dtype}.")
    found_inf = torch.zeros((), dtype=torch.float32, device=sources[0].device if sources else None)
    if sources:
        TensorCopier(backend)(sources, destinations, factor, found_inf)
    return found_inf.bool()


@torch.no_grad()
def flat_collective(
    tensors: Iterable[Tensor], collective: Callable[[Tensor], object], bucket_cap_mb: float = 25
) -> None:
    """Runs an in-place collective on tensors of any dtypes and devices, once per flat bucket.

    flat_collective(model.state_dict().values(), lambda flat: dist.broadcast(flat, src=0))
    """
    tensors = _plain(tensors)
    for indices in plan_buckets(tensors, [tensor.dtype for tensor in tensors], bucket_cap_mb):
        members = [tensors[index] for index in indices]
        flat = flatten(members)
        work = collective(flat)
        if isinstance(work, dist.Work):
            work.wait()
        _copy(unflatten(flat, members), members)


def plan_buckets(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype], cap_mb: float) -> Iterator[list[int]]:
    """The indices in each bucket. A bucket has one device and dtype; only a lone tensor may exceed the cap."""
    if not cap_mb > 0:
        raise ConfigError(f"bucket_cap_mb must be a positive number, not {cap_mb!r}.")
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[int], int]] = {}
    for index, (tensor, dtype) in enumerate(zip(tensors, dtypes, strict=True)):
        size = tensor.numel() * dtype.itemsize
        indices, used = filling.get((tensor.device, dtype), ([], 0))
        if indices and used + size > cap_mb * 2**20:
            yield indices
            indices, used = [], 0
        indices.append(index)
        filling[tensor.device, dtype] = (indices, used + size)
    yield from (indices for indices, _ in filling.values())


def _plain(tensors: Iterable[Tensor]) -> list[Tensor]:
    tensors = list(tensors)
    for index, tensor in enumerate(tensors):
        if is_sharded(tensor) or tensor.layout != torch.strided:
            raise TypeError(f"Tensor {index} is sharded or sparse. Pass dense, local tensors.")
    return tensors


def _copy(sources: list[Tensor], destinations: list[Tensor]) -> None:
    # Not the scaling kernel: these copies must also keep integers and float64 to the last bit.
    copy_all(destinations, sources)
