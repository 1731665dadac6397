"""Tells what a user meant by putting floats in place of a scaled moment's codes, whose scales are still there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats.moments import ByteMoment, MomentFormat, scaled_formats
from halfstep.ops.formats.storage import Storage
from halfstep.ops.tensors.layout import is_released
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.state.allocate import State, StateError

_LOWEST_HALF_PEAK = 2**14  # of the codes of a block of fp16


def understood(state: Mapping[str, Any], param: Tensor, storage: Storage) -> State:
    """Codes that were only cast, as by `.float()`, get their dtype back. Plain values lose the stale scales."""
    state = dict(state)
    for moment in storage.moments:
        value, formats = state.get(moment.key), scaled_formats(moment.key, moment.squared)
        keys = [form.scale_key for form in formats.values() if form.scale_key in state]
        if not (keys and _holds_floats(value) and getattr(state[keys[0]], "dtype", None) == torch.float32):
            continue
        form = _format_of_codes(value, param, formats, packed=formats["int4"].scale_key in keys)
        if form is not None:
            state[moment.key] = state[moment.key].to(form.dtype)
        else:
            state = {key: entry for key, entry in state.items() if key not in keys}
    return state


def _holds_floats(value: Any) -> bool:
    dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
    return dense and value.is_floating_point() and not is_released(local_part(value))


def _format_of_codes(
    value: Any, param: Tensor, formats: Mapping[str, MomentFormat], packed: bool
) -> MomentFormat | None:
    """None if these are the moment's own values."""
    local, half, byte = local_part(value).detach(), formats["fp16"], formats["int8"]
    assert isinstance(byte, ByteMoment)
    if packed:
        if value.shape != param.shape and not _survives(local, torch.uint8):
            raise _arithmetic_on_codes(formats["int4"])
        return None if value.shape == param.shape else formats["int4"]
    sizes = local.abs()
    peak = float(sizes.max()) if local.numel() else 0.0
    varied = bool(((sizes > 0) & (sizes < peak)).any())  # unlike what a user fills in
    if _survives(local, byte.dtype) and (peak == byte.top_code or (varied and value.dtype != half.dtype)):
        return byte
    if value.dtype == half.dtype or (peak >= _LOWEST_HALF_PEAK and _survives(local, half.dtype)):
        return half
    if varied and ((codes := sizes.float() * (byte.top_code / peak)) - codes.round()).abs().max() < 1e-3:
        raise _arithmetic_on_codes(byte)
    return None


def _survives(values: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(values.to(dtype).to(values.dtype), values)


def _arithmetic_on_codes(form: MomentFormat) -> StateError:
    return StateError(
        f"has {form.key!r} as {form.name} codes that were taken for its values and changed. Compute with the values "
        "that export_state_dict() gives, and put the result in their place"
    )
