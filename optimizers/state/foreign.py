"""Decodes other libraries' narrow state into plain moments. None of the libraries is imported."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.rule import Rule
from halfstep.ops.tensors.sharding import as_part_of, local_part
from halfstep.optimizers.state.entry import State, StateError

_OUR_KEYS = {"master_weight": "master"}  # as MasterWeights saves it
_BNB_NEST = "__bnb_optimizer_quant_state__"  # newer releases put their tensors one level down
_BNB_BLOCK_SIZES = (256, 2048)  # of today's releases, and of older ones
_BNB_PARTS = "state", "qmap", "absmax"


def decoded(saved: State, rule: Rule) -> State:
    """A copy of one parameter's state, under the rule's own keys. What needs no decoding passes through."""
    state = {_OUR_KEYS.get(key, key): _from_torchao(value) for key, value in saved.items()}
    state |= state.pop(_BNB_NEST, {})
    if "state1" in state:
        return _from_bitsandbytes(state, rule)
    for moment in rule.moments:
        for key in f"scale_{moment.name}", f"{moment.name}_scale":  # of Jukebox and of fairseq
            if key in state and moment.name in state:
                state[moment.name] = state[moment.name].float() * float(state.pop(key))
    return state


def _from_torchao(value: Any) -> Any:
    """Its moments are tensor subclasses, so it is installed wherever one exists."""
    local = local_part(value)
    if not type(local).__module__.startswith("torchao."):
        return value
    return as_part_of(local.dequantize(torch.float32), value, value.shape)  # type: ignore[call-arg]


def _from_bitsandbytes(saved: State, rule: Rule) -> State:
    names = [moment.name for moment in rule.moments if not moment.running_max]
    count = ("state1" in saved) + ("state2" in saved)
    if count != len(names):
        raise StateError(f"has {count} of bitsandbytes' moments, but this optimizer keeps {len(names)}")
    moments = {name: _bitsandbytes_moment(saved, number) for number, name in enumerate(names, start=1)}
    return {key: value for key, value in saved.items() if key[:-1] not in _BNB_PARTS} | moments


def _bitsandbytes_moment(saved: State, number: int) -> Tensor:
    """Each code indexes a table of 256 values, times the largest magnitude in its block of the flattened tensor."""
    codes, table, scales = (saved.get(f"{name}{number}", torch.empty(0)) for name in _BNB_PARTS)
    if not codes.is_contiguous():  # its CUDA kernels ignore the strides, and its CPU ones do not
        raise StateError(f"has a non-contiguous 'state{number}', whose order depends on the device that wrote it")
    if codes.is_floating_point() and not table.numel():
        return codes
    sizes = [size for size in _BNB_BLOCK_SIZES if scales.shape == (math.ceil(codes.numel() / size),)]
    if codes.dtype != torch.uint8 or table.shape != (256,) or not sizes:
        raise StateError(
            f"is not bitsandbytes' block-wise state, or something has cast it: 'state{number}' has {codes.numel()} "
            f"codes as {codes.dtype}, 'qmap{number}' has {table.numel()} values, 'absmax{number}' {scales.numel()}"
        )
    values = table.to(codes.device, torch.float32)[codes.flatten().int()]
    return values.mul_(scales.to(values).repeat_interleave(sizes[0])[: codes.numel()]).view(codes.shape)
