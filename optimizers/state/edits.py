"""Notices a user's edits of a scaled moment's codes, and tells what floats in their place can have meant."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from halfstep.ops.formats.moments import ByteMoment, MomentFormat, scaled_formats
from halfstep.ops.formats.storage import Storage
from halfstep.ops.tensors.layout import is_released
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.state.allocate import State, StateError
from halfstep.torch_compat import version_of

_LOWEST_HALF_PEAK = 2**14  # of the codes of a block of fp16


def code_keys(state: Mapping[str, Any], storage: Storage) -> list[str]:
    """Of the codes whose version counters only a user's edits raise."""
    codes = {form.key: state.get(form.key) for form in storage.moments if form.scaled}
    return [
        key for key, t in codes.items() if isinstance(t, Tensor) and t.device.type != "xla" and not t.is_inference()
    ]


class CodeVersions:
    def __init__(self) -> None:
        self._versions = WeakTensorKeyDictionary()

    def note(self, state: State, storage: Storage) -> None:
        """Call after writing codes with torch ops."""
        for key in code_keys(state, storage):
            self._versions[state[key]] = version_of(state[key])

    def warn_of_edits(self, state: State, storage: Storage) -> None:
        """Zeros mean the same in every format, so a tensor that was cleared whole is no cause."""
        edited = []
        for form in storage.moments:
            value: Any = state.get(form.key)
            if form.key in code_keys(state, storage) and form.scale_key in state and _holds_data(value):
                in_place = self._versions.get(value, version_of(value)) != version_of(value)
                if (in_place or value.dtype != form.dtype) and _is_varied(local_part(value)):
                    edited.append(form)
        if edited:
            warnings.warn(
                f"The {edited[0].name} codes of {' and '.join(repr(form.key) for form in edited)} were edited in the "
                "optimizer's state. Codes are not values, so that may not have done what you meant. Read a moment "
                "with optimizer.get_moment(), and write it with optimizer.set_moment().",
                RuntimeWarning,
                stacklevel=1,
            )
        self.note(state, storage)


def _is_varied(values: Tensor) -> bool:
    return values.numel() > 0 and bool(values.amin() != values.amax())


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
    return _holds_data(value) and value.is_floating_point()


def _holds_data(value: Any) -> bool:
    dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
    return dense and not is_released(local_part(value))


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
        f"has {form.key!r} as {form.name} codes that were taken for its values and changed. Read the values with "
        "get_moment() or export_state_dict(), and write them with set_moment()"
    )
