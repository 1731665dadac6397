"""A few values of each weight, by which a checkpoint's reader tells whose optimizer state is whose."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.tensors.layout import is_released

_VALUES = 256


def sample_of(weight: Tensor) -> Tensor:
    """Up to a few hundred values, spread evenly."""
    return weight.detach().reshape(-1)[:: weight.numel() // _VALUES + 1].clone()


def with_samples(state: Mapping[Any, Any], params: Mapping[Any, Tensor]) -> dict[Any, Any]:
    """A copy of a state dict's `state` that also has each parameter's shape and sample, under the same key.

    They are an attribute, as a module's `_metadata` is. `torch.save` keeps that, and a distributed checkpoint, which
    has names and would fail on a new key, leaves it out.
    """
    sampled: Any = OrderedDict(state)
    sampled.weight_samples = {
        key: (tuple(param.shape), sample_of(param))
        for key, param in params.items()
        if state.get(key) and _is_readable(param)
    }
    return sampled


def samples_in(state: Mapping[Any, Any]) -> dict[Any, tuple[tuple[int, ...], Tensor]]:
    return getattr(state, "weight_samples", {})


def is_sample_of(record: tuple[tuple[int, ...], Tensor], weight: Tensor) -> bool:
    """Whether a record of `samples_in` was taken from this weight, which may since have been widened."""
    shape, sample = record
    return shape == weight.shape and sample_of(weight).double().allclose(sample.double(), 0, 0, equal_nan=True)


def _is_readable(param: Tensor) -> bool:
    is_plain = type(param) in (Tensor, torch.nn.Parameter) and param.layout == torch.strided
    return is_plain and param.device.type != "xla" and not is_released(param)
