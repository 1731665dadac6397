"""Makes one parameter's state tensors, and tells whether existing ones will do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats.storage import Storage
from halfstep.ops.tensors import memory
from halfstep.ops.tensors.layout import is_released, memory_order, overlaps_itself
from halfstep.ops.tensors.sharding import as_part_of, is_placed_like, is_sharded, local_part

State = dict[str, Any]


class StateError(ValueError):
    """State that does not fit its parameter. The message continues a sentence that names the parameter."""


def new_state(param: Tensor, storage: Storage, reusable: Mapping[str, Any] | None = None) -> State:
    """Zeros, or those of the `reusable` tensors that fit, which are then updated in place.

    A master of zero does not round to its weight, so the first step replaces it.
    """
    local, whole, reusable = local_part(param), storage.tensors(param.shape), reusable or {}
    kept = _fitting(reusable, param, storage)
    order = memory_order(local) if not (storage.depends_on_order or is_sharded(param)) else None
    # A kernel has one layout for all of a parameter's state. The first tensor that was given decides it.
    if not _share_a_layout(kept, storage) or kept.keys() != whole.keys():
        dense = [local_part(t) for t in kept.values() if t.is_contiguous() or memory_order(local_part(t))]
        order = memory_order(dense[0]) if dense and not storage.contiguous else order
        kept = {key: t for key, t in kept.items() if _in_order(local_part(t), order).is_contiguous()}
    step = reusable.get("step")
    state = {
        "step": step if _is_buffer(step, (), torch.int64, local.device) else memory.zeros((), torch.int64, local.device)
    }
    for key, (shape, dtype) in storage.tensors(local.shape).items():
        if key not in kept:
            kept[key] = as_part_of(
                _zeros(shape, dtype, local.device, order), _model(key, param, storage), whole[key][0]
            )
        state[key] = kept[key]
    return state


def fits(state: Mapping[str, Any], param: Tensor, storage: Storage) -> bool:
    """Whether a kernel may use these tensors as they are."""
    fitting = _fitting(state, param, storage)
    complete = len(fitting) == len(storage.tensors(())) and _share_a_layout(fitting, storage)
    return complete and _is_buffer(state.get("step"), (), torch.int64, local_part(param).device)


def _fitting(state: Mapping[str, Any], param: Tensor, storage: Storage) -> State:
    local = local_part(param)
    return {
        key: state[key]
        for key, (shape, dtype) in storage.tensors(local.shape).items()
        if is_placed_like(state.get(key), _model(key, param, storage))
        and _is_buffer(local_part(state.get(key)), shape, dtype, local.device)
    }


def _model(key: str, param: Tensor, storage: Storage) -> Tensor:
    """The tensor that this one is sharded like."""
    return local_part(param) if key in storage.replicated_keys else param


def _share_a_layout(tensors: State, storage: Storage) -> bool:
    parts = list(map(local_part, tensors.values()))
    return all(map(Tensor.is_contiguous, parts)) or (
        not storage.contiguous and len(set(map(Tensor.stride, parts))) == 1
    )


def _is_buffer(tensor: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> bool:
    if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        return False
    return tensor.layout == torch.strided and not (tensor.is_neg() or overlaps_itself(tensor) or is_released(tensor))


def _in_order(tensor: Tensor, order: tuple[int, ...] | None) -> Tensor:
    return tensor if order is None else tensor.permute(order)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, order: tuple[int, ...] | None) -> Tensor:
    """Laid out so that they are contiguous in this order of dimensions."""
    if order is None:
        return memory.zeros(shape, dtype, device)
    with torch.inference_mode(False):
        return (
            memory.zeros([shape[dim] for dim in order], dtype, device)
            .permute(*map(order.index, range(len(order))))
            .detach()
        )
