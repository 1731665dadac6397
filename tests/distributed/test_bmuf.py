"""BMUF follows its formulas, keeps the low bits, and resumes in the middle of a block."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gloo_ranks import assert_same, assert_same_on_all_ranks, from_all_ranks, on_ranks

import halfstep

SHAPES = [(5, 3), (4,)]
OPTIMIZERS = {
    "fp32": (torch.float32, lambda params: halfstep.AdamW(params, lr=0.01, backend="fused")),
    "split16": (torch.bfloat16, lambda params: halfstep.AdamW(params, lr=0.01, backend="fused")),
    "master": (torch.float16, lambda params: halfstep.AdamW(params, lr=0.01, backend="fused")),
    "masters": (torch.bfloat16, lambda params: halfstep.MasterWeights(torch.optim.AdamW(params, lr=0.01))),
    "torch": (torch.float32, lambda params: torch.optim.AdamW(params, lr=0.01)),
}


def values(rank, step, dtype):
    """Every dtype holds these exactly. Step 0 gives the first weights, which differ between ranks."""
    torch.manual_seed(100 * step + rank)
    return [(torch.randint(-64, 64, shape) / 64).to(dtype) for shape in SHAPES]


def build(kind, **options):
    dtype, make = OPTIMIZERS[kind]
    params = [tensor.requires_grad_() for tensor in values(dist.get_rank(), 0, dtype)]
    return params, halfstep.BMUF(make(params), **options)


def train(params, bmuf, steps):
    for step in steps:
        for param, grad in zip(params, values(dist.get_rank(), step, params[0].dtype), strict=True):
            param.grad = grad
        bmuf.optimizer.step()
        bmuf.step()


def weights_of(params, bmuf):
    return [getattr(bmuf.optimizer, "full_precision", torch.clone)(param).detach() for param in params]


@torch.no_grad()
def simulate(ranks, steps, global_sync_iter, warmup_iterations, block_momentum, block_lr, use_nbm, average_sync):
    """Every rank's weights, in one process and in float64."""
    weights = [torch.cat([t.flatten() for t in values(rank, 0, torch.float64)]) for rank in range(ranks)]
    optimizers = [torch.optim.AdamW([weight], lr=0.01) for weight in weights]
    smoothed = 0
    for step in range(steps + 1):
        for rank in range(ranks if step else 0):
            weights[rank].grad = torch.cat([t.flatten() for t in values(rank, step, torch.float64)])
            optimizers[rank].step()
        if step == warmup_iterations:
            shared = weights[0].clone()
        elif step > warmup_iterations and step % global_sync_iter == 0:
            smoothed = block_momentum * smoothed + block_lr * (shared - torch.stack(weights).mean(0))
            shared = shared - smoothed - (block_momentum * smoothed if use_nbm else 0)
        else:
            continue
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.copy_(shared)
            if step == warmup_iterations and not average_sync:
                optimizer.state.clear()
        for key in ("exp_avg", "exp_avg_sq") if average_sync and step else ():
            moments = [optimizer.state[weight][key] for optimizer, weight in zip(optimizers, weights, strict=True)]
            torch._foreach_copy_(moments, [torch.stack(moments).mean(0)] * ranks)
    return weights


@pytest.mark.integration
@on_ranks(2, 3)
def test_it_matches_a_plain_calculation():
    for warmup, use_nbm, average_sync in (4, False, False), (3, True, True), (0, True, False), (2, False, True):
        options = {"global_sync_iter": 3, "warmup_iterations": warmup, "block_momentum": 0.5, "block_lr": 0.9}
        options.update(use_nbm=use_nbm, average_sync=average_sync)
        expected = simulate(dist.get_world_size(), 13, **options)[dist.get_rank()]
        for kind in OPTIMIZERS:
            params, bmuf = build(kind, **options)
            train(params, bmuf, range(1, 13))
            assert_same_on_all_ranks([[param.detach() for param in params], weights_of(params, bmuf)])
            train(params, bmuf, [13])
            torch.testing.assert_close(halfstep.flatten(weights_of(params, bmuf)).double(), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("stop", [1, 7], ids=["warm-up", "mid-block"])
@on_ranks(2)
def test_it_resumes_exactly(stop, tmp_path):
    for kind in "split16", "masters":
        options = {"global_sync_iter": 3, "warmup_iterations": 2, "use_nbm": True}
        (params, bmuf), (fresh, resumed) = build(kind, **options), build(kind, **options)
        train(params, bmuf, range(1, stop + 1))
        dcp.save(bmuf.state_dict(), checkpoint_id=tmp_path / kind)
        dcp.load(state := resumed.state_dict(), checkpoint_id=tmp_path / kind)
        resumed.load_state_dict(state)
        torch._foreach_copy_([param.data for param in fresh], [param.data for param in params])
        resumed.optimizer.load_state_dict(copy.deepcopy(bmuf.optimizer.state_dict()))
        for run in (params, bmuf), (fresh, resumed):
            train(*run, range(stop + 1, 14))
        assert_same(weights_of(fresh, resumed), weights_of(params, bmuf))


@on_ranks(3)
def test_a_subgroup_syncs_with_its_own_first_rank():
    group = dist.new_group([1, 2])
    if dist.get_rank():
        params, _ = build("fp32", group=group, warmup_iterations=0)
        assert_same([param.detach() for param in params], values(1, 0, torch.float32))


@on_ranks(2)
def test_a_rank_that_skipped_every_step_still_syncs():
    for kind in "split16", "masters":
        params, bmuf = build(kind, global_sync_iter=2, warmup_iterations=1, average_sync=True)
        for step in range(4):
            for param in params:
                param.grad = torch.full_like(param, torch.inf if dist.get_rank() else 1)
            bmuf.optimizer.step(scale=1.0)
            assert bmuf.step() == (step != 2)
        assert all(weight.isfinite().all() for weight in weights_of(params, bmuf))
        assert_same_on_all_ranks(weights_of(params, bmuf))


@on_ranks(2)
def test_moments_are_averaged_by_their_decoded_values():
    for moments, resolution in ("fp32", 1e-7), ("bf16", 2**-8), ("fp16", 2**-10), ("int8", 2**-6):
        param = torch.zeros(32, 200, requires_grad=True)
        torch.manual_seed(dist.get_rank())
        param.grad = torch.randn(32, 200) * 100 ** dist.get_rank()
        optimizer = halfstep.AdamW([param], moments=moments)
        optimizer.step()
        first, second = from_all_ranks(optimizer.export_state_dict()["state"][0])
        optimizer.average_params()
        for key in "exp_avg", "exp_avg_sq":
            mean, actual = (first[key].double() + second[key]) / 2, optimizer.export_state_dict()["state"][0][key]
            assert (actual - mean).abs().max() <= resolution * mean.abs().max()
        assert_same_on_all_ranks(optimizer.state[param])


@on_ranks(1)
def test_one_rank_trains_as_it_would_alone():
    for warmup in 0, 2:
        (params, bmuf), (plain, idle) = (
            build("split16", global_sync_iter=2, warmup_iterations=n) for n in (warmup, 99)
        )
        for run in (params, bmuf), (plain, idle):
            train(*run, range(1, 9))
        assert_same(weights_of(params, bmuf), weights_of(plain, idle))
        assert not bmuf.step() and bmuf.steps == 9


@on_ranks(2)
def test_frozen_integers_and_fp8_keep_every_bit():
    frozen = [torch.tensor([2**30 + 1], dtype=torch.int32), torch.tensor([1.5]).to(torch.float8_e4m3fn)]
    for kind in "split16", "torch":
        params, _ = build(kind)
        bmuf = halfstep.BMUF(OPTIMIZERS[kind][1]([*frozen, *params]), global_sync_iter=2, warmup_iterations=1)
        train(params, bmuf, range(1, 5))
        bmuf.load_state_dict(bmuf.state_dict())
        assert [tensor.item() for tensor in frozen] == [2**30 + 1, 1.5]
        assert_same_on_all_ranks(weights_of(params, bmuf))


@on_ranks(1)
def test_bad_options_and_state_are_named():
    for option, value in ("global_sync_iter", 0), ("warmup_iterations", -1), ("block_momentum", 1), ("block_lr", 0):
        with pytest.raises(halfstep.ConfigError, match=option):
            build("fp32", **{option: value})
    _, bmuf = build("fp32", warmup_iterations=0)
    good = bmuf.state_dict()
    for damage, message in ({"version": 2}, "version 2"), ({"smoothed_updates": [torch.ones(1)] * 2}, "shapes"):
        with pytest.raises(ValueError, match=message):
            bmuf.load_state_dict({**good, "steps": 5, **damage})
    assert_same(bmuf.state_dict(), good)


def test_it_needs_a_process_group():
    with pytest.raises(halfstep.ConfigError, match="torchrun"):
        halfstep.BMUF(halfstep.AdamW([torch.ones(1, requires_grad=True)]))
