"""Reads and writes the values of one parameter's moments, in any format. All values are this rank's part."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats.factored import FactoredMoment, relative_columns
from halfstep.ops.formats.moments import MomentFormat, RelativeMoment
from halfstep.ops.formats.rounding import widen
from halfstep.ops.formats.storage import Storage
from halfstep.ops.rule import Rule
from halfstep.ops.step.ranks import sum_over_shards
from halfstep.ops.tensors.layout import rows_of
from halfstep.ops.tensors.sharding import as_part_of, local_part
from halfstep.optimizers.state.allocate import State


def read_moment(state: Mapping[str, Any], form: MomentFormat, param: Tensor) -> Tensor:
    """A copy, in fp32 or float64."""
    if isinstance(form, FactoredMoment):
        rows, columns = (widen(local_part(state[key])) for key in form.keys)
        value = rows.unsqueeze(-1) * relative_columns(columns.to(rows.device)).unsqueeze(-2)
        return value if form.stacked else value.view(len(rows), *param.shape[1:])
    stored = local_part(state[form.key])
    # Packed codes have a row for each of the parameter's rows, but not its shape.
    shape = stored.shape if form.bits >= 8 else (len(stored), *param.shape[1:]) if param.dim() > 1 else param.shape
    value = form.decode(stored.reshape(rows_of(stored.shape)), local_part(state.get(form.scale_key)))
    value = (value.clone() if value.dtype == stored.dtype else value[:, : rows_of(shape)[1]]).reshape(shape)
    if isinstance(form, RelativeMoment):
        return value * read_moment(state, form.divisor, param).sqrt().to(value)
    return value


def exported_moments(state: Mapping[str, Any], rule: Rule, storage: Storage, param: Tensor) -> State:
    """Copies, sharded as the parameter is. Rows and columns are expanded, unless the rule always has them."""
    exported: State = {key: state[key].clone() for key in storage.row_keys}
    for form in storage.moments:
        if isinstance(form, FactoredMoment) and rule.factoring and rule.factoring.everywhere:
            exported.update({key: state[key].clone() for key in form.keys})
        else:
            exported[form.key] = as_part_of(read_moment(state, form, param), param, param.shape)
    return exported


def write_moments(state: State, storage: Storage, values: Mapping[str, Tensor], param: Tensor) -> None:
    """Sets the moments that `values` names, and keeps the values of the others.

    Under sharding, all ranks must write a factored moment together.
    """
    values = dict(values)
    for form in storage.relative:
        if form.divisor.key in values and form.key not in values:
            values[form.key] = read_moment(state, form, param)
        elif form.key in values and form.divisor.key not in values:
            # A ratio to zero can hold nothing, and the caller may be about to set the divisor too.
            square = read_moment(state, form.divisor, param)
            stand_in = torch.where(square > 0, 0, values[form.key].to(square).square())
            if _on_any_shard(stand_in.any(), form.divisor, param):
                values[form.divisor.key] = square + stand_in
    overwrite_moments(state, storage, values, param)


def overwrite_moments(state: State, storage: Storage, values: Mapping[str, Tensor], param: Tensor) -> None:
    """Leaves the codes of the other moments, so that a relative one follows its divisor."""
    for form in sorted(storage.moments, key=storage.relative.__contains__):
        if form.key in values:
            # A quiet element's root is stored far too high. Its steps depend on the ratio to the true one.
            is_rounded = isinstance(form, RelativeMoment) and form.divisor.scaled
            square = values.get(form.divisor.key) if is_rounded else None  # type: ignore[attr-defined]
            write_moment(state, form, values[form.key], param, square)


def write_moment(state: State, form: MomentFormat, value: Tensor, param: Tensor, square: Tensor | None = None) -> None:
    """A relative moment is divided by the root of `square`, which is by default its divisor as it is stored."""
    stored = local_part(state[form.keys[0]])
    value = value.to(stored.device, torch.promote_types(form.dtype, torch.float32))
    if isinstance(form, FactoredMoment):
        _write_factored(state, form, value, param)
        return
    if isinstance(form, RelativeMoment):
        square = read_moment(state, form.divisor, param) if square is None else square
        value = form.ratio(value, square.to(value).sqrt())
    codes, scales = form.encode(value.reshape(rows_of(value.shape)))
    stored.copy_(codes.reshape(stored.shape))
    if form.scaled:
        local_part(state[form.scale_key]).copy_(scales)


def _write_factored(state: State, form: FactoredMoment, value: Tensor, param: Tensor) -> None:
    value, whole = value.nan_to_num(0, 0, 0).reshape(form.matrices(value.shape)), form.matrices(param.shape)
    rows, columns = (local_part(state[key]) for key in form.keys)
    rows.copy_((value.sum(2) / max(whole.columns, 1)).view(rows.shape))
    sums = value.sum(1) if form.stacked else sum_over_shards(value.sum(1), param)
    columns.copy_((sums / max(whole.rows, 1)).view(columns.shape))


def _on_any_shard(flag: Tensor, divisor: MomentFormat, param: Tensor) -> bool:
    return bool(sum_over_shards(flag.float(), param) if isinstance(divisor, FactoredMoment) else flag)
