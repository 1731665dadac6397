"""Keeps the ranks equal in what DDP and FSDP2 do not look after: low bits, and parameters outside the model."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.integrations.casting import is_plain_float
from halfstep.integrations.full_precision import load_full_precision, weight_reader
from halfstep.integrations.hugging_face.checks import uses_ddp
from halfstep.integrations.hugging_face.parameters import Parameters
from halfstep.integrations.wrappers import plain_model, unwrap_optimizer
from halfstep.ops.tensors.sharding import is_sharded
from halfstep.optimizers.common.parameters import parameters_of


@torch.no_grad()
def share_first_weights(trainer: Any) -> None:
    """Gives all ranks the first one's low bits. They may have drawn a new head differently, or loaded no weights."""
    if not (uses_ddp(trainer) or trainer.is_fsdp_enabled):
        return
    model, device = plain_model(trainer.model), trainer.args.device
    narrow = {n: p for n, p in model.named_parameters() if is_plain_float(p) and p.itemsize == 2 and not is_sharded(p)}
    read = weight_reader(model, None, False)
    # A model that was saved in 16 bits has none but in its head, so nothing else travels.
    has_low_bits = [not param.is_meta and not torch.equal(read(param), param.float()) for param in narrow.values()]
    anywhere = torch.tensor([*has_low_bits, False], dtype=torch.int32, device=device)
    dist.all_reduce(anywhere)
    for (name, param), shared in zip(narrow.items(), anywhere.tolist(), strict=False):
        if shared:
            value = _from_first_rank(torch.empty(param.shape) if param.is_meta else read(param), device)
            if dist.get_rank() and not param.is_meta:
                load_full_precision(model, None, {name: value.to(param.device)}, strict=False)
    optimizer = unwrap_optimizer(trainer.optimizer)
    for extra in outside_model(trainer):
        optimizer.set_full_precision(extra, _from_first_rank(optimizer.full_precision(extra), device))


def outside_model(trainer: Any) -> list[Tensor]:
    """Trained parameters that DDP does not average, such as a loss's. Each rank would clip by a norm of its own."""
    if not uses_ddp(trainer):
        return []
    names = Parameters(trainer, trainer.model)
    return [p for p in parameters_of(trainer.optimizer.param_groups) if p.requires_grad and not names.in_model(p)]


def _from_first_rank(value: Tensor, device: torch.device) -> Tensor:
    value = value.to(device).contiguous()
    dist.broadcast(value, 0)
    return value
