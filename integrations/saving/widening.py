"""Puts fp32 copies in the place of a model's weights for a while, so that any library's own saving finds every bit."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.integrations.casting import is_plain_float
from halfstep.integrations.full_precision import weight_reader
from halfstep.integrations.saving.progress import with_progress
from halfstep.integrations.temporary import temporarily
from halfstep.integrations.wrappers import plain_model
from halfstep.ops.tensors.sharding import whole

#: From a parameter or buffer to the value that is saved for it.
Reader = Callable[[Tensor], Tensor]


@contextmanager
def in_full_precision(
    model: nn.Module, optimizer: Any = None, averaged: bool = False, *, device: torch.device | str | None = None
) -> Iterator[None]:
    """Inside this context the model holds fp32 copies of its weights, low bits included. Use it to save or export.

    Leaving puts the original parameters back, and drops any change to the copies. `optimizer` may be a list of
    several, and `averaged` takes their moving averages. `device="cpu"` puts the copies there, to spare the GPU.
    Under FSDP2 every rank must enter, and each gets the whole weights.
    """
    model = plain_model(model)
    reshard(model)
    with holding_copies(model, weight_reader(model, optimizer, averaged), device):
        yield


@contextmanager
def holding_copies(
    model: nn.Module,
    read: Reader,
    device: torch.device | str | None,
    leave: Collection[int] = (),
    keep: bool = True,
) -> Iterator[None]:
    """`leave` has the ids of tensors that stay. Without `keep`, this rank only helps the others to gather theirs."""
    places = [
        (module, name, tensor)
        for module in model.modules()
        for members in (module.named_parameters, module.named_buffers)
        for name, tensor in members(recurse=False, remove_duplicate=False)
        if id(tensor) not in leave and not tensor.is_meta and getattr(tensor, "quant_state", None) is None
    ]
    copies: dict[int, Tensor] = {}  # so that tied weights stay one tensor
    distinct = {id(tensor): tensor for *_, tensor in places}
    for key, tensor in with_progress(distinct.items(), "Widening") if keep else distinct.items():
        if is_plain_float(tensor) or not isinstance(tensor, nn.Parameter):
            value = read_whole(read, tensor)
            if keep:
                value = value.to(device)
                copies[key] = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
    with ExitStack() as stack:
        for module, name, tensor in places:
            if id(tensor) in copies:
                stack.enter_context(temporarily(module, name, copies[id(tensor)]))
        if keep:
            stack.enter_context(
                described_as(model, next((c.dtype for c in copies.values() if is_plain_float(c)), None))
            )
        yield


@torch.no_grad()
def read_whole(read: Reader, tensor: Tensor) -> Tensor:
    return whole(read(tensor))


@contextmanager
def described_as(model: nn.Module, dtype: torch.dtype | None) -> Iterator[None]:
    """Has transformers' configs tell of a whole model in `dtype`, because `from_pretrained` casts to what they say."""
    configs: list[Any] = [getattr(m, "config", None) for m in model.modules() if hasattr(m, "save_pretrained")]
    with ExitStack() as stack:
        while configs:
            config = configs.pop()
            if hasattr(config, "sub_configs"):
                configs += [getattr(config, name, None) for name in config.sub_configs]
                stack.enter_context(temporarily(config, "dtype", config.dtype and (dtype or config.dtype)))
                if getattr(config, "distributed_config", None) is not None:  # or all ranks would have to gather again
                    stack.enter_context(temporarily(config, "distributed_config", None))
        yield


def reshard(model: nn.Module) -> None:
    """After a forward pass without backward, FSDP2 leaves gathered copies in the place of the trained parameters."""
    for module in model.modules():
        if callable(method := getattr(type(module), "reshard", None)):
            method(module)
