"""Runs a model in the chosen precision, at a usable speed on processors without 16-bit arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from halfstep.torch_compat import TorchDispatchMode, cpu_multiplies
from halfstep.training.settings.config import PrecisionConfig

# By name, because some are private to torch. One that torch drops or renames just runs in 16 bits, more slowly.
_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"
_ATTENTION_BACKWARD = "aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
_PRODUCTS = {f"aten.{name}.{form}" for name in ("mm", "addmm", "bmm", "baddbmm") for form in ("default", "out")}
_WIDENED = {*_PRODUCTS, _ATTENTION, _ATTENTION_BACKWARD}


@functools.cache
def _name_of(operator: Callable[..., Any]) -> str:
    return str(operator)


class WidenedMatmuls(TorchDispatchMode):
    """Computes matrix products of `dtype` in fp32 and rounds the result back.

    That is also what 16-bit hardware computes, so overflow and underflow happen as they would there.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile would fall back to eager mode. Compiled code still calls the products here."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        if name not in _WIDENED or args[0].dtype != self._dtype:
            return func(*args, **kwargs)
        options = {key: self._widen(value) for key, value in kwargs.items() if key != "out"}
        result = func.overloadpacket.default(*map(self._widen, args), **options)
        if name == _ATTENTION:
            output, log_sum_exp = result  # the second is fp32 for any input
            return output.to(self._dtype), log_sum_exp
        if name == _ATTENTION_BACKWARD:
            return tuple(grad.to(self._dtype) for grad in result)
        if "out" in kwargs:
            out = kwargs["out"]
            return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
        return result.to(self._dtype)

    def _widen(self, value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.dtype == self._dtype else value


class Precision:
    def __init__(self, config: PrecisionConfig, device: torch.device) -> None:
        self.weights: torch.dtype = getattr(torch, config.weights)
        self.arithmetic: torch.dtype = getattr(torch, config.autocast or config.weights)
        self.widens_matmuls = device.type == "cpu" and not cpu_multiplies(self.arithmetic)
        self._autocasts = config.autocast is not None
        self._device = device

    def __str__(self) -> str:
        text = f"{self.weights} weights" + (f", autocast to {self.arithmetic}" if self._autocasts else "")
        return text.replace("torch.", "") + (", matmuls through fp32" if self.widens_matmuls else "")

    def autocast(self) -> AbstractContextManager[Any]:
        """The context of the forward pass."""
        return torch.autocast(self._device.type, self.arithmetic) if self._autocasts else nullcontext()

    def matmuls(self) -> AbstractContextManager[Any]:
        """The context of the forward and the backward pass."""
        return WidenedMatmuls(self.arithmetic) if self.widens_matmuls else nullcontext()
