"""A weight's full value from saved things alone, where there is no optimizer to load them into."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from halfstep.ops.formats.average import averages_in
from halfstep.optimizers.state import low_bits
from halfstep.optimizers.state.migrate import restored_average


def saved_weight(weight: Tensor, entry: Mapping[str, Any], group: Mapping[str, Any], averaged: bool) -> Tensor:
    """`entry` and `group` are this weight's in the optimizer's state dict."""
    entry = low_bits.unpaired(dict(restored_average(entry, dict(group))), weight)
    form = low_bits.format_in(entry, weight.dtype)
    if not form.key and low_bits.key_in(entry):
        raise ValueError(f"its optimizer has low bits that do not extend a weight of {weight.dtype}")
    value = low_bits.joined(weight, (form, entry[form.key]) if form.key else None)
    averages = averages_in(entry, weight.dtype) if averaged else []
    return averages[0].decode(value, entry[averages[0].key]) if averages else value
