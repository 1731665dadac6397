"""Decodes the 8-bit state of bitsandbytes and torchao into plain moments. Neither library is imported."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.rule import Rule
from halfstep.ops.tensors.sharding import as_part_of, local_part
from halfstep.optimizers.state.convert import StateError

_BNB_NEST = "__bnb_optimizer_quant_state__"  # newer releases put their tensors one level down
_BNB_BLOCK_SIZES = (256, 2048)  # of today's releases, and of older ones
_BNB_KEYS = {_BNB_NEST, *(f"{name}{number}" for name in ("state", "qmap", "absmax") for number in (1, 2))}


def decoded(saved: Mapping[str, Any], rule: Rule) -> Mapping[str, Any]:
    """One parameter's state under the rule's own keys. Any other library's state passes through."""
    if _BNB_NEST in saved or "state1" in saved:
        return _from_bitsandbytes({**saved, **saved.get(_BNB_NEST, {})}, rule)
    return {key: _from_torchao(value) for key, value in saved.items()}


def _from_torchao(value: Any) -> Any:
    """Its moments are tensor subclasses, so it is installed wherever one exists."""
    local = local_part(value)
    if not (isinstance(local, Tensor) and type(local).__module__.startswith("torchao.")):
        return value
    return as_part_of(local.dequantize(torch.float32), value, value.shape)  # type: ignore[call-arg]


def _from_bitsandbytes(saved: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    names = [moment.name for moment in rule.moments if not moment.running_max]
    count = ("state1" in saved) + ("state2" in saved)
    if count != len(names):
        raise StateError(f"has {count} of bitsandbytes' moments, but this optimizer keeps {len(names)}")
    moments = {name: _bitsandbytes_moment(saved, number) for number, name in enumerate(names, start=1)}
    return {**{key: value for key, value in saved.items() if key not in _BNB_KEYS}, **moments}


def _bitsandbytes_moment(saved: Mapping[str, Any], number: int) -> Tensor:
    """Each code indexes a table of 256 values, times the largest magnitude in its block of the flattened tensor."""
    codes, table, scales = (saved.get(f"{name}{number}") for name in ("state", "qmap", "absmax"))
    if not isinstance(codes, Tensor):
        raise StateError(f"lacks bitsandbytes' tensor 'state{number}'")
    if not codes.is_contiguous():  # its CUDA kernels ignore the strides, and its CPU ones do not
        raise StateError(f"has a non-contiguous 'state{number}', whose order depends on the device that wrote it")
    if codes.is_floating_point() and table is None:
        return codes
    if codes.dtype != torch.uint8:
        raise StateError(f"has bitsandbytes' codes as {codes.dtype}, so something has cast them")
    if not (isinstance(table, Tensor) and table.shape == (256,) and isinstance(scales, Tensor)):
        raise StateError(f"lacks 'qmap{number}' or 'absmax{number}'; only bitsandbytes' block-wise state can be read")
    size = next((size for size in _BNB_BLOCK_SIZES if scales.shape == (-(-codes.numel() // size),)), None)
    if size is None:
        raise StateError(f"has scales of shape {tuple(scales.shape)}, which fit no blocks of {codes.numel()} codes")
    values = table.to(codes.device, torch.float32)[codes.flatten().int()]
    return values.mul_(scales.to(values).repeat_interleave(size)[: codes.numel()]).view(codes.shape)
