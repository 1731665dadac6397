"""Makes one parameter's state tensors, and tells whether existing ones will do."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.ops.formats.moments import TensorKinds
from halfstep.ops.formats.storage import Storage
from halfstep.ops.offload.pinned import host_copy, is_on_host_for
from halfstep.ops.portable.pieces import pieces_of
from halfstep.ops.tensors import memory
from halfstep.ops.tensors.layout import is_released, memory_order, rows_of
from halfstep.ops.tensors.sharding import as_part_of, is_placed_like, is_sharded, local_part, placed_like
from halfstep.optimizers.state.entry import State


class Layout(NamedTuple):
    """How one parameter's state must lie in memory."""

    param: Tensor
    storage: Storage
    offloaded: bool

    @property
    def order(self) -> tuple[int, ...] | None:
        """In which the tensors' dimensions are contiguous: that of the weight, where a kernel walks it in that."""
        plain = self.offloaded or self.storage.depends_on_order or is_sharded(self.param)
        return None if plain else memory_order(self.param)

    def usable(self, state: State) -> State:
        """Those of these tensors that a kernel may use as they are."""
        kinds = self._kinds(local_part(self.param))
        return {key: state[key] for key, kind in kinds.items() if self._fits(key, state.get(key), kind)}

    def completed(self, state: State) -> State:
        """These tensors, and zeros for the others.

        A master of zero does not round to its weight, so the first step replaces it.
        """
        whole = self._kinds(self.param)
        return state | {
            key: as_part_of(self._zeros(key, *kind), self.sharded_like(key), whole[key][0])
            for key, kind in self._kinds(local_part(self.param)).items()
            if key not in state
        }

    def sharded_like(self, key: str) -> Tensor:
        return local_part(self.param) if key in ("step", *self.storage.replicated_keys) else self.param

    def _kinds(self, weight: Tensor) -> TensorKinds:
        return {"step": ((), torch.int64), **self.storage.tensors(weight.shape)}

    def _is_on_host(self, key: str) -> bool:
        return self.offloaded and key not in ("step", *self.storage.resident_keys)

    def _fits(self, key: str, tensor: Any, kind: object) -> bool:
        local = local_part(tensor)
        if not holds_data(local) or (local.shape, local.dtype) != kind or local.is_neg():
            return False
        device = local_part(self.param).device
        in_place = is_on_host_for(local, device) if self._is_on_host(key) else local.device == device
        walked = local.permute(self.order) if self.order and local.dim() else local
        return in_place and walked.is_contiguous() and is_placed_like(tensor, self.sharded_like(key))

    @torch.inference_mode(False)  # state outlives the mode it was first needed in
    def _zeros(self, key: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        device = local_part(self.param).device
        if self._is_on_host(key):
            return host_copy(torch.zeros((), dtype=dtype, device="cpu").expand(shape), device)
        if self.order and shape:
            return torch.empty_permuted(shape, self.order, dtype=dtype, device=device).zero_()
        return memory.zeros(shape, dtype, device)


def holds_data(value: Any) -> bool:
    dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
    return dense and not is_released(local_part(value))


def row_slices(tensor: Tensor) -> list[Any]:
    """A few rows at a time, so that no temporary is as large as a parameter."""
    if tensor.dim() < 2 or not tensor.numel():
        return [...]
    pieces = pieces_of(*rows_of(tensor.shape), tensor.device)
    return [slice(piece.row, piece.row + piece.shape[0]) for piece in pieces if piece.column == 0]


def part_of(tensor: Tensor, param: Tensor) -> Tensor:
    """This rank's part of the tensor, cut as the parameter is."""
    return local_part(placed_like(tensor, param))


def part_of_value(value: Tensor, param: Tensor) -> Tensor:
    """The same for a value that a user gives."""
    if value.shape != param.shape:
        raise ValueError(f"Expected a value of shape {tuple(param.shape)}, not {tuple(value.shape)}.")
    return part_of(value.detach(), param)
