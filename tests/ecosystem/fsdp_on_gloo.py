"""Lets the Trainer's FSDP2 mode run on CPU ranks."""

import os

import torch
import torch.distributed as dist


def tell_accelerate_of_ranks():
    """What torchrun would, for ranks that have formed their group already."""
    rank, count = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count, MASTER_ADDR="127.0.0.1")


def take_cpus_for_gpus():
    """Accelerate shards only on what it takes for accelerators."""
    from accelerate import DistributedType, PartialState

    start = PartialState.__init__

    def as_on_gpus(self, cpu=False, **options):
        is_new = not self._shared_state
        start(self, True, **{**options, "backend": "gloo"})
        if is_new:
            self.distributed_type = DistributedType.MULTI_GPU

    PartialState.__init__ = as_on_gpus
    PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    PartialState.wait_for_everyone = lambda self: dist.barrier()
