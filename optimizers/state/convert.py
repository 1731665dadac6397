"""One parameter's state: reading its values, and converting it from any other layout."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.abi import DTYPE_CODES
from halfstep.ops.formats import nibbles
from halfstep.ops.formats.average import KEY, WIDE_OFFSET_KEY, AverageFormat, averages_in
from halfstep.ops.formats.factored import FactoredMoment
from halfstep.ops.formats.moments import ByteMoment, MomentFormat, RelativeMoment, scale_shape, scaled_formats
from halfstep.ops.formats.storage import Storage
from halfstep.ops.formats.weights import CopiedWeight, KahanWeight, NibbleWeight, SplitWeight, WeightFormat
from halfstep.ops.rule import Rule
from halfstep.ops.tensors.layout import is_released, rows_of
from halfstep.ops.tensors.sharding import as_part_of, is_sharded, local_part, placed_like
from halfstep.optimizers.state.allocate import State, StateError, new_state
from halfstep.optimizers.state.edits import understood
from halfstep.optimizers.state.moment_values import overwrite_moments, read_moment

_EXTRAS: dict[str, type[WeightFormat]] = {
    form.key: form for form in (CopiedWeight, SplitWeight, NibbleWeight, KahanWeight)
}
_EXTRAS["master_weight"] = CopiedWeight  # the key of MasterWeights
_LOW_BIT_DTYPES: dict[type, Any] = {SplitWeight: (torch.int16, torch.int8), NibbleWeight: (torch.uint8,)}


def converted(
    saved: Mapping[str, Any],
    param: Tensor,
    rule: Rule,
    storage: Storage,
    in_place: bool = False,
    without_moments: bool = False,
) -> State:
    """Tensors in these formats, with the values of `saved`. The parameter is read, never written.

    They are all new, unless `in_place` lets those stay that fit as they are. Without it the average keeps its
    format, because converting that needs the weights, which may not have been loaded yet.
    """
    averages = averages_in(saved, param.dtype)
    if storage.average and averages and not in_place:
        storage = replace(storage, average=averages[0])
    saved = understood(saved, param, storage)
    without_moments = without_moments or starts_again(saved, rule)
    count = 0 if without_moments else _step_of(saved if rule.needs_count else {"step": 1, **saved})
    sources = {} if without_moments else _saved_formats(saved, rule, storage, param)
    reusable = dict(saved) if in_place else {}
    alike = [form for form, source in sources.items() if _is_alike(source, form, saved)]
    for key in (key for form in storage.moments if form not in alike for key in form.keys):
        reusable.pop(key, None)
    state = new_state(param, storage, reusable)
    state["step"].fill_(count)
    for key in (key for form in alike for key in form.keys):
        _copy_unless_kept(state[key], saved[key], state[key] if key in storage.replicated_keys else param)
    for key in storage.row_keys:
        if key in saved and not without_moments:
            _copy_unless_kept(state[key], _checked(saved, key, state[key].shape), param)
        else:
            state[key].zero_()
    values = {form.key: _read_saved(saved, source, param) for form, source in sources.items() if form not in alike}
    overwrite_moments(state, storage, values, param)
    if storage.weight.key and state[storage.weight.key] is not saved.get(storage.weight.key):
        _convert_extra(saved, param, storage.weight, local_part(state[storage.weight.key]))
    if storage.average and averages:
        _convert_average(saved, averages, param, storage, state)
    others = {key: value for key, value in saved.items() if key not in {*state, *format_keys(storage)}}
    return {**state, **(others if in_place else copy.deepcopy(others))}


def starts_again(saved: Mapping[str, Any], rule: Rule) -> bool:
    """As SGD's state does when its momentum is turned on."""
    return not rule.needs_count and any(saved.get(moment.name) is None for moment in rule.moments)


def sendable(state: State) -> State:
    """With 16 low bits seen as pairs of bytes: neither gloo nor NCCL can gather or broadcast int16."""
    low_bits = state.get(SplitWeight.key)
    if not isinstance(low_bits, Tensor) or low_bits.dtype != torch.int16:
        return state
    pairs = local_part(low_bits).contiguous().unsqueeze(-1).view(torch.uint8)
    return {**state, SplitWeight.key: as_part_of(pairs, low_bits, (*low_bits.shape, 2))}


def format_keys(storage: Storage) -> list[str]:
    """The keys that a format uses in some layout."""
    keys = [*_EXTRAS, KEY, WIDE_OFFSET_KEY]
    for moment in storage.moments:
        keys += [form.scale_key for form in scaled_formats(moment.key, moment.squared).values()]
        keys += [moment.key, *_tensor_scale_keys(moment.key), *(_factored(moment).keys if moment.squared else ())]
    return keys


def _is_alike(source: MomentFormat, form: MomentFormat, saved: Mapping[str, Any]) -> bool:
    return _meaning(source) == _meaning(form) and _tensor_scale(saved, form.key) is None


def _meaning(form: MomentFormat) -> tuple[Any, ...]:
    """A ratio stays right when only the precision of its divisor changes."""
    if isinstance(form, RelativeMoment):
        return form.name, "relative", getattr(form.divisor, "stacked", None)
    return form.name, form.scaled, getattr(form, "stacked", None)


def _factored(form: MomentFormat, stacked: bool = False) -> FactoredMoment:
    return FactoredMoment(form.key, torch.float32, squared=True, stacked=stacked)


def _copy_unless_kept(destination: Tensor, source: Tensor, param: Tensor) -> None:
    if destination is not source:
        local_part(destination).copy_(_part(source, param))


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


def _saved_formats(
    saved: Mapping[str, Any], rule: Rule, storage: Storage, param: Tensor
) -> dict[MomentFormat, MomentFormat]:
    """The format in which each of these was saved. The rule says whether its codes are relative."""
    sources = {
        form.key: _saved_format(saved, form, param)
        for moment, form in zip(rule.moments, storage.moments, strict=True)
        if not (moment.running_max and saved.get(form.key) is None)
    }
    for moment in rule.moments:
        if moment.relative_to and isinstance(source := sources.get(moment.name), ByteMoment):
            sources[moment.name] = RelativeMoment.instead_of(source, sources[moment.relative_to], 0)
    return {form: sources[form.key] for form in storage.moments if form.key in sources}


def _saved_format(saved: Mapping[str, Any], form: MomentFormat, param: Tensor) -> MomentFormat:
    """The key of the scales names the format. `fp16` and `int8` share one, and differ in the dtype of their codes."""
    rows = saved.get(_factored(form).row_key)
    if form.squared and isinstance(rows, Tensor) and form.key not in saved and param.dim() > 1:
        factored = _factored(form, stacked=rows.dim() > 1 and param.dim() > 2)
        for key, (shape, _) in factored.tensors(param.shape).items():
            if not _checked(saved, key, shape).is_floating_point():
                raise StateError(f"has {key!r} as {saved[key].dtype}, so something has cast it")
        return factored
    named = [source for source in scaled_formats(form.key, form.squared).values() if source.scale_key in saved]
    dtype = _checked(saved, form.key, named[0].stored_shape(param.shape) if named else param.shape).dtype
    if named:
        scales = _checked(saved, named[0].scale_key, scale_shape(param.shape))
        for source in named:
            if (source.dtype, scales.dtype) == (dtype, torch.float32):
                return source
        raise StateError(f"has {form.key!r} as {dtype} with {scales.dtype} scales, so something has cast it")
    if not dtype.is_floating_point:
        raise StateError(f"has {form.key!r} as {dtype}, but lacks {form.scale_key!r}")
    return MomentFormat(form.key, dtype, form.squared)


def _read_saved(saved: Mapping[str, Any], source: MomentFormat, param: Tensor) -> Tensor:
    value, scale = read_moment(saved, source, param), _tensor_scale(saved, source.key)
    value = value if scale is None else value * float(scale)
    return _part(as_part_of(value, saved[source.keys[0]], param.shape), param)


def _part(tensor: Tensor, param: Tensor) -> Tensor:
    return local_part(placed_like(tensor if is_sharded(tensor) else tensor.detach(), param))


def _convert_extra(saved: Mapping[str, Any], param: Tensor, form: WeightFormat, extra: Tensor) -> None:
    key = next((key for key in _EXTRAS if saved.get(key) is not None), None)
    if key is None:
        return
    kind = _EXTRAS[key]
    paired = kind is SplitWeight and getattr(saved[key], "dtype", None) == torch.uint8
    shape = (*param.shape, 2) if paired else kind(param.dtype).stored_shape(param.shape)
    stored = _checked(saved, key, shape)
    if kind is NibbleWeight and stored.dtype == torch.uint8 and not isinstance(form, NibbleWeight):
        # Unpacked first, because the parameter may now be cut in the middle of a byte.
        kind, stored = SplitWeight, _as_bytes(stored, param)
    stored = _part(stored, param)
    if paired:
        stored = stored.flatten().clone().view(torch.int16).view(stored.shape[:-1])
    if stored.dtype not in _LOW_BIT_DTYPES.get(kind, DTYPE_CODES):
        raise StateError(f"has {key!r} as {stored.dtype}, so something has cast it")
    if (kind, stored.dtype) == (type(form), form.extra_dtype):
        extra.copy_(stored)
    elif kind is not SplitWeight or param.dtype == torch.bfloat16:
        weight = local_part(param).detach()
        value = kind(param.dtype, stored.dtype).decode(weight, stored.to(weight.device)).float()
        extra.copy_(form.remainder(weight, value))


def _as_bytes(low_nibbles: Tensor, param: Tensor) -> Tensor:
    """The same remainders as `split8` holds them."""
    low = nibbles.unpack(local_part(low_nibbles), signed=True)[:, : rows_of(param.shape)[1]] << 4
    shape = (len(low), *param.shape[1:]) if param.dim() > 1 else param.shape
    return as_part_of(low.to(torch.int8).reshape(shape), low_nibbles, param.shape)


def _convert_average(
    saved: Mapping[str, Any], sources: list[AverageFormat], param: Tensor, storage: Storage, state: State
) -> None:
    form = storage.average
    assert form is not None
    source = form if form in sources else sources[0]
    stored = _checked(saved, source.key, param.shape)
    if source == form:
        _copy_unless_kept(state[form.key], stored, param)
        return
    weight = storage.weight.decode(local_part(param).detach(), local_part(state.get(storage.weight.key)))
    average = source.decode(weight, _part(stored, param).to(weight.device))
    local_part(state[form.key]).copy_(form.encode(weight, average))
