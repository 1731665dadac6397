"""Where a tensor's elements lie in memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.nn import Parameter


def layout_of(tensor: Tensor) -> tuple[int, ...]:
    """The words that `for_each_offset` in csrc/layout.h reads. Empty for a contiguous tensor."""
    if tensor.is_contiguous():
        return ()
    dims: list[list[int]] = []
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if dims and stride == dims[-1][0] * dims[-1][1]:
            dims[-1][0] *= size
        elif size != 1:
            dims.append([size, stride])
    dims += [[1, 0]] * (2 - len(dims))
    return (len(dims), *(word for dim in dims for word in dim))


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The permutation that makes a dense tensor contiguous, as for `channels_last`. None if it is, or cannot be."""
    if tensor.is_contiguous():
        return None
    order = tuple(sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True))
    return order if tensor.permute(order).is_contiguous() else None


def rows_of(shape: Sequence[int]) -> tuple[int, int]:
    """The number of rows and their length. A row is one index of dimension 0; a vector is one row."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def extent_of(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements may share an address, as in an expanded tensor."""
    if tensor.is_contiguous():
        return False
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def is_addressable(tensor: Tensor) -> bool:
    """Whether its values are simply the bytes at `data_ptr()`, which is not so for wrappers and lazy negations."""
    try:
        return (
            (tensor.is_cpu or tensor.is_cuda)
            and not tensor.is_neg()
            and (tensor.numel() == 0 or tensor.data_ptr() != 0)
        )
    except RuntimeError:
        return False


def is_released(tensor: Tensor) -> bool:
    """Whether someone has shrunk its storage, as offloading does."""
    if not (tensor.is_cpu or tensor.is_cuda) or type(tensor) not in (Tensor, Parameter) or tensor.numel() == 0:
        return False
    return tensor.untyped_storage().nbytes() < tensor.storage_offset() * tensor.itemsize + extent_of(tensor)


def refuse_released(tensors: Iterable[Tensor]) -> None:
    if any(map(is_released, tensors)):
        raise RuntimeError("A tensor's storage has been released.")


def addresses_of(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))
