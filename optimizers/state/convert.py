"""Recognises the formats that one parameter's state is in, and converts it to others."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats.average import KEY, WIDE_OFFSET_KEY, averages_in
from halfstep.ops.formats.factored import FactoredMoment
from halfstep.ops.formats.moments import MomentFormat, scaled_formats
from halfstep.ops.formats.storage import Storage
from halfstep.ops.formats.weights import NibbleWeight, SplitWeight, WeightFormat
from halfstep.ops.rule import Rule
from halfstep.ops.tensors.sharding import as_part_of, local_part
from halfstep.optimizers.state import foreign, low_bits
from halfstep.optimizers.state.allocate import Layout, holds_data, part_of
from halfstep.optimizers.state.entry import State, StateError
from halfstep.optimizers.state.moment_values import overwrite_moments, read_moment
from halfstep.optimizers.state.recipe import with_relative_codes

_KEY_ENDINGS = "", "_block_scale", "_int4_scale", "_row", "_col"  # after a moment's name
_FLOATS = torch.bfloat16, torch.float16, torch.float32, torch.float64
_LOW_BIT_DTYPES: State = {SplitWeight.key: (torch.int8, torch.int16), NibbleWeight.key: (torch.uint8,)}


def recognised(saved: State, param: Tensor, rule: Rule, storage: Storage) -> tuple[State, Storage]:
    """The state under halfstep's keys, with its count as an int, and the formats that it is in. Raises StateError.

    The rule says whether its codes are relative.
    """
    saved = low_bits.unpaired(foreign.decoded(saved, rule), param)
    missing = [saved.get(moment.name) is None for moment in rule.moments]
    # SGD's state starts again when its momentum is turned on.
    is_new = "step" not in saved and all(missing) if rule.needs_count or not missing else any(missing)
    keeps_count = not is_new or {"step", KEY} <= saved.keys()  # or an average would warm up anew
    saved["step"] = _count(saved.get("step", None if rule.needs_count else 1)) if keeps_count else 0
    source = Storage(
        storage.gradient,
        low_bits.format_in(saved if storage.weight.key else {}, param.dtype),
        () if is_new else _moment_formats(saved, rule, param),
        next(iter(averages_in(saved, param.dtype)), None) if storage.average else None,
        tuple(rows for rows in storage.row_state if rows.name in saved and not is_new),
    )
    coded = {key for form in source.moments if form.scaled for key in form.keys}
    for key, (shape, dtype) in source.tensors(param.shape).items():
        value: Any = saved.get(key)
        if not holds_data(value):
            raise StateError(f"lacks the tensor {key!r}, or that is sparse or holds no data; it has {list(saved)}")
        if value.dtype not in _LOW_BIT_DTYPES.get(key, [dtype] if key in coded else _FLOATS):
            raise wrong_dtype(key, value.dtype)
        if value.shape != shape:
            raise StateError(f"has {key!r} of shape {tuple(value.shape)}; expected {tuple(shape)}")
    return saved, source


def converted(saved: State, source: Storage, layout: Layout, reusable: State) -> State:
    """State in this layout, with the values of what `recognised` has returned. The parameter is never written.

    Where a format stays, a `reusable` tensor is filled in place. The work is done where each new tensor lies, so
    offloaded state needs no room on the device.
    """
    param = layout.param
    storage = layout.storage
    meanings = list(map(_meaning, storage.moments))
    changed = [form for form in source.moments if _meaning(form) not in meanings]
    alike = source.tensors(()).items() & storage.tensors(()).items()
    same_keys = {*dict(alike), *source.row_keys} - {key for form in changed for key in form.keys}
    state = layout.completed({key: t for key, t in layout.usable(reusable).items() if key in ("step", *same_keys)})
    state["step"].fill_(saved["step"])
    for key in same_keys:
        if state[key] is not saved[key]:
            local_part(state[key]).copy_(part_of(saved[key], layout.sharded_like(key)))
    overwrite_moments(state, storage, {form.key: _values(saved, form, param) for form in changed}, param)
    if source.weight.key not in ("", *same_keys):
        _convert_low_bits(saved[source.weight.key], source.weight, local_part(state[storage.weight.key]), layout)
    if source.average and storage.average and source.average != storage.average:
        average = local_part(state[storage.average.key])
        weight = low_bits.joined(local_part(param).to(average.device), low_bits.bits_of(param, state))
        value = source.average.decode(weight, part_of(saved[source.average.key], param).to(average.device))
        average.copy_(storage.average.encode(weight, value))
    return state


def other_items(state: State, storage: Storage) -> State:
    """What users and gradient modes keep beside the tensors of any format."""
    keys = {"step", KEY, WIDE_OFFSET_KEY, *low_bits.FORMATS, *storage.row_keys}
    keys.update(form.key + ending for form in storage.moments for ending in _KEY_ENDINGS)
    return {key: state[key] for key in state if key not in keys}


def wrong_dtype(key: str, found: torch.dtype) -> StateError:
    return StateError(
        f"has {key!r} as {found}, so something has cast it or replaced it. The state may hold "
        "codes: read a moment's values with get_moment(), and write them with set_moment()"
    )


def _count(step: Any) -> int:
    try:
        count = float(local_part(step))
    except (TypeError, ValueError, RuntimeError):
        count = -1.0
    if not (count >= 0 and count.is_integer()):
        raise StateError(f"has {step!r} for 'step'; expected a count")
    return int(count)


def _moment_formats(saved: State, rule: Rule, param: Tensor) -> tuple[MomentFormat, ...]:
    formats = {
        moment.name: _moment_format(saved, moment.name, moment.squared, param)
        for moment in rule.moments
        if not (moment.running_max and saved.get(moment.name) is None)
    }
    return with_relative_codes(formats, rule)


def _moment_format(saved: State, key: str, squared: bool, param: Tensor) -> MomentFormat:
    """The key of the scales names the format. `fp16` and `int8` share one, and differ in the dtype of their codes."""
    rows = saved.get(f"{key}_row")
    if squared and isinstance(rows, Tensor) and key not in saved and param.dim() > 1:
        return FactoredMoment(key, rows.dtype, squared, stacked=rows.dim() > 1 and param.dim() > 2)
    dtype: Any = getattr(saved.get(key), "dtype", torch.float32)
    named = [form for form in scaled_formats(key, squared).values() if form.scale_key in saved]
    fitting = [form for form in named if form.dtype == dtype]
    return (fitting or named or [MomentFormat(key, dtype, squared)])[0]


def _meaning(form: MomentFormat) -> tuple[Any, ...]:
    """A ratio stays right when only the precision of its divisor changes."""
    return form.key, type(form), form.dtype, getattr(getattr(form, "divisor", form), "stacked", None)


def _values(saved: State, form: MomentFormat, param: Tensor) -> Tensor:
    """They are decoded first and cut then, because a block may straddle two shards."""
    if form.keys == (form.key,):
        return part_of(saved[form.key], param)
    return part_of(as_part_of(read_moment(saved, form, param), saved[form.keys[0]], param.shape), param)


def _convert_low_bits(stored: Tensor, source: WeightFormat, extra: Tensor, layout: Layout) -> None:
    param = layout.param
    form = layout.storage.weight
    # Nibbles are converted as they were cut, because the parameter may now be cut in the middle of a byte.
    cut_like = stored if isinstance(source, NibbleWeight) else param
    weight = part_of(param.detach(), cut_like).to(extra.device)
    bits = low_bits.in_format(weight, (source, part_of(stored, cut_like)), form)
    extra.copy_(part_of(as_part_of(bits, cut_like, form.stored_shape(param.shape)), param))
