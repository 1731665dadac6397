"""The whole-model helpers under DDP, ZeroRedundancyOptimizer and FSDP2."""

import pytest
import torch
import torch.distributed as dist
from distributed.gloo_ranks import assert_same, on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import halfstep


def network(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 7), nn.Linear(7, 7), nn.Linear(7, 1))
    model[1].requires_grad_(False)
    return model


def step(model, optimizer):
    model(torch.ones(2, 6, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()


def assert_round_trips(model, optimizer):
    for seed in 0, 1:
        step(model, optimizer)
        assert_same(halfstep.full_precision_state_dict(model, optimizer, gather=True), network(seed).state_dict())
        halfstep.load_full_precision(model, optimizer, network(seed=1).state_dict())


@on_ranks(2)
def test_replicas_keep_every_bit():
    model = nn.parallel.DistributedDataParallel(halfstep.cast_model(network()))
    assert_round_trips(model, halfstep.AdamW(halfstep.parameter_groups(model), lr=0, backend="fused"))
    with pytest.raises(halfstep.ConfigError, match="before wrapping"):
        halfstep.cast_model(model, torch.float16)

    model = nn.parallel.DistributedDataParallel(halfstep.cast_model(network()))
    trained = [param for param in model.parameters() if param.requires_grad]
    assert_round_trips(model, ZeroRedundancyOptimizer(trained, halfstep.AdamW, lr=0, backend="fused"))

    for build in halfstep.AdamW, lambda params, lr: halfstep.MasterWeights(torch.optim.AdamW(params, lr)):
        model = nn.parallel.DistributedDataParallel(halfstep.cast_model(network(seed=dist.get_rank())))
        assert_round_trips(model, build(model.parameters(), lr=0))


@on_ranks(2)
def test_shards_keep_every_bit_whether_cast_before_or_after_sharding():
    mesh = init_device_mesh("cpu", (2,))
    for model in (
        fully_shard(halfstep.cast_model(network()), mesh=mesh),
        halfstep.cast_model(fully_shard(network(), mesh=mesh)),
    ):
        optimizer = halfstep.AdamW(halfstep.parameter_groups(model), lr=0, backend="fused")
        assert get_optimizer_state_dict(model, optimizer)["state"]["0.weight"]["step"] == 0
        assert_round_trips(model, optimizer)
        sharded = halfstep.full_precision_state_dict(model, optimizer)
        assert sharded["0.weight"].placements == model[0].weight.placements
        halfstep.load_full_precision(model, optimizer, sharded)
        assert_same(halfstep.full_precision_state_dict(model, optimizer, gather=True), network(seed=1).state_dict())
