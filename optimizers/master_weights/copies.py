"""The fp32 tensors that stand in for a parameter group inside another optimizer."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.ops.formats.weights import MasterWeight
from halfstep.ops.tensors.sharding import is_sharded


@dataclass
class Master:
    """One parameter of the inner optimizer: `weight` covers `params`, and `pieces` are its parts, one for each."""

    weight: Tensor
    params: list[Tensor]
    pieces: list[Tensor]
    flat: bool = False
    _gradient: tuple[Tensor, list[Tensor]] | None = field(default=None, repr=False)

    @property
    def is_copy(self) -> bool:
        return self.weight is not self.params[0]

    def gradient(self) -> tuple[Tensor, list[Tensor]]:
        """A buffer like `weight` and its pieces, allocated once."""
        if self._gradient is None:
            whole = torch.zeros_like(self.weight)
            self._gradient = whole, _split(whole, self.params) if self.flat else [whole]
        return self._gradient

    def reattach(self) -> None:
        """Makes the pieces views again, which pickling undoes."""
        self._gradient = None
        if self.flat:
            self.pieces = _split(self.weight.detach(), self.params)


@torch.no_grad()
def make_masters(params: list[Tensor], flat: bool) -> list[Master]:
    """One master for each parameter or, if `flat`, for each device. fp32 and float64 tensors are their own."""
    if not flat:
        weights = [param if param.dtype.itemsize >= 4 else param.float().requires_grad_() for param in params]
        return [Master(weight, [param], [weight]) for weight, param in zip(weights, params, strict=True)]
    if any(is_sharded(param) or param.dtype == torch.float64 for param in params):
        raise ConfigError("Flat master weights cannot hold DTensor or float64 parameters. Use flat=False.")
    masters = []
    for device in dict.fromkeys(param.device for param in params):
        members = [param for param in params if param.device == device]
        weight = torch.cat([param.reshape(-1).float() for param in members])
        pieces = _split(weight.detach(), members)
        masters.append(Master(weight.requires_grad_(), members, pieces, flat=True))
    return masters


def current_value(param: Tensor, piece: Tensor, out: Tensor | None = None) -> Tensor:
    """The master's value where it still rounds to the weight, and the weight's where someone has changed that.

    Edits through `.data` leave no trace but their values.
    """
    if param.device.type == "xla":  # its compiler would drop the rounding from the comparison below
        value = MasterWeight(param.dtype).decode(param, piece)
        return value if out is None else out.copy_(value)
    return torch.where(piece.to(param.dtype) == param, piece, param, out=out)


def _split(flat: Tensor, params: list[Tensor]) -> list[Tensor]:
    pieces = flat.split([param.numel() for param in params])
    return [piece.view(param.shape) for piece, param in zip(pieces, params, strict=True)]
