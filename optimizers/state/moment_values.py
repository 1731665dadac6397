"""Reads and writes the values of one parameter's moments, in any format. All values are this rank's part."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats.factored import FactoredMoment, floor_roots, relative_columns, stored_divisor
from halfstep.ops.formats.moments import MomentFormat, RelativeMoment, ScaledMoment
from halfstep.ops.formats.storage import Storage
from halfstep.ops.step.ranks import sum_over_shards
from halfstep.ops.tensors import memory
from halfstep.ops.tensors.layout import rows_of
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.common.parameters import full_dtype
from halfstep.optimizers.state.allocate import row_slices
from halfstep.optimizers.state.entry import State


def read_moment(state: State, form: MomentFormat, param: Tensor) -> Tensor:
    """A copy, in fp32 or float64."""
    stored = local_part(state[form.keys[0]])
    shape: Any = stored.shape
    if form.bits < 8 or isinstance(form, FactoredMoment):  # which have the parameter's rows, but not its shape
        shape = (len(stored), *param.shape[1:]) if param.dim() > 1 else param.shape
    value = memory.empty(shape, full_dtype(stored), stored.device)
    for rows in row_slices(value):
        value[rows] = _decoded(state, form, rows, value[rows])
    return value


def write_moments(state: State, storage: Storage, values: State, param: Tensor) -> None:
    """Sets the moments that `values` names, and keeps the values of the others.

    Under sharding, all ranks must write a factored moment together.
    """
    values = dict(values)
    for form in storage.relative:
        if form.divisor.key not in values and form.key in values:
            # A ratio to zero can hold nothing, and the caller may be about to set the divisor too.
            square = read_moment(state, form.divisor, param)
            values[form.divisor.key] = torch.where(square > 0, square, values[form.key].to(square).square())
    for form in storage.relative:
        if form.divisor.key in values and form.key not in values:
            values[form.key] = read_moment(state, form, param)
    overwrite_moments(state, storage, values, param)


def overwrite_moments(state: State, storage: Storage, values: State, param: Tensor) -> None:
    """Leaves the codes of the other moments, so that a relative one follows its divisor."""
    for form in sorted(storage.moments, key=storage.relative.__contains__):
        if form.key in values and isinstance(form, FactoredMoment):
            _write_factored(state, form, values[form.key], param)
        elif form.key in values:
            for rows in row_slices(values[form.key]):
                _write_rows(state, form, values, rows)


def _decoded(state: State, form: MomentFormat, rows: Any, like: Tensor, root: bool = False) -> Tensor:
    """The values of these rows, or their roots, with the shape, dtype and device of `like`."""
    value, *others = _parts(state, form, rows, like)
    if isinstance(form, FactoredMoment):
        value = value.to(like).unsqueeze(-1) * relative_columns(others[0].to(like)).unsqueeze(-2)
    if isinstance(form, ScaledMoment):
        decode = form.decode_root if root else form.decode
        value = decode(value.reshape(rows_of(value.shape)), *others)[:, : rows_of(like.shape)[1]]
    elif root:
        value = value.to(like).sqrt()
    if isinstance(form, RelativeMoment):
        roots = _decoded(state, form.divisor, rows, like, root=True).reshape_as(value)
        if isinstance(form.divisor, FactoredMoment):
            row_means, column_means = _parts(state, form.divisor, rows, like)
            floors = floor_roots(row_means.unsqueeze(-1), column_means.unsqueeze(-2))
            roots = stored_divisor(roots, floors.reshape_as(value), *others)
        value = value.mul_(roots)
    return value.to(like).reshape_as(like)


def _parts(state: State, form: MomentFormat, rows: Any, like: Tensor) -> list[Tensor]:
    """What each of the format's tensors has for these rows, on the device of `like`. A matrix's columns are shared."""
    shared = form.column_key if isinstance(form, FactoredMoment) and not form.stacked else None
    return [local_part(state[key])[... if key == shared else rows].to(like.device) for key in form.keys]


def _write_rows(state: State, form: MomentFormat, values: State, rows: Any) -> None:
    stored = local_part(state[form.key])[rows]
    value = values[form.key][rows].to(stored.device, full_dtype(stored))
    if isinstance(form, RelativeMoment):
        is_rounded = form.divisor.scaled and form.divisor.key in values  # steps depend on the ratio to the true root
        square = values[form.divisor.key][rows].to(value) if is_rounded else _decoded(state, form.divisor, rows, value)
        value = form.ratio(value, square.sqrt())
    codes, scales = form.encode(value.reshape(rows_of(value.shape)))
    stored.copy_(codes.reshape(stored.shape))
    if form.scaled:
        local_part(state[form.scale_key])[rows].copy_(scales)


def _write_factored(state: State, form: FactoredMoment, value: Tensor, param: Tensor) -> None:
    value = value.to(form.dtype).nan_to_num(0, 0, 0).reshape(form.matrices(value.shape))
    rows, columns = (local_part(state[key]) for key in form.keys)
    rows.copy_(value.mean(2).view_as(rows))
    shares = value.sum(1).to(columns.device) / form.matrices(param.shape).rows
    columns.copy_((shares if form.stacked else sum_over_shards(shares, param)).view_as(columns))
