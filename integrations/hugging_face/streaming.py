"""Lets the Trainer train a model whose weights are streamed, and write the same checkpoints as for any other."""

from __future__ import annotations

import dataclasses
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from halfstep.errors import ConfigError
from halfstep.integrations.hugging_face.setup import Setup
from halfstep.integrations.streaming import is_streamed, stream_weights
from halfstep.integrations.temporary import temporarily
from halfstep.ops.tensors.sharding import is_sharded, whole
from halfstep.torch_compat import tree_map_only


class StreamsWeights(Trainer):
    model: nn.Module
    optimizer: Any
    halfstep_setup: Setup
    halfstep_beside_optimizer: bool

    def call_model_init(self, *arguments: Any, **keywords: Any) -> nn.Module:
        model = super().call_model_init(*arguments, **keywords)
        return stream_weights(model) if self.halfstep_setup.stream_weights else model

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        with ExitStack() as stack:
            if self.halfstep_setup.stream_weights and self.halfstep_beside_optimizer:
                # An export gathers the shards, one tensor at a time. This one has the weights as they are.
                plain = dataclasses.replace(self.halfstep_setup, save_full_precision=False, averaged=False)
                stack.enter_context(temporarily(self, "halfstep_setup", plain))
                stack.enter_context(temporarily(self, "halfstep_beside_optimizer", False))
            super().save_model(*arguments, **keywords)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        gathered = _gathered_state(self) if self.halfstep_setup.stream_weights else None
        with nullcontext() if gathered is None else temporarily(self.optimizer, "state_dict", lambda: gathered):
            super()._save_optimizer_and_scheduler(output_dir)


def will_stream(trainer: Any, asked: bool) -> bool:
    """Returns whether the weights are to be streamed, or are already. Refuses what cannot go with that."""
    if not (is_streamed(trainer.model) or (asked and trainer.args.device.type == "cuda")):
        return False
    if not hasattr(trainer, "is_distributed_loading_by_transformers"):
        raise ConfigError("stream_weights needs a later version of transformers. It is tested with 5.27.")
    if trainer.args.fsdp or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise ConfigError("stream_weights shards the model itself. Turn fsdp and deepspeed off.")
    if trainer.is_model_parallel or trainer.args.n_gpu > 1:
        raise ConfigError(
            "stream_weights takes one GPU for each process. Start the program with torchrun, or show it one GPU "
            "with CUDA_VISIBLE_DEVICES, and load the model without a device_map."
        )
    if trainer.args.fp16:
        raise ConfigError("fp16=True uses torch's GradScaler, which cannot reach gradients on the host. Use bf16.")
    return True


def start_streaming(trainer: Any) -> None:
    """Moves the weights to the host, and has the Trainer leave their placement and reduction to FSDP2."""
    stream_weights(trainer.model)
    torch.cuda.empty_cache()  # the Trainer has had the whole model there
    trainer.place_model_on_device = False
    trainer.is_distributed_loading_by_transformers = True


def _gathered_state(trainer: Any) -> dict[str, Any]:
    """The optimizer's state dict in plain tensors, on the rank that saves. With one rank, that copies nothing."""

    def gather(tensor: Tensor) -> Tensor | None:
        value = whole(tensor) if is_sharded(tensor) else tensor
        return value if trainer.args.should_save else None

    saved = trainer.optimizer.state_dict()
    return {**saved, "state": tree_map_only(Tensor, gather, saved["state"])}
