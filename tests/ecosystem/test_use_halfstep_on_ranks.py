"""use_halfstep under the Trainer's DDP."""

import os

import pytest
import torch.distributed as dist
from distributed.gloo_ranks import assert_same, assert_same_on_all_ranks, on_ranks

from ecosystem import tiny_models as tiny
from ecosystem.test_use_halfstep import full_weights, logged, make_trainer, use


@pytest.mark.integration
@on_ranks(2)
def test_replicas_agree_in_every_bit_and_resume_exactly(tmp_path):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    base = tiny.save_language_model(tmp_path / "base")  # rank 0 writes it
    dist.barrier()
    for run, checkpoint in ("unbroken", None), ("resumed", str(tmp_path / "unbroken" / "checkpoint-2")):
        trainer = make_trainer(tiny.load(base), tmp_path / run, gradient_accumulation_steps=2, ddp_backend="gloo")
        use(trainer, dtype="bf16", moments="int8").train(resume_from_checkpoint=checkpoint)
        trainer.save_model()
        dist.barrier()
        assert type(trainer.model_wrapped).__name__ == "DistributedDataParallel"
        assert_same_on_all_ranks([full_weights(trainer), logged(trainer, "grad_norm")])
    assert_same(tiny.load(tmp_path / "unbroken").state_dict(), full_weights(trainer))
