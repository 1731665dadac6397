"""Keeps a streamed model's weights in pinned memory, and lets ordinary code move, load and save that model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.ops.offload.pinned import host_copy
from halfstep.ops.tensors.memory import return_freed_memory
from halfstep.ops.tensors.sharding import is_sharded, local_part, placed_like
from halfstep.torch_compat import convert_tensors, replace_conversion

Convert = Callable[[Tensor], Tensor]


def pin_weights(unit: nn.Module) -> None:
    """Moves a sharded module's weights into pinned memory of their exact size."""
    _pin(unit)
    convert_tensors(unit, _unchanged)  # after which FSDP2 lets go of the old memory
    return_freed_memory()


def stay_on_host(model: nn.Module) -> None:
    """Has `model.to("cuda")` move only the buffers. Trainers call it on every model."""

    def conversion(original: Callable[..., Any], convert: Convert, recurse: bool = True) -> nn.Module:
        if _only_moves_to_gpu(convert, model):
            for module in model.modules():
                for name, buffer in list(module.named_buffers(recurse=False)):
                    setattr(module, name, convert(buffer))
            return model
        original(lambda tensor: _back_on_host(convert(tensor)), recurse)
        _pin(model)
        return original(_unchanged, recurse)

    replace_conversion(model, conversion)


def use_plain_state_dicts(model: nn.Module, ranks: int) -> None:
    """Lets the model load plain tensors. With one rank its state dict holds them too, so any library can save it."""
    for module in model.modules():
        if any(map(is_sharded, module.parameters(recurse=False))):
            module.register_load_state_dict_pre_hook(_take_own_rows)
            if ranks == 1:
                module.register_state_dict_post_hook(functools.partial(_unwrap))  # torch sets an attribute on it


@torch.no_grad()
def _pin(module: nn.Module) -> None:
    gpu = torch.device("cuda", torch.cuda.current_device())
    for local in map(local_part, module.parameters()):
        if local.is_cpu and local.numel() and not local.is_pinned():
            local.set_(host_copy(local, gpu))  # type: ignore[call-overload]


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _only_moves_to_gpu(convert: Convert, model: nn.Module) -> bool:
    params = list(model.parameters())
    probes = {dtype: convert(torch.empty(0, dtype=dtype, device="cpu")) for dtype in {p.dtype for p in params}}
    moves = all(probe.is_cuda and probe.dtype == dtype for dtype, probe in probes.items())
    return moves and all(is_sharded(param) and not param.is_meta for param in params)


def _back_on_host(tensor: Tensor) -> Tensor:
    return tensor.cpu() if is_sharded(tensor) and tensor.is_cuda else tensor


def _take_own_rows(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, param in module.named_parameters(prefix.removesuffix("."), recurse=False, remove_duplicate=False):
        value = state_dict.get(name)
        if is_sharded(param) and isinstance(value, Tensor) and not is_sharded(value) and value.shape == param.shape:
            state_dict[name] = placed_like(value, param)


def _unwrap(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    for name, param in module.named_parameters(prefix.removesuffix("."), recurse=False, remove_duplicate=False):
        if name in state_dict and state_dict[name] is not param:  # as it is with keep_vars
            state_dict[name] = local_part(state_dict[name])
