"""`stream_weights`: checks a model, and shards it with FSDP2's CPU offload."""

from __future__ import annotations

import gc
from typing import Any, TypeVar

import torch
from torch import nn

from halfstep.errors import ConfigError
from halfstep.integrations.casting import is_plain_float
from halfstep.integrations.streaming import gradients, host
from halfstep.integrations.streaming.passes import PassGuard
from halfstep.integrations.streaming.prefetch import Prefetcher
from halfstep.integrations.streaming.units import Layers, find_layers, named_layers, separable, units_of
from halfstep.integrations.wrappers import plain_model
from halfstep.ops.tensors.sharding import is_sharded

Model = TypeVar("Model", bound=nn.Module)

_MARK = "_halfstep_streamed"


def stream_weights(model: Model, layers: Layers | None = None) -> Model:
    """Keeps the model's weights in host memory, and brings each layer to the GPU only while it computes.

    Call it after casting the model and before building the optimizer, whose state and step are then on the CPU.
    Under torchrun, each rank holds a part of every weight. Without a GPU it changes nothing.

    Args:
        model: It is changed in place, and returned. It may be on the CPU.
        layers: The modules that come one at a time, or patterns of their names, such as `"blocks.*"`. By default,
            the blocks of a transformers or diffusers model, or the members of another model's lists.
    """
    plain = plain_model(model)
    if is_streamed(plain):
        return model
    chosen = find_layers(plain) if layers is None else named_layers(plain, layers)
    if torch.cuda.is_available():
        if name := next((name for name, param in plain.named_parameters() if param.is_meta), None):
            raise ConfigError(f"{name} is on the meta device. Load the whole model on the CPU, without a device_map.")
        if plain is not model and isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
            raise ConfigError(f"stream_weights shares the model among the ranks itself. Drop {type(model).__name__}.")
        stream_layers(plain, chosen)
    return model


def is_streamed(model: nn.Module) -> bool:
    """Whether `stream_weights` has moved this model's weights to the host."""
    return _MARK in vars(plain_model(model))


def stream_layers(model: nn.Module, layers: list[nn.Module], reduce_dtype: torch.dtype | None = None) -> None:
    """Does the work of `stream_weights`. A model on the meta device gets its memory from `to_empty`."""
    if not torch.distributed.is_available():
        raise ConfigError("stream_weights needs FSDP2, and this build of torch has no torch.distributed.")
    # Imported here because some builds lack them, and they add half a second to every start.
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

    from halfstep.integrations.streaming.group import gpu_mesh

    check_model(model, layers)
    layers = separable(model, layers)
    _refuse_earlier_optimizer(model)
    units = units_of(model, layers)
    mesh = gpu_mesh()
    for param in model.parameters():
        param.data = param.data.contiguous()
    for unit in units:
        # torch would round each pinned weight up to a power of two.
        policy = CPUOffloadPolicy(pin_memory=False)
        precision = MixedPrecisionPolicy(reduce_dtype=reduce_dtype)
        # The root reshards too. Or `model.parameters()` would be copies on the GPU after a forward pass.
        fully_shard(unit, mesh=mesh, offload_policy=policy, mp_policy=precision, reshard_after_forward=True)
        host.pin_weights(unit)
        gradients.copy_without_waiting(unit)
    _hide_fsdp_name(model)
    host.stay_on_host(model)
    host.use_plain_state_dicts(model, mesh.size())
    PassGuard(model, units)
    if mesh.size() == 1:
        Prefetcher(model, _outermost(layers))
    if hasattr(model, "generate"):  # PEFT's, and that of a model with an encoder, pass by the model's own forward
        register_fsdp_forward_method(model, "generate")
    vars(model)[_MARK] = True


def check_model(model: nn.Module, layers: list[nn.Module]) -> None:
    """Raises ConfigError if these layers of the model cannot be streamed."""
    if not separable(model, layers):
        raise ConfigError(
            f"Found no layers to stream in this {type(model).__name__}. Name modules that share no weight with the "
            "rest of the model, as in layers='blocks.*'."
        )
    for name, param in model.named_parameters():
        if is_sharded(param):
            problem = "is sharded already. stream_weights shards the model itself"
        elif nn.parameter.is_lazy(param):
            problem = "has no shape yet. Run one batch through the model first"
        elif not is_plain_float(param):
            problem = "is quantized. Load the model in bf16"
        elif param.dim() == 0:
            problem = "is a scalar, which FSDP2 does not take. Give it the shape (1,)"
        else:
            continue
        raise ConfigError(f"Cannot stream the weights: {name} {problem}.")
    units_of(model, layers)  # which refuses a module of two dtypes


def _refuse_earlier_optimizer(model: nn.Module) -> None:
    """FSDP2 replaces the parameters, and an optimizer of the old ones would train nothing, without any error."""
    ids = set(map(id, model.parameters()))

    def has_optimizer() -> bool:
        optimizers = [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]
        groups = [group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ())]
        return any(id(param) in ids for group in groups for param in group["params"])

    if has_optimizer():
        gc.collect()
        if has_optimizer():
            raise ConfigError("This model has an optimizer already. Call stream_weights before you build that.")


def _hide_fsdp_name(model: Any) -> None:
    """FSDP2 makes a subclass, such as FSDPUNet2DModel. diffusers would save that name, and could not load it."""
    type(model).__name__ = type(model).__name__.removeprefix("FSDP")


def _outermost(layers: list[nn.Module]) -> list[nn.Module]:
    inner = {part for layer in layers for child in layer.children() for part in child.modules()}
    return [layer for layer in layers if layer not in inner]
