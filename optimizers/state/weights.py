"""A weight's value with its low bits, and its moving average."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from halfstep.errors import ConfigError
from halfstep.ops.formats.average import averages_in
from halfstep.ops.tensors.sharding import as_part_of, is_sharded, local_part, placed_like
from halfstep.optimizers.common.parameters import full_dtype
from halfstep.optimizers.state import low_bits
from halfstep.optimizers.state.store import Member, StateStore
from halfstep.torch_compat import version_of


@torch.no_grad()
def read(store: StateStore, param: Tensor, averaged: bool) -> Tensor:
    """Inside `averaged`, that is the average in any case, because the model holds it."""
    if averaged:
        _require_average(store)
    member, weight = store.member(param), local_part(param).detach()
    if store.set_aside is not None and id(param) in store.set_aside:
        weight, averaged = store.set_aside[id(param)].to(weight.device), True
    state = store.states[param] if store.has_state(param) else {}
    bits = None
    if state and not _was_resized(member, state):
        state, storage = store.settle(member)
        if storage.weight.key and store.has_own_low_bits(state):
            bits = storage.weight, local_part(state[storage.weight.key])
    value = low_bits.joined(weight, bits or low_bits.bits_of(param))
    for form in averages_in(state, param.dtype) if averaged and member.recipe.averaged else ():
        stored = local_part(state[form.key])
        stored = stored if stored.shape == value.shape else low_bits.with_rows(stored, len(value))
        for part, average in low_bits.pieces(value, stored):
            part.copy_(form.decode(part, average.to(part.device)))
    return as_part_of(value, param, param.shape)


@torch.no_grad()
def write(store: StateStore, param: Tensor, value: Tensor) -> None:
    if value.shape != param.shape:
        raise ValueError(f"Expected a value of shape {tuple(param.shape)}, not {tuple(value.shape)}.")
    store.refuse_while_averaged()
    member, weight = store.member(param), local_part(param)
    value = local_part(placed_like(value, param))
    if not (param.requires_grad or store.has_state(param)):
        weight.copy_(value)
        if low_bits.may_have_bits(param):
            low_bits.record_of(param).keep(param, None, None, None)
        return
    state, storage = store.claim(member)
    form, extra = storage.weight, local_part(state.get(storage.weight.key, weight))
    for high, low, source in low_bits.pieces(weight, extra, value):
        rounded, rest = form.encode(source.to(high.device, full_dtype(param)))
        high.copy_(rounded)
        if form.key:
            low.copy_(rest)
    store.claim(member)  # which notes that the bits belong to this version of the weight


@contextlib.contextmanager
def averaged(store: StateStore, model: nn.Module | None) -> Iterator[None]:
    _require_average(store)
    store.refuse_while_averaged()
    members = [member for member in store.trained() if member.recipe.averaged and store.has_state(member.param)]
    with contextlib.ExitStack() as leaving:
        set_aside = store.set_aside = {}
        leaving.callback(setattr, store, "set_aside", None)
        modules = _fresh_modules(model, any(is_sharded(member.param) for member in members), leaving)
        if model is not None:
            leaving.callback(_restore_buffers, _copy_buffers(model))
        for member in members:
            param, average = member.param, read(store, member.param, averaged=True)
            weight, record = local_part(param).detach(), low_bits.may_have_bits(param) and low_bits.record_of(param)
            # Whoever offloads the state has no room on the device for a copy of the weights.
            set_aside[id(param)] = weight.to("cpu" if member.recipe.offload else weight.device, copy=True)
            is_current = record and record.version is not None and record.is_current(param)
            leaving.callback(_restore_weight, param, set_aside[id(param)], is_current)
            weight.copy_(local_part(average))
        leaving.callback(lambda: list(map(_reshard, modules)))
        yield


def _was_resized(member: Member, state: dict[str, Tensor]) -> bool:
    """As embeddings are. No step can use such state, but the weight can still be read."""
    wanted = member.recipe.storage_for(member.param).tensors(member.param.shape)
    shapes = [(state[key].shape, shape) for key, (shape, _) in wanted.items() if isinstance(state.get(key), Tensor)]
    return any(found[1:] == shape[1:] and found[:1] != shape[:1] for found, shape in shapes)


@torch.no_grad()
def _restore_weight(param: Tensor, weight: Tensor, has_its_bits: object) -> None:
    local_part(param).copy_(weight)
    if has_its_bits:
        low_bits.record_of(param).version = version_of(param)


def _require_average(store: StateStore) -> None:
    if not any(store.rules.recipe_for(group).averaged for group in store.groups):
        raise ConfigError("This optimizer keeps no moving average. Build it with ema_decay, such as ema_decay=0.999.")


def _copy_buffers(model: nn.Module) -> list[tuple[nn.Module, str, Tensor, Tensor]]:
    """Those that a checkpoint holds. The others are caches, which may have grown with counters of their own."""
    saved = set(map(id, model.state_dict(keep_vars=True).values())) if any(True for _ in model.buffers()) else ()
    buffers = ((module, *pair) for module in model.modules() for pair in module.named_buffers(recurse=False))
    return [(module, name, buffer, buffer.detach().clone()) for module, name, buffer in buffers if id(buffer) in saved]


@torch.no_grad()
def _restore_buffers(copies: list[tuple[nn.Module, str, Tensor, Tensor]]) -> None:
    for module, name, buffer, values in copies:
        setattr(module, name, buffer.copy_(values) if buffer.shape == values.shape else values)


def _fresh_modules(model: nn.Module | None, sharded: bool, leaving: contextlib.ExitStack) -> set[nn.Module]:
    """Makes FSDP2's modules drop what they have gathered: the model's, or else each one as it is first called."""
    modules = set(() if model is None else model.modules())
    for module in modules:
        _reshard(module)

    def note(module: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling() and module not in modules:
            modules.add(module)
            _reshard(module)

    if model is None and sharded:
        leaving.enter_context(register_module_forward_pre_hook(note))
    return modules


def _reshard(module: nn.Module) -> None:
    """After a forward pass without backward, FSDP2 keeps a gathered copy of the weights, and would use it again."""
    if callable(reshard := getattr(type(module), "reshard", None)):
        reshard(module)
