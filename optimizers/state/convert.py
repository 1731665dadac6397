"""One parameter's state: making it, reading its values, and converting it from any other layout."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats.moments import ByteMoment, HalfMoment, MomentFormat
from halfstep.ops.formats.storage import Storage, scale_shape
from halfstep.ops.formats.weights import KahanWeight, MasterWeight, SplitWeight, WeightFormat
from halfstep.ops.kernels.abi import DTYPE_CODES
from halfstep.ops.rule import Rule
from halfstep.ops.tensors import memory
from halfstep.ops.tensors.layout import is_released, rows_of
from halfstep.ops.tensors.sharding import as_part_of, is_placed_like, is_sharded, local_part, placed_like

State = dict[str, Any]

_EXTRAS: dict[str, type[WeightFormat]] = {form.key: form for form in (MasterWeight, SplitWeight, KahanWeight)}
_EXTRAS["master_weight"] = MasterWeight  # the key of MasterWeights
_SCALED = {torch.float16: HalfMoment, torch.int8: ByteMoment, torch.uint8: ByteMoment}


class StateError(ValueError):
    """State that does not fit its parameter. The message continues a sentence that names the parameter."""


def new_state(param: Tensor, storage: Storage) -> State:
    """Zeros throughout. A master of zero does not round to its weight, so the first step replaces it."""
    local, whole = local_part(param), storage.tensors(param.shape)
    state = {"step": memory.zeros((), torch.int64, local.device)}
    for key, (shape, dtype) in storage.tensors(local.shape).items():
        state[key] = as_part_of(memory.zeros(shape, dtype, local.device), param, whole[key][0])
    return state


def fits(state: Mapping[str, Any], param: Tensor, storage: Storage) -> bool:
    """Whether a kernel may use these tensors as they are."""
    local = local_part(param)
    wanted = storage.tensors(local.shape)
    if any(key not in wanted and key in state for key in _format_keys(storage)):
        return False
    return _is_buffer(state.get("step"), (), torch.int64, local.device) and all(
        is_placed_like(state.get(key), param) and _is_buffer(local_part(state.get(key)), shape, dtype, local.device)
        for key, (shape, dtype) in wanted.items()
    )


def converted(saved: Mapping[str, Any], param: Tensor, rule: Rule, storage: Storage) -> State:
    """New tensors in these formats, with the values of `saved`. The parameter is read, never written."""
    state = new_state(param, storage)
    state["step"].fill_(_step_of(saved))
    for moment, form in zip(rule.moments, storage.moments, strict=True):
        if moment.running_max and saved.get(form.key) is None:
            continue
        source = _saved_format(saved, form, param)
        if (type(source), source.dtype) == (type(form), form.dtype) and _tensor_scale(saved, form.key) is None:
            for key in (form.key, form.scale_key)[: 1 + form.scaled]:
                local_part(state[key]).copy_(_part(saved[key], param))
        else:
            write_moment(state, form, _part(_read_saved(saved, source), param))
    if storage.weight.key:
        _convert_extra(saved, param, storage.weight, local_part(state[storage.weight.key]))
    consumed = {"step", *state, *_format_keys(storage)}
    return {**state, **{key: copy.deepcopy(value) for key, value in saved.items() if key not in consumed}}


def sendable(state: State) -> State:
    """With 16 low bits seen as pairs of bytes: neither gloo nor NCCL can gather or broadcast int16."""
    low_bits = state.get(SplitWeight.key)
    if not isinstance(low_bits, Tensor) or low_bits.dtype != torch.int16:
        return state
    pairs = local_part(low_bits).contiguous().unsqueeze(-1).view(torch.uint8)
    return {**state, SplitWeight.key: as_part_of(pairs, low_bits, (*low_bits.shape, 2))}


def read_moment(state: Mapping[str, Any], form: MomentFormat) -> Tensor:
    """A copy of this rank's values, in fp32 or float64."""
    stored = local_part(state[form.key])
    value = form.decode(stored.reshape(rows_of(stored.shape)), local_part(state.get(form.scale_key)))
    return (value.clone() if value.dtype == stored.dtype else value).reshape(stored.shape)


def write_moment(state: State, form: MomentFormat, value: Tensor) -> None:
    stored = local_part(state[form.key])
    value = value.to(stored.device, torch.promote_types(form.dtype, torch.float32))
    codes, scales = form.encode(value.reshape(rows_of(stored.shape)))
    stored.copy_(codes.reshape(stored.shape))
    if form.scaled:
        local_part(state[form.scale_key]).copy_(scales)


def _is_buffer(tensor: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> bool:
    if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        return False
    return tensor.is_contiguous() and not is_released(tensor)


def _format_keys(storage: Storage) -> list[str]:
    """The keys that say how a value is stored, in any layout."""
    return [*_EXTRAS, *(key for form in storage.moments for key in (form.scale_key, *_tensor_scale_keys(form.key)))]


def _tensor_scale_keys(key: str) -> tuple[str, str]:
    return f"scale_{key}", f"{key}_scale"  # of Jukebox and of fairseq


def _tensor_scale(saved: Mapping[str, Any], key: str) -> Any:
    return next((saved[name] for name in _tensor_scale_keys(key) if name in saved), None)


def _step_of(saved: Mapping[str, Any]) -> int:
    try:
        step = float(local_part(saved.get("step")))
    except (TypeError, ValueError, RuntimeError):
        step = -1.0
    if not (step >= 0 and step.is_integer()):
        raise StateError(f"has {saved.get('step')!r} for 'step'; expected a count")
    return int(step)


def _checked(saved: Mapping[str, Any], key: str, shape: tuple[int, ...]) -> Tensor:
    value = saved.get(key)
    if not isinstance(value, Tensor):
        raise StateError(f"lacks the tensor {key!r}; it has {', '.join(map(str, saved))}")
    if value.shape != shape:
        raise StateError(f"has {key!r} of shape {tuple(value.shape)}; expected {tuple(shape)}")
    if value.layout != torch.strided or value.is_meta or is_released(local_part(value)):
        raise StateError(f"has a tensor {key!r} that is sparse or holds no data")
    return value


def _saved_format(saved: Mapping[str, Any], form: MomentFormat, param: Tensor) -> MomentFormat:
    dtype = _checked(saved, form.key, param.shape).dtype
    if form.scale_key in saved:
        scales = _checked(saved, form.scale_key, scale_shape(param.shape))
        if scales.dtype == torch.float32 and dtype in (torch.float16, torch.uint8 if form.squared else torch.int8):
            return _SCALED[dtype](form.key, dtype, form.squared)
        raise StateError(f"has {form.key!r} as {dtype} with {scales.dtype} scales, so something has cast it")
    if not dtype.is_floating_point:
        raise StateError(f"has {form.key!r} as {dtype}, but lacks {form.scale_key!r}")
    return MomentFormat(form.key, dtype, form.squared)


def _read_saved(saved: Mapping[str, Any], source: MomentFormat) -> Tensor:
    stored, scale = saved[source.key], _tensor_scale(saved, source.key)
    value = read_moment(saved, source)
    return as_part_of(value if scale is None else value * float(scale), stored, stored.shape)


def _part(tensor: Tensor, param: Tensor) -> Tensor:
    return local_part(placed_like(tensor if is_sharded(tensor) else tensor.detach(), param))


def _convert_extra(saved: Mapping[str, Any], param: Tensor, form: WeightFormat, extra: Tensor) -> None:
    key = next((key for key in _EXTRAS if saved.get(key) is not None), None)
    if key is None:
        return
    kind = _EXTRAS[key]
    paired = kind is SplitWeight and getattr(saved[key], "dtype", None) == torch.uint8
    stored = _part(_checked(saved, key, (*param.shape, 2) if paired else param.shape), param)
    if paired:
        stored = stored.flatten().clone().view(torch.int16).view(stored.shape[:-1])
    if stored.dtype not in ((torch.int16, torch.int8) if kind is SplitWeight else DTYPE_CODES):
        raise StateError(f"has {key!r} as {stored.dtype}, so something has cast it")
    if (kind, stored.dtype) == (type(form), form.extra_dtype):
        extra.copy_(stored)
    elif kind is not SplitWeight or param.dtype == torch.bfloat16:
        weight = local_part(param).detach()
        value = kind(param.dtype, stored.dtype).decode(weight, stored.to(weight.device)).float()
        extra.copy_(form.remainder(weight, value))
