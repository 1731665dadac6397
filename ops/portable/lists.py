"""The gradient norm and copy-cast-scale, for any device and floating dtype."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from halfstep.ops.formats.gradients import CODED_GRADIENT
from halfstep.ops.formats.moments import blocks_in
from halfstep.ops.portable.pieces import pieces_of
from halfstep.ops.step.result import scalar_dtype
from halfstep.ops.tensors.layout import memory_order


def square_sum(tensor: Tensor, scales: Tensor | None = None) -> Tensor:
    """With `scales`, the tensor holds gradient codes."""
    device = tensor.device if scales is None else scales.device
    dtype, order = scalar_dtype(device), memory_order(tensor)
    tensor = tensor if order is None else tensor.permute(order)
    sums = []
    for piece in pieces_of(1, tensor.numel(), device):
        values = piece.read(tensor)
        if scales is not None:
            values = CODED_GRADIENT.decode(values, piece.stored_as(blocks_in).read(scales))
        sums.append(values.to(dtype, copy=True).square_().sum())
    return sum(sums[1:], sums[0]) if sums else torch.zeros((), dtype=dtype, device=device)


def copy_scaled(source: Tensor, destination: Tensor, factor: float | Tensor, found_inf: Tensor | None) -> None:
    wide = torch.float64 if torch.float64 in (source.dtype, destination.dtype) else torch.float32
    if isinstance(factor, Tensor):
        factor = factor.to(source.device, wide).reshape(())
    for piece in pieces_of(1, source.numel(), source.device):
        values = (piece.read(source).to(wide) * factor).to(destination.device, destination.dtype)
        piece.write(destination, values)
        if found_inf is not None:
            found_inf.masked_fill_(~values.isfinite().all().to(found_inf.device), 1)


def square_sums(tensors: Mapping[int, tuple[Tensor, Tensor | None]], count: int, device: torch.device) -> Tensor:
    """One for each of `count` positions: the `square_sum` of what `tensors` has there, or else zero."""
    dtype = scalar_dtype(device)
    sums = [torch.zeros((), dtype=dtype, device=device)] * count
    for index, arguments in tensors.items():
        sums[index] = square_sum(*arguments).to(device, dtype)
    return torch.stack(sums)
