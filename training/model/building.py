"""Takes a task's model to the device: builds, casts and shards it, and gives it its first weights."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from halfstep.errors import ConfigError
from halfstep.integrations.casting import cast_model
from halfstep.integrations.full_precision import load_full_precision
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.state.low_bits import free_low_bits
from halfstep.training import ranks
from halfstep.training.model.devices import require_room
from halfstep.training.ranks.strategies import Strategy
from halfstep.training.tasks.base import Task, has_initial_weights

# Small tensors are loaded together, because each load walks the whole model.
_ELEMENTS_PER_LOAD = 1 << 20


def build_model(task: Task, dtype: torch.dtype, device: torch.device, strategy: Strategy) -> nn.Module:
    """Every rank calls this. The bits that the cast drops wait in host memory for the optimizer."""
    streams = has_initial_weights(task)
    with ranks.failing_together(), torch.device("meta") if streams else nullcontext():
        model = task.build_model()
    if dtype.itemsize < 4:
        strategy.before_cast(model)
    with ranks.failing_together():
        cast_model(model, dtype, keep_fp32=task.keep_in_fp32)
        layers = task.layers(model)
    strategy.shard(model, layers, device)
    with ranks.failing_together():
        tied = tied_names(model)
        unset = {name for name, tensor in _tensors(model).items() if tensor.is_meta}
        if unset and not streams:
            raise ConfigError(
                f"The task built {min(unset)} on the meta device, where it has no values. Define initial_weights "
                "beside build_model to give it some."
            )
        kept = {name: tensor.detach() for name, tensor in _tensors(model).items() if streams and name not in unset}
        if streams:
            require_room(sum(local_part(t).nbytes for t in _tensors(model).values()), device, "The model's weights")
            model.to_empty(device=device)
        else:
            model.to(device)
        # A move from the meta device or to XLA makes new parameters, one for each use of a tied weight.
        for name, first_name in tied.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(first_name))
        if streams:
            _fill(model, itertools.chain(kept.items(), task.initial_weights(model)), tied)
    return model


def tied_names(model: nn.Module) -> dict[str, str]:
    """Maps each further name of a tied parameter to its first name."""
    first_names = {param: name for name, param in model.named_parameters()}
    everyone = model.named_parameters(remove_duplicate=False)
    return {name: first_names[param] for name, param in everyone if name != first_names[param]}


def forget_low_bits(model: nn.Module) -> None:
    """Frees the low bits that no optimizer has taken, such as a frozen weight's."""
    free_low_bits(model)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


@torch.no_grad()
def _fill(model: nn.Module, values: Iterable[tuple[str, Tensor]], tied: dict[str, str]) -> None:
    tensors = _tensors(model)
    missing = set(tensors)
    pending: dict[str, Tensor] = {}
    for given, value in values:
        name = tied.get(given, given)
        if name not in tensors or value.shape != tensors[name].shape:
            expected = f"has the shape {list(tensors[name].shape)}" if name in tensors else "is not in the model"
            raise ConfigError(f"The task's initial_weights gave {given} as {list(value.shape)}, but it {expected}.")
        missing.discard(name)
        if isinstance(tensors[name], nn.Parameter):
            pending[name] = value
        else:
            tensors[name].copy_(value)
        if sum(map(torch.numel, pending.values())) >= _ELEMENTS_PER_LOAD:
            load_full_precision(model, None, pending, strict=False)
            pending = {}
    if missing:
        raise ConfigError(f"The task's initial_weights gave no value for {', '.join(sorted(missing)[:5])}.")
    if pending:
        load_full_precision(model, None, pending, strict=False)
