"""A step on DTensors equals the step on whole tensors, for every rule, format and placement."""

import functools
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import assert_same, assert_same_on_all_ranks, from_all_ranks, on_ranks
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import halfstep

RULES = ["AdamW", "FairseqAdam", "JukeboxAdam", "AnyPrecisionAdamW", "LAMB"]
MOMENTS = ["fp32", "bf16", "fp16", "int8"]
WEIGHTS = ["native", "master", "split16", "split8", "kahan"]
# On three ranks: uneven rows that end in a short block, empty shards of scaled moments, and small tensors.
SHAPES = [(37, 200), (2, 2100), (7,), (1,), (4, 3, 5)]
# Norms are summed in another order over shards, which now and then tips a rounding.
SUM_ORDER = 1e-7


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def values(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    return [torch.randn(shape).to(dtype) for shape in SHAPES]


def give_gradients(params, grads):
    for param, grad in zip(params, grads, strict=True):
        if isinstance(param, DTensor):
            grad = distribute_tensor(grad, param.device_mesh, param.placements, src_data_rank=None)
        param.grad = grad


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def compare(params, build, mean_error=0.0):
    """Steps both on the same gradients. The second step overflows in the last element, which one shard holds."""
    twins = [whole(param).detach().clone().requires_grad_() for param in params]
    sharded, plain = build(params), build(twins)
    for step in range(4):
        torch.manual_seed(step)
        grads = [torch.randn(param.shape).to(param.dtype) for param in params]
        grads[0].view(-1)[-1] = math.inf if step == 1 else 0
        for optimizer, members in (sharded, params), (plain, twins):
            give_gradients(members, grads)
            optimizer.step(scale=4.0)
        assert bool(sharded.last_step.skipped) == (step == 1)
        assert int(sharded.last_step.first_bad) == (0 if step == 1 else -1)
        torch.testing.assert_close(sharded.last_step.grad_norm, plain.last_step.grad_norm, rtol=1e-6, atol=0)
    for param, twin in zip(params, twins, strict=True):
        assert (whole(sharded.full_precision(param)) - plain.full_precision(twin)).abs().mean() <= mean_error
    return sharded


class Holder(nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.tensors = nn.ParameterList(tensors)

    def forward(self):
        raise NotImplementedError


def sharded_parameters(mesh, dtype):
    return list(fully_shard(Holder(values(9, dtype)), mesh=mesh).parameters())


@pytest.mark.parametrize(
    "rule", [rule if rule == "AdamW" else pytest.param(rule, marks=pytest.mark.integration) for rule in RULES]
)
@on_ranks(3)
def test_every_format_on_uneven_and_empty_shards(rule):
    """Over the rules, every format meets every other. Shards draw the noise of the whole, so all bits agree."""
    mesh = line()
    for number, weights in enumerate(WEIGHTS):
        options = {"moments": MOMENTS[(number + RULES.index(rule)) % 4], "weights": weights, "backend": "fused"}
        params = sharded_parameters(mesh, torch.bfloat16)
        assert (params[1].to_local().numel() == 0) == (dist.get_rank() == 2)
        build = functools.partial(getattr(halfstep, rule), lr=0.01, **options)
        optimizer = compare(params, build, SUM_ORDER if rule == "LAMB" else 0)
        assert optimizer.backend == "cpu"
        if options["moments"] == "int8":
            assert optimizer.state[params[1]]["exp_avg"].dtype == torch.int8


@on_ranks(3)
def test_the_portable_backend_and_master_weights_take_shards():
    compare(
        sharded_parameters(line(), torch.float16),
        lambda p: halfstep.LAMB(p, moments="fp16", backend="portable"),
        SUM_ORDER,
    )
    for rule in torch.optim.SGD, torch.optim.AdamW:
        params = sharded_parameters(line(), torch.bfloat16)
        compare(
            params, lambda p, rule=rule: halfstep.MasterWeights(rule(p), max_grad_norm=1, backend="fused"), SUM_ORDER
        )


@on_ranks(4)
def test_a_two_dimensional_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def lamb(params):
        return halfstep.LAMB(params, lr=0.01, moments="int8", weights="split8", backend="fused")

    hybrid = sharded_parameters(mesh, torch.bfloat16)
    optimizer = compare(hybrid, lamb, SUM_ORDER)
    shards = from_all_ranks([optimizer.full_precision(param).to_local() for param in hybrid])
    assert_same(shards[:2], shards[2:])

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 72), nn.Linear(72, 10), nn.LayerNorm(10))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    params = list(fully_shard(model, mesh=mesh["dp"]).parameters())
    assert {param.device_mesh.ndim for param in params} == {1, 2}
    compare(params, lambda params: halfstep.LAMB(params, lr=0.01, backend="fused"), SUM_ORDER)

    for rule, passes in (halfstep.AdamW, 1), (halfstep.LAMB, 2):
        optimizer = rule(params, max_grad_norm=1.0)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            optimizer.step()
        assert all_reduce.call_count == passes


@on_ranks(2)
def test_one_small_collective_for_each_pass():
    params = sharded_parameters(line(), torch.float32)
    give_gradients(params, values(0))
    for rule, max_grad_norm, sizes in (halfstep.AdamW, None, []), (halfstep.AdamW, 1, [5]), (halfstep.LAMB, 1, [5, 10]):
        optimizer = rule(
            [{"params": params[:2]}, {"params": params[2:], "moments": "bf16"}], max_grad_norm=max_grad_norm
        )
        optimizer.step()
        with torch.profiler.profile(record_shapes=True) as recorded:
            optimizer.step()
        assert [math.prod(e.input_shapes[0]) for e in recorded.events() if e.name.startswith("gloo:")] == sizes


@on_ranks(2)
def test_columns_replicas_and_plain_tensors_mix():
    mesh, placements = line(), [Shard(1), Replicate(), None, Shard(0), Shard(2)]
    params = [
        (tensor if placement is None else distribute_tensor(tensor, mesh, [placement])).requires_grad_()
        for tensor, placement in zip(values(9), placements, strict=True)
    ]
    compare(params, lambda params: halfstep.LAMB(params, lr=0.01, backend="fused"), SUM_ORDER)
    optimizer = halfstep.AdamW(params, moments="int8")
    optimizer.step()
    # Cutting columns would cut blocks.
    assert [optimizer.state[param]["exp_avg"].dtype for param in params[:2]] == [torch.float32, torch.int8]


@on_ranks(2)
def test_a_gradient_that_is_still_a_sum_is_summed_first():
    mesh = line()
    for build in (
        lambda params: halfstep.AdamW(params, lr=0.5, eps=3.0, weight_decay=0),
        lambda params: halfstep.MasterWeights(torch.optim.AdamW(params, lr=0.5, eps=3.0, weight_decay=0)),
    ):
        param = distribute_tensor(torch.zeros(1), mesh, [Replicate()]).requires_grad_()
        param.grad = DTensor.from_local(torch.tensor([1.0 + dist.get_rank()]), mesh, [Partial()])
        optimizer = build([param])
        optimizer.step(scale=1.0)
        assert float(optimizer.last_step.grad_norm) == 3
        assert param.to_local().item() == pytest.approx(-0.25)


@on_ranks(2)
def test_an_overflow_in_one_shard_reaches_every_scaler():
    scalers = [lambda: halfstep.build_scaler("dynamic", init_scale=4), lambda: torch.amp.GradScaler("cpu", 4.0)]
    rules = [torch.optim.AdamW, halfstep.AdamW, lambda params: halfstep.AdamW(params, max_grad_norm=1.0)]
    for make_scaler in scalers:
        for rule in rules:
            model = fully_shard(nn.Linear(2, 2, bias=False), mesh=line())
            optimizer, scaler = rule(model.parameters()), make_scaler()
            before = model.weight.to_local().clone()
            for size, skipped in (3e38, True), (1.0, False):
                optimizer.zero_grad()
                scaler.scale((model(torch.ones(2)) * torch.tensor([1, size])).sum()).backward()
                scaler.step(optimizer)
                scaler.update()
                assert torch.equal(model.weight.to_local(), before) == skipped
                assert scaler.get_scale() == 2
            assert_same_on_all_ranks(scaler.get_scale())


@on_ranks(2)
def test_what_cannot_work_on_shards_is_refused():
    mesh = line()
    partial = DTensor.from_local(torch.ones(2), mesh, [Partial()]).requires_grad_()
    for build in halfstep.AdamW, lambda params: halfstep.MasterWeights(params, torch.optim.SGD):
        with pytest.raises(halfstep.ConfigError, match="placement Partial"):
            build([partial])
    params = sharded_parameters(mesh, torch.float32)
    with pytest.raises(TypeError, match="FSDP reduces its own"):
        halfstep.GradReducer(params)
    with pytest.raises(halfstep.ConfigError, match="flat=False"):
        halfstep.MasterWeights(params, torch.optim.SGD, flat=True)
    for optimizer in halfstep.AdamW(params), halfstep.MasterWeights(params, torch.optim.AdamW):
        with pytest.raises(halfstep.ConfigError, match="whole model"):
            halfstep.BMUF(optimizer)
        with pytest.raises(halfstep.ConfigError, match="different shards"):
            optimizer.average_params()


@on_ranks(4)
def test_moments_are_averaged_between_replicas_of_a_shard():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))
    for build in halfstep.AdamW, lambda params: halfstep.MasterWeights(params, torch.optim.AdamW):
        param = distribute_tensor(torch.zeros(2), mesh["shard"], [Shard(0)]).requires_grad_()
        param.grad = DTensor.from_local(torch.tensor([10.0 * dist.get_rank()]), mesh["shard"], [Shard(0)])
        optimizer = build([param])
        optimizer.step()
        optimizer.average_params(mesh.get_group("replica"))
        assert optimizer.state[param]["exp_avg"].full_tensor().tolist() == pytest.approx([1, 2])


@on_ranks(2)
def test_lr_and_scale_may_be_dtensors_or_results_of_collectives():
    mesh = line()
    sums = (
        lambda value: DTensor.from_local(torch.tensor(value), mesh, [Replicate()]),
        lambda value: DTensor.from_local(torch.tensor(value / 2), mesh, [Partial()]),
        lambda value: all_reduce(torch.tensor(value / 2), "sum", mesh),
    )
    for summed, backend in itertools.product(sums, ("fused", "portable")):
        param = torch.zeros(1, requires_grad=True)
        param.grad = torch.tensor([8.0])
        optimizer = halfstep.AdamW([param], lr=summed(0.5), backend=backend)
        optimizer.step(scale=summed(4.0))
        assert optimizer.last_step.grad_norm.item() == 2 and param.item() == pytest.approx(-0.5)
