"""Reads and writes a whole model in fp32, with the low bits that its optimizer holds."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep.errors import ConfigError
from halfstep.integrations.casting import is_plain_float
from halfstep.integrations.wrappers import holds_low_bits, plain_model, plain_name, unwrap_optimizer
from halfstep.ops.formats.rounding import widen
from halfstep.ops.tensors.sharding import placed_like, whole
from halfstep.optimizers.common.parameters import parameters_of
from halfstep.optimizers.state import low_bits
from halfstep.torch_compat import is_flat_shard, zero_owner


@torch.no_grad()
def full_precision_state_dict(
    model: nn.Module,
    optimizer: Any = None,
    averaged: bool = False,
    *,
    device: torch.device | str | None = None,
    gather: bool = False,
    trainable_only: bool = False,
) -> dict[str, Any]:
    """A copy of `model.state_dict()` in fp32, low bits included, under the names of the unwrapped model.

    `optimizer` may be a list of several. `averaged` reads their moving averages. `device="cpu"` moves each tensor as
    it is made, to spare the GPU. DTensors stay sharded unless `gather` is set, and then every rank must call this.
    `trainable_only` leaves out buffers and frozen weights, as for saving adapters.
    """
    model = plain_model(model)
    entries = model.state_dict(keep_vars=True)
    read = weight_reader(model, optimizer, averaged)
    copies: dict[int, Tensor] = {}  # so that tied weights stay one tensor
    result: Any = OrderedDict()
    for name, entry in entries.items():
        if trainable_only and not getattr(entry, "requires_grad", False):
            continue
        if isinstance(entry, Tensor) and id(entry) not in copies:
            value = read(entry)
            copies[id(entry)] = (whole(value) if gather else value).to(device)
        result[plain_name(name)] = copies.get(id(entry), entry)
    result._metadata = {plain_name(name): value for name, value in getattr(entries, "_metadata", {}).items()}
    return result


def weight_reader(model: nn.Module, optimizer: Any = None, averaged: bool = False) -> Callable[[Tensor], Tensor]:
    """A function from a tensor of `model.state_dict(keep_vars=True)` to a copy of it in fp32, low bits included."""
    owners = _owners(plain_model(model), optimizer)
    if averaged and not any(group.get("ema_decay") for owner in set(owners.values()) for group in owner.param_groups):
        raise ConfigError("averaged=True needs an optimizer that keeps a moving average. Build it with ema_decay.")
    return torch.no_grad()(lambda tensor: _value_of(tensor, owners.get(id(tensor)), averaged))


@torch.no_grad()
def load_full_precision(
    model: nn.Module, optimizer: Any, state_dict: Mapping[str, Any] | None = None, *, strict: bool = True
) -> None:
    """Loads fp32 weights into a 16-bit model, and their low bits into its optimizer. The moments are not touched.

    Without a `state_dict`, the optimizer takes the bits that `cast_model` has kept, now instead of at its first step.
    A tied weight needs only one of its names. Nothing changes if a name or a shape is wrong.
    """
    model = plain_model(model)
    entries = model.state_dict(keep_vars=True)
    owners = _owners(model, optimizer)
    holders = {key: getattr(owner, "optim", owner) for key, owner in owners.items()}
    holders = {key: holder for key, holder in holders.items() if holds_low_bits(holder)}
    if state_dict is None:
        for holder in set(holders.values()):
            for param in parameters_of(holder.param_groups):
                if param.requires_grad and low_bits.are_kept(param):
                    holder.set_full_precision(param, holder.full_precision(param))
    else:
        _load(model, entries, _matched(entries, state_dict, strict), holders)
    for holder in set(holders.values()):
        # A distributed checkpoint loads only the state that exists, unless there is none at all.
        if holder.state and hasattr(holder, "prepare"):
            holder.prepare()


def _load(model: nn.Module, entries: Mapping[str, Any], values: dict[str, Any], holders: Mapping[int, Any]) -> None:
    held = {id(param) for holder in set(holders.values()) for param in parameters_of(holder.param_groups)}
    weights = {name for name in values if isinstance(entries[name], nn.Parameter) and is_plain_float(entries[name])}
    model.load_state_dict({name: value for name, value in values.items() if name not in weights}, strict=False)
    dropped: dict[int, Tensor | None] = {}
    loaded: set[int] = set()
    for name in (name for name in values if name in weights):
        param, value = entries[name], values[name]
        if id(param) in loaded:
            continue
        loaded.add(id(param))
        if id(param) in held:
            holders[id(param)].set_full_precision(param, value)
        if id(param) not in held or not param.requires_grad:
            weight, dropped[id(param)] = low_bits.split(placed_like(value.detach(), param), param.dtype)
            param.copy_(weight)
    low_bits.keep(model, dropped)


def _owners(model: nn.Module, optimizers: Any) -> dict[int, Any]:
    """The optimizer of each parameter, by its id."""
    if not isinstance(optimizers, list | tuple):
        optimizers = [] if optimizers is None else [optimizers]
    members, owners = set(map(id, model.parameters())), {}
    for optimizer in map(unwrap_optimizer, optimizers):
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"Expected an optimizer, not {type(optimizer).__name__}.")
        owners.update(dict.fromkeys(members.intersection(map(id, parameters_of(optimizer.param_groups))), optimizer))
    if optimizers and not owners:
        raise ConfigError(f"The optimizer trains no parameter of this {type(model).__name__}. Is the model a copy?")
    if any(is_flat_shard(param) for param in model.parameters()):
        raise ConfigError("FullyShardedDataParallel hides which shard is which weight. Use FSDP2 (fully_shard).")
    return owners


def _value_of(tensor: Tensor, owner: Any, averaged: bool) -> Tensor:
    if (rank := zero_owner(owner, tensor)) is not None:
        value = _value_of(tensor, owner.optim if rank == owner.rank else None, averaged).contiguous()
        dist.broadcast(value, group_src=rank, group=owner.process_group)
        return value
    if holds_low_bits(owner):
        keeps_average = averaged and any(group.get("ema_decay") for group in owner.param_groups)
        return owner.full_precision(tensor, averaged=True) if keeps_average else owner.full_precision(tensor)
    if isinstance(tensor, nn.Parameter) and is_plain_float(tensor):
        return low_bits.value_of(tensor)
    plain = tensor.detach()
    return widen(plain) if is_plain_float(tensor) and plain.itemsize < 4 else plain.clone()


def _matched(entries: Mapping[str, Any], state_dict: Mapping[str, Any], strict: bool) -> dict[str, Any]:
    """The saved values under the model's own names."""
    names = {plain_name(name): name for name in entries}
    saved = {plain_name(name): value for name, value in state_dict.items()}
    if not saved.keys() & names.keys():  # as DDP saves them
        saved = {name.removeprefix("module."): value for name, value in saved.items()}
    values = {names[name]: value for name, value in saved.items() if name in names}
    covered = {id(entries[name]) for name in values}
    missing = [name for name in names if id(entries[names[name]]) not in covered]
    unexpected = [name for name in saved if name not in names]
    if (strict and (missing or unexpected)) or (saved and not values):
        raise ValueError(f"The state dict does not fit the model. Missing: {missing}. Unexpected: {unexpected}.")
    for name, value in values.items():
        if isinstance(entries[name], Tensor) and getattr(value, "shape", None) != entries[name].shape:
            found = f"has the shape {tuple(value.shape)}" if isinstance(value, Tensor) else "is not a tensor"
            raise ValueError(f"The saved {plain_name(name)} {found}; expected {tuple(entries[name].shape)}.")
    return values
