"""What people use today. Each function takes the parameters and returns one whole step."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from timing import Step
from torch import Tensor

Contender = Callable[[list[Tensor]], Step]


def torch_fused(params: list[Tensor]) -> Step:
    return torch.optim.AdamW(params, fused=True).step


def torch_best(params: list[Tensor], make: Callable[..., Any] = torch.optim.AdamW) -> Step:
    """The norm, then a fused step with the clip factor as `grad_scale`; for 16-bit weights, on fp32 masters."""
    narrow = params[0].dtype != torch.float32
    masters = [param.detach().float() for param in params] if narrow else params
    for master, param in zip(masters, params, strict=True):
        master.grad = param.grad.float()
    optimizer = make(masters, fused=True)
    grads, master_grads = ([tensor.grad for tensor in side] for side in (params, masters))

    @torch.no_grad()
    def step() -> None:
        if narrow:
            torch._foreach_copy_(master_grads, grads)
        optimizer.grad_scale = torch.nn.utils.get_total_norm(master_grads, foreach=True).clamp(min=1.0)
        optimizer.step()
        if narrow:
            torch._foreach_copy_(params, masters)

    return step


def _in_fp32(param: Tensor) -> Tensor:
    wide = torch.nn.Parameter(param.detach().float())
    wide.grad = param.grad.float()
    return wide


def installed(path: str, clip: bool = False, fp32: bool = False, **options: Any) -> Contender:
    """Another package's optimizer, imported only when it is asked for. With `fp32` it gets fp32 weights instead."""

    def build(params: list[Tensor]) -> Step:
        if fp32:
            params = list(map(_in_fp32, params))
        module, _, name = path.rpartition(".")
        optimizer = getattr(importlib.import_module(module), name)(params, **{"lr": 1e-3, **options})
        grads = [param.grad for param in params]

        def step() -> None:
            if clip:
                torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            optimizer.step()
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad

        return step

    return build
