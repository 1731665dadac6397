"""A weight's full value from saved things alone, where there is no optimizer to load them into."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats.average import averages_in
from halfstep.ops.formats.rounding import widen
from halfstep.ops.formats.weights import CopiedWeight, KahanWeight, NibbleWeight, SplitWeight
from halfstep.optimizers.state.saved import restored_average


def saved_weight(weight: Tensor, entry: Mapping[str, Any], group: Mapping[str, Any], averaged: bool) -> Tensor:
    """`entry` and `group` are this weight's in the optimizer's state dict."""
    value = widen(weight)
    for kind in CopiedWeight, SplitWeight, NibbleWeight, KahanWeight:
        if (extra := entry.get(kind.key)) is not None:
            if kind is SplitWeight and extra.dtype == torch.uint8:  # 16 bits are saved as pairs of bytes
                extra = extra.contiguous().view(torch.int16).squeeze(-1)
            value = kind(weight.dtype, extra.dtype).decode(weight, extra)
    entry = restored_average(entry, dict(group))
    averages = averages_in(entry, weight.dtype) if averaged else []
    return averages[0].decode(value, entry[averages[0].key]) if averages else value
