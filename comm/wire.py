"""The dtypes that gradients may travel in."""

from __future__ import annotations

import torch

from halfstep.errors import ConfigError, describe_unknown
from halfstep.optimizers.common.options import FLOAT_NAMES

_WIRE_DTYPES = {**FLOAT_NAMES, **{str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_NAMES.values()}}


def wire_dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _WIRE_DTYPES:
        raise ConfigError(describe_unknown("wire dtype", name, _WIRE_DTYPES))
    return _WIRE_DTYPES[name]
