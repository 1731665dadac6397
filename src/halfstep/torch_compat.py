"""Every private name of torch that halfstep relies on. tests/test_torch_compat.py fails when torch changes one."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import MappingKey, register_pytree_node, tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

Function = TypeVar("Function", bound=Callable[..., Any])

#: Counts a tensor's changes in place. Writes through `.data` do not count.
version_of: Callable[[Tensor], int] = attrgetter("_version")
#: A DTensor's part on this rank, without the cost of `to_local()`.
shard_of: Callable[[Tensor], Tensor] = attrgetter("_local_tensor")
#: A DTensor's mesh and placements, without the cost of its properties.
sharding_of: Callable[[Tensor], object] = attrgetter("_spec.mesh", "_spec.placements")
copy_all: Callable[[Sequence[Tensor], Sequence[Tensor]], Any] = torch._foreach_copy_  # type: ignore[assignment]
#: The `__torch_function__` of a subclass that has only a `__torch_dispatch__`.
no_torch_function: Any = torch._C._disabled_torch_function_impl
zero_all: Callable[[Sequence[Tensor]], Any] = torch._foreach_zero_  # type: ignore[assignment]


def shards_of(tensors: Sequence[Any]) -> list[Any]:
    """Each DTensor's part on this rank, and anything else as it is."""
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable` would import the compiler, and DTensor, with halfstep."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def never_compiled_hook(function: Function) -> Function:
    """The same without a wrapper, which would cost a hook on every parameter more than its own work does."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))  # its callees too
    vars(function)["_torchdynamo_disable"] = True  # for compiled autograd, which would trace into it
    return function


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """torch.compile's check that later tensors are of the same kind, or None if it no longer works that way."""
    try:
        from torch._C._dynamo.guards import TensorGuards

        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return guards.check if guards.check(*tensors) else None
    except (ImportError, TypeError):
        return None


def current_backward() -> int | None:
    """A number for the backward pass that is calling, if one is. A reentrant checkpoint runs passes of its own."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it when the current backward pass ends. If that fails, the callback is dropped instead."""
    # Autograd's thread may keep a finished pass for a while. If that held the last reference to an optimizer, the
    # thread would free its tensors while Python exits, which aborts the process.
    waiting = [callback]
    torch.autograd.Variable._execution_engine.queue_callback(lambda: waiting.pop()())


def is_outermost_pass() -> bool:
    """For a callback of `after_backward`: whether its pass is not that of a reentrant checkpoint."""
    return torch._C._current_autograd_node() is None


def is_recomputing() -> bool:
    """Whether activation checkpointing is running a forward pass again."""
    if (node := torch._C._current_autograd_node()) is None:
        return False
    if "Checkpoint" in node.name():  # the hooks that run before it, such as FSDP2's, are not inside its `backward`
        return any(frame.f_locals.get("ctx") is node for frame, _ in traceback.walk_stack(None))
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and hooks[0].__module__ == "torch.utils.checkpoint"


def on_reading_shard(kind: Any, callback: Callable[[Tensor], object]) -> dict[str, Any]:
    """The attributes that make a subclass of DTensor call this before its local part is read. Else there are none."""
    if (shard := getattr(kind, "_local_tensor", None)) is None:
        return {}

    def read(tensor: Tensor) -> Tensor:
        callback(tensor)
        return shard.__get__(tensor)

    return {"_local_tensor": property(read, shard.__set__)}


def accumulation_hooks(param: Tensor) -> dict[Any, Any]:
    """Those of `register_post_accumulate_grad_hook`. Deleting one removes it."""
    return param._post_accumulate_grad_hooks or {}


def current_stream_handle(device: torch.device) -> int:
    """`torch.cuda.current_stream(device).cuda_stream`, without the cost of making a stream object."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def optimizer_hooks(
    optimizer: Optimizer, event: Literal["state_dict", "load_state_dict"], when: Literal["pre", "post"]
) -> Iterable[Callable[..., Any]]:
    return getattr(optimizer, f"_optimizer_{event}_{when}_hooks").values()


def skips_on_device(optimizer: Optimizer) -> bool:
    """Whether it is one of torch's fused optimizers, which read GradScaler's `found_inf`."""
    return bool(vars(optimizer).get("_step_supports_amp_scaling"))


def is_flat_shard(param: Tensor) -> bool:
    """Whether the first FSDP shows a piece of a flattened weight as this plain tensor."""
    return hasattr(param, "_fsdp_flattened")


def fully_sharded_modules() -> list[Any]:
    """Every module that `fully_shard` has been called on."""
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", ())
    return [module for module in states if hasattr(module, "reshard")]


def flattens_as_dict(cls: Any) -> Any:
    """Lets `tree_map` see into this subclass of dict, which it would take for a leaf."""
    register_pytree_node(
        cls,
        lambda items: (list(items.values()), list(items)),
        lambda values, keys: dict(zip(keys, values, strict=True)),
        flatten_with_keys_fn=lambda items: ([(MappingKey(key), value) for key, value in items.items()], list(items)),
    )
    return cls


def zero_owner(optimizer: Any, param: Tensor) -> int | None:
    """The rank that has this parameter's state, if the optimizer is a ZeroRedundancyOptimizer."""
    ranks = getattr(optimizer, "_param_to_rank", None)
    return None if ranks is None else ranks[param]


def shard_off_the_mesh(local: Tensor, model: Any, shape: Sequence[int], stride: Sequence[int]) -> Tensor:
    """A DTensor cut as `model` is, whose part stays where it is. `from_local` would move it to the mesh's device."""
    meta = model._spec.tensor_meta._replace(shape=torch.Size(shape), stride=tuple(stride), dtype=local.dtype)
    from torch.distributed.tensor import DTensor

    return DTensor(local, type(model._spec)(model.device_mesh, model.placements, meta), requires_grad=False)


def convert_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """As `model.to` does it, so that FSDP2 and recurrent layers update their own views of the weights."""
    model._apply(convert)


def replace_conversion(model: nn.Module, conversion: Callable[..., nn.Module]) -> None:
    """`to`, `cuda` and the like then call `conversion(original, convert, recurse)`, for this model alone."""
    original = model._apply
    vars(model)["_apply"] = lambda fn, recurse=True: conversion(original, fn, recurse)


def wrapper_tensor(cls: type[Tensor], like: Tensor) -> Any:
    """A tensor of a subclass with `__torch_dispatch__`, which has the shape of `like` and no memory."""
    return Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=like.device)


def default_reduce_scatter() -> Any:
    """The collective that FSDP2 uses unless `set_custom_reduce_scatter` gives it another."""
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter

    return DefaultReduceScatter()


def finished_work(result: Any) -> Any:
    """What a process group that is written in Python returns for a collective that is over."""
    future: Any = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU has matrix products in this dtype. Emulated ones are about ten times slower than fp32's."""
    query = {torch.bfloat16: "_is_avx512_bf16_supported", torch.float16: "_is_amx_fp16_supported"}.get(dtype)
    return query is None or getattr(torch.cpu, query, bool)()


def fake_tensor_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)
