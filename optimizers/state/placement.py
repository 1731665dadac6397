"""Where state lives under `offload=True`. It is made and converted on the host, beside a stand-in for its weight."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.ops.formats.average import averages_in
from halfstep.ops.formats.storage import Storage
from halfstep.ops.offload.pinned import host_copy, is_on_host_for
from halfstep.ops.tensors.layout import memory_order
from halfstep.ops.tensors.sharding import as_part_of, local_part
from halfstep.optimizers.state.allocate import State, fits
from halfstep.optimizers.state.low_bits import KEYS
from halfstep.optimizers.state.recipe import Recipe

_SMALLEST_OFFLOADED = 1 << 15  # elements. A copy costs the host as much time for a bias as for a matrix


def offloads(param: Tensor, recipe: Recipe, on_gpu: bool = False) -> bool:
    """`on_gpu` answers as if the parameter were on one."""
    if not recipe.offload:
        return False
    local = local_part(param)
    if local.device.type == "xla":
        raise ConfigError("offload=True cannot run on XLA, where each piece of the state would be a graph of its own.")
    return (on_gpu or not local.is_cpu) and local.numel() >= _SMALLEST_OFFLOADED


def offloaded_bytes(param: Tensor, storage: Storage) -> int:
    tensors = storage.tensors(local_part(param).shape)
    return sum(math.prod(tensors[key][0]) * tensors[key][1].itemsize for key in _offloaded_keys(storage))


def stand_in(param: Tensor, state: Mapping[str, Any] | None = None) -> Tensor:
    """A weight like this one on the host. It has its values only if converting this state could need them."""
    local = local_part(param).detach()
    needs_values = state and (averages_in(state, param.dtype) or any(key in state for key in KEYS))
    return as_part_of(local.cpu() if needs_values else torch.empty_like(local, device="cpu"), param, param.shape)


def fits_on_host(state: State, param: Tensor, storage: Storage) -> bool:
    device, offloaded = local_part(param).device, _offloaded_keys(storage)
    tensors = {key: state.get(key) for key in ("step", *storage.tensors(()))}
    for key, tensor in tensors.items():
        local = local_part(tensor)
        if not isinstance(local, Tensor):
            return False
        if not (is_on_host_for(local, device) if key in offloaded else local.device == device):
            return False
    resident = {key: _changed(tensors[key], _empty_on_host) for key in tensors.keys() - offloaded}
    return fits({**tensors, **resident}, stand_in(param), storage)


def placed(state: State, param: Tensor, storage: Storage) -> State:
    """State that was made for a `stand_in`, with each tensor where it belongs."""
    device, offloaded, state = local_part(param).device, _offloaded_keys(storage), dict(state)
    for key in state.keys() & {"step", *storage.tensors(())}:
        if key not in offloaded:
            state[key] = _changed(state[key], lambda local: local.to(device))
        elif not is_on_host_for(local_part(state[key]), device):
            state[key] = _changed(state[key], lambda local: host_copy(local, device, memory_order(local)))
    return state


def on_host(state: State) -> State:
    return {key: _changed(value, Tensor.cpu) if isinstance(value, Tensor) else value for key, value in state.items()}


def in_walk_order(state: State, param: Tensor, storage: Storage, order: tuple[int, ...] | None) -> State:
    """Those of the offloaded tensors that a kernel would not walk from front to back, laid out so that it does."""
    device, tensors = local_part(param).device, {key: state[key] for key in _offloaded_keys(storage)}
    return {
        key: _changed(tensor, lambda local: host_copy(local, device, order))
        for key, tensor in tensors.items()
        if not (local_part(tensor) if order is None else local_part(tensor).permute(order)).is_contiguous()
    }


def _offloaded_keys(storage: Storage) -> list[str]:
    return [key for key in storage.tensors(()) if key not in storage.resident_keys]


def _changed(tensor: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    return as_part_of(change(local_part(tensor)), tensor, tensor.shape)


def _empty_on_host(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu")
