"""The fp32 tensors that stand in for a parameter group inside another optimizer."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from halfstep.errors import ConfigError
from halfstep.ops.formats.weights import CopiedWeight
from halfstep.ops.tensors.sharding import is_sharded, local_part
from halfstep.optimizers.state import low_bits
from halfstep.optimizers.state.allocate import row_slices
from halfstep.optimizers.state.entry import Entry

NARROW = (torch.float16, torch.bfloat16)


@dataclass
class Master:
    """One parameter of the inner optimizer: `weight` covers `params`, and `pieces` are its parts, one for each."""

    weight: Tensor
    params: list[Tensor]
    pieces: list[Tensor]
    flat: bool = False
    _gradient: tuple[Tensor, list[Tensor]] | None = field(default=None, repr=False)
    lazy: bool = False  # it was made before its parameter had a shape
    listed: bool = False  # whether `optimizer.state` shows it

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_holders"}

    @property
    def is_copy(self) -> bool:
        return self.weight is not self.params[0]

    @functools.cached_property
    def _positions(self) -> dict[Tensor, int]:
        return {param: position for position, param in enumerate(self.params)}

    @functools.cached_property
    def _holders(self) -> dict[Tensor, Entry]:
        return defaultdict(Entry)

    def piece_of(self, param: Tensor) -> Tensor:
        return self.pieces[self._positions[param] if self.flat else 0]

    def hold_low_bits(self, param: Tensor) -> None:
        """Makes this parameter's piece the place of its low bits, for as long as the master lives."""
        holder = self._holders[param]
        if not holder:
            holder[CopiedWeight.key] = self.piece_of(param).detach()
        low_bits.record_of(param).assign(param, holder)

    @torch.no_grad()
    def take_low_bits(self, param: Tensor) -> None:
        """The same, starting from those that a cast or another optimizer has left with the weight."""
        if param.dtype in NARROW and id(self._holders[param]) not in low_bits.record_of(param).holders:
            if low_bits.are_kept(param):
                local_part(self.piece_of(param)).copy_(local_part(low_bits.value_of(param)))
            self.hold_low_bits(param)

    def is_outdated(self) -> bool:
        if self.lazy:
            return not is_lazy(self.weight)
        return self.is_copy and any(p.shape != piece.shape for p, piece in zip(self.params, self.pieces, strict=True))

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
    """One master for each parameter or, if `flat`, for each device.

    A parameter is its own master if it is wide enough already, has no shape yet, or can never be updated.
    """
    if not flat:
        return [_single(param) for param in params]
    if any(is_sharded(param) or param.dtype == torch.float64 for param in params):
        raise ConfigError("Flat master weights cannot hold DTensor or float64 parameters. Use flat=False.")
    sets: dict[torch.device | int, list[Tensor]] = {}
    for param in params:
        joins = param.dtype in (*NARROW, torch.float32) and not is_lazy(param)
        sets.setdefault(param.device if joins else id(param), []).append(param)
    return [_single(members[0]) if isinstance(key, int) else _joined(members) for key, members in sets.items()]


@torch.no_grad()
def updated_masters(params: list[Tensor], flat: bool, known: Mapping[Tensor, Master]) -> list[Master]:
    """The masters of a group that may have been edited: the `known` ones wherever they still fit."""
    if not flat:
        return [known[p] if p in known and not known[p].is_outdated() else _single(p) for p in params]
    old = list({id(known[param]): known[param] for param in params if param in known}.values())
    if {param for master in old for param in master.params} == set(params) and not any(map(Master.is_outdated, old)):
        return old
    new = make_masters(params, flat)
    old_pieces = dict(copied_pieces(old))
    for param, piece in copied_pieces(new):
        if param in old_pieces and old_pieces[param].shape == piece.shape:
            piece.copy_(old_pieces[param])
    return new


def copied_pieces(masters: Iterable[Master]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter that is not its own master, with its fp32 values."""
    return (pair for master in masters if master.is_copy for pair in zip(master.params, master.pieces, strict=True))


def _single(param: Tensor) -> Master:
    weight = param.float().requires_grad_() if param.dtype in NARROW and not is_lazy(param) else param
    return Master(weight, [param], [weight], lazy=is_lazy(param))


def _joined(params: list[Tensor]) -> Master:
    weight = torch.cat([param.reshape(-1).float() for param in params])
    pieces = _split(weight.detach(), params)
    return Master(weight.requires_grad_(), params, pieces, flat=True)


def current_value(param: Tensor, piece: Tensor, out: Tensor | None = None) -> Tensor:
    """The master's value where it still rounds to the weight, and the weight's where someone has changed that.

    Edits through `.data` leave no trace but their values.
    """
    if param.device.type == "xla":  # its compiler would drop the rounding from the comparison below
        value = CopiedWeight(param.dtype).decode(param, piece)
        return value if out is None else out.copy_(value)
    return torch.where(piece.to(param.dtype) == param, piece, param, out=out)


def follow_edits(param: Tensor, piece: Tensor) -> None:
    """Gives the master its `current_value`, for plain tensors."""
    if not param.is_cpu:
        current_value(param, piece, out=piece)
        return
    # Here asking costs no wait, and a few rows at a time stay in the cache.
    for rows in row_slices(param):
        if not torch.equal(piece[rows].to(param.dtype), param[rows]):
            current_value(param[rows], piece[rows], out=piece[rows])


def _split(flat: Tensor, params: list[Tensor]) -> list[Tensor]:
    pieces = flat.split([param.numel() for param in params])
    return [piece.view(param.shape) for piece, param in zip(pieces, params, strict=True)]
