"""The loss on the held-out samples."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from halfstep.training import ranks
from halfstep.training.loop.assembly import Assembly
from halfstep.training.model.devices import launch_pending


def validate(run: Assembly) -> dict[str, float]:
    """Every rank calls this. Returns the keys for the metrics, or raises `FloatingPointError` on all ranks."""
    state = run.state
    with state.updater.evaluating():
        losses = {"valid_loss": _mean_loss(run)}
    if not math.isfinite(losses["valid_loss"]):
        message = (
            f"The validation loss is {losses['valid_loss']} at update {state.progress.updates}. "
            "Try a lower optimization.lr."
        )
        raise ranks.on_every_rank(FloatingPointError(message))
    if state.updater.adapter.averaged_groups():
        with state.updater.adapter.averaged_weights(state.model):
            losses["valid_loss_averaged"] = _mean_loss(run)
    state.progress.valid_loss, state.valid_loss_averaged = losses["valid_loss"], losses.get("valid_loss_averaged")
    return losses


@torch.no_grad()
def _mean_loss(run: Assembly) -> float:
    state = run.state
    losses: list[tuple[Tensor, int]] = []
    # A task may have put some of its modules in eval mode, as one does to freeze a batch norm.
    frozen = [module for module in state.model.modules() if state.model.training and not module.training]
    state.model.eval()
    # Where ranks differ, the result is that of rank 0's weights, which are the ones a checkpoint offers.
    rank, count = (0, 1) if state.strategy.ranks_differ else (ranks.rank(), ranks.count())
    if rank == ranks.rank():
        for batch, weight in run.batches.valid(rank, count):
            with run.precision.matmuls(), run.precision.autocast():
                losses.append((state.task.loss(state.model, batch).float(), weight))
            launch_pending(run.device)
    state.model.train()
    for module in frozen:
        module.training = False
    state.strategy.after_validation()
    own = [(float(loss.cpu()), weight) for loss, weight in losses if weight]
    weighted = [pair for pairs in ranks.gather(own) for pair in pairs]
    return sum(loss * weight for loss, weight in weighted) / sum(weight for _, weight in weighted)
