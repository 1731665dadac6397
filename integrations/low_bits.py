"""Keeps the bits that a cast to 16 bits drops, in host memory, until an optimizer takes them over.

They are filed under the module and the parameter's name in it. FSDP2 replaces the parameter objects, and torch cannot
move a DTensor that has a weak reference.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from halfstep.integrations.wrappers import holds_low_bits
from halfstep.ops.errors import warn_once
from halfstep.ops.formats.weights import CopiedWeight, KahanWeight, SplitWeight, WeightFormat
from halfstep.ops.tensors.sharding import as_part_of, is_sharded, local_part, placed_like, sharded_dims
from halfstep.optimizers.common.callers import inside_state_initialisation
from halfstep.optimizers.common.parameters import parameters_of
from halfstep.optimizers.gradients.release import before_first_update
from halfstep.optimizers.master_weights.saved import MASTER_KEY

_FORMATS: dict[torch.dtype, WeightFormat] = {
    torch.bfloat16: SplitWeight(torch.bfloat16, torch.int16),
    torch.float16: CopiedWeight(torch.float16, torch.float32),
}
_LOW_BIT_KEYS = {SplitWeight.key, CopiedWeight.key, KahanWeight.key, MASTER_KEY}
_PIECE = 1 << 22  # elements converted at a time, to bound the temporaries


@dataclass(frozen=True)
class LowBits:
    """Of this rank's part of one weight. `row_sums` recognise the rows that someone has overwritten since."""

    extra: Tensor
    row_sums: Tensor
    dtype: torch.dtype
    shape: torch.Size

    def fits(self, param: Tensor) -> bool:
        same_part = self.extra.shape in (param.shape, local_part(param).shape)
        return (param.dtype, param.shape) == (self.dtype, self.shape) and same_part and not param.is_meta

    def joined(self, param: Tensor) -> Tensor:
        """The weight in fp32."""
        weight = local_part(param).detach()
        value = torch.empty_like(weight, dtype=torch.float32)
        for high, low, out in _pieces(weight, self._cut(self.extra, param), value):
            out.copy_(_FORMATS[self.dtype].decode(high, low.to(high.device)))
        return as_part_of(torch.where(self.unchanged_rows(param), value, weight, out=value), param, param.shape)

    def unchanged_rows(self, param: Tensor) -> Tensor:
        weight = local_part(param).detach()
        if self.extra.shape != weight.shape and any(sharded_dims(param)):
            return weight.new_ones((), dtype=torch.bool)  # the rows have been cut, so their sums say nothing
        return _row_sums(weight) == self._cut(self.row_sums, param).to(weight.device)

    def _cut(self, tensor: Tensor, param: Tensor) -> Tensor:
        sharded_since = self.extra.shape != local_part(param).shape
        return local_part(placed_like(tensor, param)) if sharded_since else tensor


_kept: WeakKeyDictionary[nn.Module, dict[str, LowBits]] = WeakKeyDictionary()
# How many trainable parameters each optimizer had when it was last offered the bits.
_offered: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()


def split(value: Tensor, dtype: torch.dtype) -> tuple[Tensor, LowBits | None]:
    """`value` in `dtype`, and what that drops, if anything."""
    if dtype not in _FORMATS or value.is_meta or value.dtype == dtype:
        return value.to(dtype), None
    form, local, exact = _FORMATS[dtype], local_part(value).detach(), True
    weight, extra = torch.empty_like(local, dtype=dtype), torch.empty(local.shape, dtype=form.extra_dtype, device="cpu")
    for source, high, low in _pieces(local, weight, extra):
        for destination, part in zip((high, low), form.encode(source.float()), strict=True):
            destination.copy_(part)
        exact = exact and torch.equal(high.float(), source.float())
    bits = None if exact else LowBits(extra, _row_sums(weight).cpu(), dtype, value.shape)
    return as_part_of(weight, value, value.shape), bits


def keep(model: nn.Module, bits: Mapping[int, LowBits | None]) -> None:
    """Files these bits, given by the ids of the model's parameters, in place of any earlier ones."""
    for module in model.modules():
        for name, param in module._parameters.items():
            if (new := bits.get(id(param))) is not None:
                _kept.setdefault(module, {})[name] = new
    _forget({key for key, new in bits.items() if new is None})
    _offered.clear()
    if _kept:
        _watch_optimizers()


def kept_bits() -> dict[int, LowBits]:
    """By the id of the parameter."""
    return {id(param): bits for param, bits, _, _ in _entries() if param is not None and bits.fits(param)}


def has_own_low_bits(optimizer: Any, param: Tensor) -> bool:
    """Whether the optimizer knows better. State from another library comes without low bits, so then it does not."""
    state, weight = optimizer.state.get(param, {}), local_part(param)
    has_room = bool(state.keys() & _LOW_BIT_KEYS)
    # The low bits of a few trained elements may all be zero by chance.
    if float(local_part(state.get("step", 0))) > 0 and (not has_room or weight.numel() < 4):
        return True
    return not torch.equal(local_part(optimizer.full_precision(param)), weight.float())


@torch.no_grad()
def hand_over(optimizer: Any) -> None:
    """Moves the kept bits of the optimizer's trainable parameters into its state."""
    kept = kept_bits()
    trained = [param for param in parameters_of(optimizer.param_groups) if param.requires_grad]
    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for member, module, name in [(member, module, name) for member, _, module, name in _entries()]:
        places.setdefault(id(member), []).append((module, name))
    for param in trained:
        if (bits := kept.pop(id(param), None)) and not has_own_low_bits(optimizer, param):
            _warn_of_replicas(bits, param)
            optimizer.set_full_precision(param, bits.joined(param))
        for module, name in places.pop(id(param), ()):  # one by one, so that the two copies never add up
            _remove(module, name)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    before_first_update.append(_before_step)


@torch._disable_dynamo
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if not _kept:
        return
    trained = [param for param in parameters_of(optimizer.param_groups) if param.requires_grad]
    if _offered.get(optimizer) == len(trained) or inside_state_initialisation():
        return
    _offered[optimizer] = len(trained)
    if holds_low_bits(optimizer):
        hand_over(optimizer)
    elif type(optimizer).__module__.startswith("torch.optim."):  # any other might wrap one that can use them
        _forget(set(map(id, trained)))


def _warn_of_replicas(bits: LowBits, param: Tensor) -> None:
    on_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if on_ranks and not is_sharded(param) and not bits.unchanged_rows(param).all():
        warn_once(
            "Some weights were overwritten after cast_model, so their low bits are dropped on this rank. If DDP did "
            "that, the replicas now differ in those bits: build the model from the same seed on every rank."
        )


def _entries() -> Iterator[tuple[Tensor | None, LowBits, nn.Module, str]]:
    for module, members in list(_kept.items()):
        for name, bits in list(members.items()):
            yield module._parameters.get(name), bits, module, name


def _forget(ids: set[int]) -> None:
    for param, _, module, name in _entries():
        if id(param) in ids:
            _remove(module, name)


def _remove(module: nn.Module, name: str) -> None:
    del _kept[module][name]
    if not _kept[module]:
        del _kept[module]


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    views = [torch.atleast_1d(tensor) for tensor in tensors]
    rows = max(1, _PIECE // max(1, views[0].shape[1:].numel()))
    return zip(*(view.split(rows) for view in views), strict=True)


def _row_sums(weight: Tensor) -> Tensor:
    bits = weight.view(torch.int16)
    if weight.dim() < 2:
        return bits.clone()
    dims = tuple(range(1, weight.dim()))
    return torch.cat([piece.sum(dims, keepdim=True) for (piece,) in _pieces(bits)])
