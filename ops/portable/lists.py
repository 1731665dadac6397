"""The gradient norm and copy-cast-scale, for any device and floating dtype."""

from __future__ import annotations

import torch
from torch import Tensor

from halfstep.ops.portable.pieces import pieces_of
from halfstep.ops.step.result import scalar_dtype


def square_sum(tensor: Tensor) -> Tensor:
    dtype = scalar_dtype(tensor.device)
    total = torch.zeros((), dtype=dtype, device=tensor.device)
    for piece in pieces_of(1, tensor.numel(), tensor.device):
        values = piece.read(tensor).to(dtype)
        total = total + (values * values).sum()
    return total


def copy_scaled(source: Tensor, destination: Tensor, factor: float | Tensor, found_inf: Tensor | None) -> None:
    wide = torch.float64 if torch.float64 in (source.dtype, destination.dtype) else torch.float32
    if isinstance(factor, Tensor):
        factor = factor.to(source.device, wide).reshape(())
    for piece in pieces_of(1, source.numel(), source.device):
        values = (piece.read(source).to(wide) * factor).to(destination.device, destination.dtype)
        piece.write(destination, values)
        if found_inf is not None:
            found_inf.masked_fill_(~values.isfinite().all().to(found_inf.device), 1)
