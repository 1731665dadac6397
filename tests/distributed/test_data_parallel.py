"""Each way of splitting a batch between ranks gives what one process gets from the whole batch."""

import contextlib
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import assert_same, assert_same_on_all_ranks, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import halfstep

BATCHES = 2


def make_model(dtype=torch.float32):
    """Its shards are uneven, and those of the last layer are empty on all ranks but the first."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 67), nn.Tanh(), nn.Linear(67, 1)).to(dtype)


def loss_of(model, step, batch=slice(None), rank=0, ranks=1):
    torch.manual_seed(step)
    inputs = torch.randn(BATCHES, 6, 64)[batch, rank::ranks].to(next(model.parameters()).dtype)
    return (model(inputs) - inputs[..., :1]).square().mean()


def train(model, optimizer, steps, reducer=None):
    scaler = halfstep.build_scaler("static")
    for step in steps:
        optimizer.zero_grad()
        for batch in range(BATCHES):
            holds_back = isinstance(model, DistributedDataParallel) and batch < BATCHES - 1
            with model.no_sync() if holds_back else contextlib.nullcontext():
                scaler.scale(loss_of(model, step, batch, dist.get_rank(), dist.get_world_size())).backward()
        if reducer:
            reducer.reduce(batches=BATCHES)
        scaler.step(optimizer, batches=1 if reducer else BATCHES)
        scaler.update()


@pytest.mark.parametrize("strategy", ["flat", "ddp", "fsdp"])
@on_ranks(2, 3)
def test_ranks_match_one_process(strategy):
    for rule in halfstep.AdamW, halfstep.LAMB:
        model, alone = make_model(), make_model(torch.float64)
        reducer = halfstep.GradReducer(model.parameters()) if strategy == "flat" else None
        if strategy == "ddp":
            model = DistributedDataParallel(model)
        elif strategy == "fsdp":
            fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        options = {"lr": 0.01, "eps": 1e-3, "max_grad_norm": 0.5}
        optimizer = rule(model.parameters(), backend="fused", **options)
        reference = rule(alone.parameters(), backend="portable", **options)
        train(model, optimizer, range(4), reducer)
        for step in range(4):
            reference.zero_grad()
            loss_of(alone, step).backward()
            reference.step()
        assert reference.last_step.grad_norm > 0.5
        torch.testing.assert_close(optimizer.last_step.grad_norm, reference.last_step.grad_norm, rtol=1e-6, atol=0)
        for param, expected in zip(model.parameters(), alone.parameters(), strict=True):
            whole = param.full_tensor() if strategy == "fsdp" else param
            torch.testing.assert_close(whole.double(), expected, rtol=0, atol=2e-7)


@on_ranks(2, 3)
def test_replicas_stay_identical_under_stochastic_rounding():
    for strategy, (moments, weights) in itertools.product(["flat", "ddp"], [("int8", "native"), ("bf16", "split8")]):
        model = make_model(torch.bfloat16)
        reducer = halfstep.GradReducer(model.parameters()) if strategy == "flat" else None
        torch.manual_seed(dist.get_rank())
        torch.set_num_threads(1 + dist.get_rank())
        optimizer = halfstep.AdamW(model.parameters(), moments=moments, weights=weights, backend="fused")
        train(model if reducer else DistributedDataParallel(model), optimizer, range(5), reducer)
        assert not torch.equal(model[0].weight, make_model(torch.bfloat16)[0].weight)
        assert_same_on_all_ranks([model.state_dict(), optimizer.state_dict()["state"]])


@on_ranks(2)
def test_the_16_bit_hook_sends_16_bits_and_keeps_a_large_mean():
    for wire, dtype, views in itertools.product(["fp16", "bf16"], [torch.float32, torch.bfloat16], [False, True]):
        layer = nn.Linear(3, 1, bias=False).to(dtype)
        model = DistributedDataParallel(layer, gradient_as_bucket_view=views)
        halfstep.register_16bit_hook(model, wire)
        for bad in 1.0, math.inf, 1.0:  # DDP rebuilds its buckets after the first step
            model.zero_grad()
            model(torch.tensor([40960.0, 1 + 2**-14, bad if dist.get_rank() else 0], dtype=dtype)).sum().backward()
            assert layer.weight.grad.tolist() == [[40960, 1, bad / 2]]
    with pytest.raises(TypeError, match="not a Linear"):
        halfstep.register_16bit_hook(layer, "fp16")


@on_ranks(2)
def test_the_16_bit_hook_passes_sparse_gradients_on():
    table = nn.Embedding(2, 1, sparse=True)
    model = DistributedDataParallel(table)
    halfstep.register_16bit_hook(model, torch.bfloat16)
    model(torch.tensor([dist.get_rank()])).sum().backward()
    assert table.weight.grad.to_dense().tolist() == [[0.5], [0.5]]


@pytest.mark.parametrize("views", [False, True])
@on_ranks(2, 3)
def test_zero_redundancy_matches_whole_state_and_resumes(views):
    def build(rule, zero):
        model = make_model(torch.bfloat16)
        options = {"lr": 0.01, "moments": "int8", "rounding": "nearest", "max_grad_norm": None, "backend": "fused"}
        if zero:
            return model, ZeroRedundancyOptimizer(model.parameters(), rule, parameters_as_bucket_view=views, **options)
        return model, rule(model.parameters(), **options)

    for rule in halfstep.AdamW, halfstep.LAMB:
        (whole, plain), (first, saver), (second, loader) = (build(rule, zero) for zero in (False, True, True))
        train(first, saver, range(3), halfstep.GradReducer(first.parameters()))
        saver.consolidate_state_dict(to=0)
        saved = [saver.state_dict() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(saved)
        second.load_state_dict(first.state_dict())
        loader.load_state_dict(saved[0])
        train(second, loader, range(3, 6), halfstep.GradReducer(second.parameters()))
        train(whole, plain, range(6), halfstep.GradReducer(whole.parameters()))
        assert_same(second.state_dict(), whole.state_dict())


@on_ranks(3)
def test_zero_redundancy_refuses_a_norm_over_one_share():
    params = list(nn.Linear(2, 2).parameters())  # the third rank's share is empty
    for rule, options in (halfstep.LAMB, {}), (halfstep.AdamW, {"max_grad_norm": 1.0}):
        with pytest.raises(halfstep.ConfigError, match="clip_grad_norm_"):
            ZeroRedundancyOptimizer(params, rule, **options).step()
    with pytest.raises(halfstep.ConfigError, match="past MasterWeights"):
        ZeroRedundancyOptimizer(params, halfstep.MasterWeights, make_optimizer=torch.optim.SGD).step()
    optimizer = ZeroRedundancyOptimizer(params, halfstep.AdamW)
    with pytest.raises(halfstep.ConfigError, match="scale"):
        optimizer.step(scale=2.0)
    optimizer.param_groups[0]["max_grad_norm"] = 1.0
    with pytest.raises(halfstep.ConfigError, match="max_grad_norm"):
        optimizer.step()


@pytest.mark.parametrize("use_orig_params", [False, True])
@on_ranks(2)
def test_the_first_fsdp_takes_only_steps_that_need_no_norm(use_orig_params):
    model = FullyShardedDataParallel(make_model(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    params, alone = list(model.parameters()), make_model()
    for network in model, alone:
        loss_of(network, 0).backward()
        halfstep.AdamW(network.parameters()).step()
    torch.testing.assert_close(loss_of(model, 1), loss_of(alone, 1), rtol=1e-6, atol=0)
    for step in (
        halfstep.AdamW(params, max_grad_norm=1.0).step,
        halfstep.LAMB(params, max_grad_norm=None).step,
        halfstep.MasterWeights(params, torch.optim.SGD, max_grad_norm=1.0).step,
        lambda: halfstep.build_scaler("dynamic").step(torch.optim.SGD(params)),
    ):
        with pytest.raises(halfstep.ConfigError, match="Use FSDP2"):
            step()
