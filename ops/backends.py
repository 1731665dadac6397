"""Chooses between the kernels and the portable backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import ConfigError, describe_unknown
from halfstep.ops import abi
from halfstep.ops.errors import KernelError, warn_once
from halfstep.ops.kernels import self_check
from halfstep.ops.memo import memo_of
from halfstep.ops.runtimes.base import Runtime
from halfstep.ops.runtimes.cpu import CpuRuntime, chosen_path
from halfstep.ops.runtimes.cuda import CudaRuntime
from halfstep.ops.runtimes.driver import Driver
from halfstep.ops.step.slot import Stage
from halfstep.ops.tensors.layout import is_addressable

BACKENDS = ("auto", "fused", "portable")

# Why each kernel tried so far cannot be used, or None if it can.
_failures: dict[tuple[str, str, object], str | None] = {}


def checked_backend(backend: str) -> str:
    if backend not in BACKENDS:
        raise ConfigError(describe_unknown("backend", backend, BACKENDS))
    return backend


def runtime_for(device: torch.device) -> Runtime:
    if device.type == "cpu":
        return _cpu_runtime(chosen_path())
    if device.type == "cuda":
        return _cuda_runtime(device)
    raise KernelError(f"There are no kernels for {device.type} devices.")


def refuse_capture(device: torch.device) -> None:
    """Guards work that must happen once, and so must not be recorded in a CUDA graph."""
    if _is_capturing(device):
        raise RuntimeError("Take one warm-up step before capturing a CUDA graph.")


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def select(
    backend: str, tensors: Sequence[Tensor], updates: Sequence[Stage] = (), group: Mapping[str, Any] | None = None
) -> Runtime | None:
    """The runtime whose kernels will take these tensors and updates, or None for the portable backend."""
    if backend == "portable":
        return None
    try:
        return _checked_runtime(tensors, updates, group or {})
    except KernelError as error:
        if backend == "fused":
            raise
        warn_once(f"halfstep is using its slower portable backend. {error}")
        return None


def _checked_runtime(tensors: Sequence[Tensor], updates: Sequence[Stage], group: Mapping[str, Any]) -> Runtime:
    runtime = runtime_for(tensors[0].device)
    for tensor in tensors:
        if tensor.dtype not in abi.DTYPE_CODES:
            raise KernelError(f"There are no kernels for {tensor.dtype}.")
        if tensor.device != runtime.device:
            raise KernelError("There are no kernels that work across devices.")
        if not is_addressable(tensor):
            raise KernelError(f"The kernels cannot address the values of this {type(tensor).__name__}.")
    _check_once(runtime, None, lambda: self_check.check_lists(runtime))
    for update in updates:
        _check_once(runtime, update, functools.partial(self_check.check_update, runtime, *update, group))
    return runtime


def _check_once(runtime: Runtime, update: Stage | None, check: Callable[[], None]) -> None:
    key = (runtime.name, runtime.kind, update and (memo_of(update.rule).identity, update.storage))
    if key not in _failures:
        refuse_capture(runtime.device)
        try:
            with torch.no_grad():
                check()
            _failures[key] = None
        except KernelError as error:
            _failures[key] = str(error)
    if _failures[key] is not None:
        raise KernelError(_failures[key])


_cpu_runtime = functools.cache(CpuRuntime)


@functools.cache
def _cuda_runtime(device: torch.device) -> Runtime:
    return CudaRuntime(Driver(device))
