"""Streamed weights on two real ranks, each with a virtual GPU. Their collectives pass through the host and gloo."""

import os

import pytest
import torch
import torch.distributed as dist
from distributed.gloo_ranks import assert_same, on_ranks

import halfstep
import virtual_gpu
from ecosystem import fsdp_on_gloo
from ecosystem import tiny_models as tiny
from ecosystem.trainers import full_weights, make_trainer, use
from halfstep.torch_compat import finished_work, tree_leaves

pytestmark = [pytest.mark.virtual_gpu, pytest.mark.usefixtures("virtual_gpus")]


class ThroughHost(dist.ProcessGroup):
    """Gloo takes no tensor of the virtual GPU. Every collective here is made of one all-gather on the host."""

    def __init__(self, options, _):
        super().__init__(options.group_rank, options.group_size)
        self.gloo = dist.ProcessGroupGloo(options.store, options.group_rank, options.group_size)
        self.id = options.group_id

    @property
    def group_name(self):
        return self.id

    def getBackendName(self):
        return "through_host"

    def of_all(self, tensor):
        own = tensor.detach().as_subclass(torch.Tensor).cpu().contiguous()
        parts = [torch.empty_like(own) for _ in range(self.size())]
        self.gloo.allgather([parts], [own]).wait()
        return torch.stack(parts)

    def reduced(self, tensor, options):
        parts = self.of_all(tensor)
        if options.reduceOp == dist.ReduceOp.MAX:
            return parts.amax(0)
        return parts.mean(0) if options.reduceOp == dist.ReduceOp.AVG else parts.sum(0)

    def put(self, outputs, values):
        for output, value in zip(tree_leaves(outputs), values, strict=True):
            output.detach().copy_(value.reshape(output.shape))
        return finished_work(outputs)

    def allreduce(self, tensors, opts):
        return self.put(tensors, [self.reduced(tensors[0], opts)])

    def broadcast(self, tensors, opts):
        return self.put(tensors, [self.of_all(tensors[0])[opts.rootRank]])

    def barrier(self, opts=None):
        return finished_work([self.of_all(torch.zeros(1))])

    def allgather(self, outputs, inputs, opts=None):
        return self.put(outputs, self.of_all(inputs[0]))

    def all_gather_single(self, output, tensor, opts=None):
        return self.put(output, [self.of_all(tensor)])

    def all_gather_single_coalesced(self, outputs, inputs, opts=None):
        return self.put(outputs, map(self.of_all, inputs))

    def reduce_scatter_single(self, output, tensor, opts):
        return self.put(output, [self.reduced(tensor, opts).chunk(self.size())[self.rank()]])

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single


def give_each_rank_a_gpu(folder):
    rank, count = dist.get_rank(), dist.get_world_size()
    fsdp_on_gloo.tell_accelerate_of_ranks()
    dist.destroy_process_group()
    os.environ.update(VIRTUAL_GPUS="90", LOCAL_RANK="0")
    virtual_gpu.install()
    dist.Backend.register_backend("through_host", ThroughHost, extended_api=True, devices=["cpu", "cuda"])
    dist.init_process_group("through_host", init_method=(folder / "store").as_uri(), rank=rank, world_size=count)


@pytest.fixture
def pretrained(tmp_path):
    """Its vocabulary is odd, so the embedding's shards are uneven."""
    pytest.importorskip("transformers")
    return tiny.save_language_model(tmp_path / "pretrained", dropout=0.0)


@on_ranks(2)
def test_the_trainer_sums_over_ranks_resumes_and_saves(pretrained, tmp_path):
    give_each_rank_a_gpu(tmp_path)
    options = {"dtype": "bf16", "moments": "int8", "gradients": "int8", "stream_weights": True}

    def trained(name, resume=None, **options):
        settings = {"use_cpu": False, "gradient_accumulation_steps": 2, "learning_rate": 1e-3}
        trainer = use(make_trainer(tiny.load(pretrained), tmp_path / name, **settings), **options)
        assert trainer.args.world_size == 2
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model()
        dist.barrier()
        return full_weights(trainer)

    unbroken = trained("unbroken", **options)
    assert_same(trained("resumed", str(tmp_path / "unbroken/checkpoint-2"), **options), unbroken)
    assert_same(tiny.load(tmp_path / "unbroken").state_dict(), unbroken)

    tokens = torch.arange(1, 17).view(2, 8)
    streamed, resident = halfstep.stream_weights(tiny.load(pretrained)), tiny.load(pretrained)
    results = []
    for model, batch in (streamed, tokens[dist.get_rank()][None]), (resident, tokens):
        optimizer = halfstep.SGD(model.parameters(), lr=1.0, max_grad_norm=0.5)
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        results.append(halfstep.full_precision_state_dict(model, optimizer, gather=True))
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)
