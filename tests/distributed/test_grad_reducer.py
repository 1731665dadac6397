"""GradReducer leaves the mean over ranks and batches, and the same overflow on every rank."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import assert_same, assert_same_on_all_ranks, on_ranks
from torch.profiler import profile

import halfstep

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def zeros(*shapes, dtype=torch.float32):
    return [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def gradients(params, rank, step):
    torch.manual_seed(100 * step + rank)
    return [torch.randn(param.shape).to(param.dtype) for param in params]


@on_ranks(1, 2, 3)
def test_every_wire_leaves_the_mean():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for wire, views, backend in itertools.product([None, *FLOATS], [False, True], ["fused", "portable"]):
        params = [param for dtype in FLOATS for param in zeros((301, 7), (), 0, 70001, 5, dtype=dtype)]
        params.append(torch.zeros(6, 5).t().requires_grad_())
        reducer = halfstep.GradReducer(params, wire, 0.01, gradient_as_bucket_view=views, backend=backend)
        for step in range(3):
            for param, grad in zip(params, gradients(params, rank, step), strict=True):
                if step == 2:  # as after zero_grad(set_to_none=False)
                    param.grad.copy_(grad)
                else:
                    param.grad = grad
            reducer.reduce(batches=5)
            everyone = [gradients(params, other, step) for other in range(ranks)]
            for param, *grads in zip(params, *everyone, strict=True):
                terms = torch.stack(grads).double() / (5 * ranks)
                eps = max(torch.finfo(dtype).eps for dtype in (param.dtype, wire or param.dtype))
                bound = (ranks + 2) / 2 * (eps * terms.abs().sum(0) + 2**-24)
                assert ((param.grad - terms.sum(0)).abs() <= bound).all(), (wire, views, backend, param.shape)
        assert_same_on_all_ranks([param.grad.clone() for param in params])


@on_ranks(2, 3)
def test_a_missing_gradient_is_zero_unless_it_is_missing_everywhere():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for views in False, True:
        first, nowhere, last = params = zeros(4, 4, 4)
        reducer = halfstep.GradReducer(params, bucket_cap_mb=1e-5, gradient_as_bucket_view=views)
        for param in params:  # what an earlier step leaves in the buckets must not come back
            param.grad = torch.ones(4)
        reducer.reduce()
        first.grad = torch.full((4,), 6.0) if rank == 0 else None
        last.grad = torch.full((4,), 12.0) if rank == 1 else None
        nowhere.grad = None
        reducer.reduce()
        assert_same(
            [first.grad, nowhere.grad, last.grad], [torch.ones(4) * 6 / ranks, None, torch.ones(4) * 12 / ranks]
        )


@on_ranks(2)
def test_an_fp16_wire_neither_overflows_in_the_sum_nor_underflows_in_the_division():
    (param,) = zeros(2)
    param.grad = torch.tensor([40000.0, 2.0**-22])
    halfstep.GradReducer([param], "fp16").reduce()
    assert param.grad.tolist() == [40000, 2.0**-22]


@pytest.mark.parametrize("cause", ["gradient", "loss", "sum"])
@on_ranks(2)
def test_an_overflow_anywhere_skips_the_step_everywhere(cause):
    scalers = [lambda: halfstep.build_scaler("dynamic", init_scale=4), lambda: torch.amp.GradScaler("cpu", 4.0)]
    for make_scaler, rule in itertools.product(scalers[: 1 if cause == "loss" else 2], [halfstep, torch.optim]):
        (param,) = params = zeros(3)
        optimizer, scaler, reducer = rule.AdamW(params, lr=0.5), make_scaler(), halfstep.GradReducer(params, "fp16")
        alone = math.inf if dist.get_rank() == 1 else 1.0
        factor, offset = {"gradient": (alone, 0), "loss": (1, alone), "sum": (25000, 0)}[cause]
        for loss, expected in (param.sum() * factor + offset, 0), (param.sum(), -0.5):
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            reducer.reduce()
            scaler.step(optimizer)
            scaler.update()
            assert param.tolist() == pytest.approx([expected] * 3)
            assert scaler.get_scale() == 2


@on_ranks(3)
def test_a_subgroup_reduces_alone():
    group, (param,) = dist.new_group([1, 2]), zeros(1)
    param.grad = torch.tensor([float(dist.get_rank())])
    reducer = halfstep.GradReducer([param], group=group)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="not in this reducer's process group"):
            reducer.reduce()
    else:
        reducer.reduce()
        assert param.grad.item() == 1.5


@on_ranks(2)
def test_ranks_with_different_parameters_get_an_error():
    params = zeros((2, 3), (3, 2))[:: 1 if dist.get_rank() else -1]
    with pytest.raises(RuntimeError, match="differs from rank 0's"):
        halfstep.GradReducer(params).reduce()


@on_ranks(2)
def test_a_thawed_parameter_and_a_cast_model_are_followed():
    model = torch.nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    reducer = halfstep.GradReducer(model.parameters())
    for change in lambda: None, model.requires_grad_, model.bfloat16:
        model.zero_grad()
        change()
        (model(torch.ones(1, dtype=model.weight.dtype)).sum() * dist.get_rank()).backward()
        reducer.reduce()
        assert all(param.grad.item() == 0.5 for param in model.parameters() if param.requires_grad)


@on_ranks(2)
def test_no_bucket_is_allocated_after_the_first_call():
    for wire, views in itertools.product(FLOATS, [False, True]):
        params = zeros(100_000, 100_000)
        reducer = halfstep.GradReducer(params, wire, 0.3, gradient_as_bucket_view=views, backend="fused")
        for param in params:
            param.grad = torch.ones_like(param)
        reducer.reduce()
        with profile(profile_memory=True) as recorded:
            reducer.reduce()
            torch.empty(1234, dtype=torch.uint8)  # proves that allocations are seen
        assert max(event.cpu_memory_usage for event in recorded.events()) == 1234


def test_without_a_process_group_it_divides_by_the_batches(backend, monkeypatch):
    param = backend.param([0.0, 0.0])
    param.grad = backend.tensor([2.0, 6.0])
    reducer = halfstep.GradReducer([param], torch.bfloat16, backend=backend.option)
    reducer.reduce(batches=2)
    assert param.grad.tolist() == [1, 3]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        reducer.reduce()


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs torch 2.10")
@pytest.mark.parametrize("views", [False, True])
def test_fp32_gradients_of_bf16_weights_keep_their_bits(views):
    (param,) = params = zeros(1, dtype=torch.bfloat16)
    param.grad_dtype = torch.float32
    param.grad = torch.tensor([1 + 2**-20])
    halfstep.GradReducer(params, gradient_as_bucket_view=views).reduce()
    assert param.grad.item() == 1 + 2**-20


def test_misuse_is_named():
    (param,) = params = zeros(2)
    for options, message in [
        ({"dtype": torch.int8}, "wire dtype"),
        ({"bucket_cap_mb": 0}, "bucket_cap_mb"),
        ({"backend": "fast"}, "backend"),
    ]:
        with pytest.raises(halfstep.ConfigError, match=message):
            halfstep.GradReducer(params, **options)
    with pytest.raises(ValueError, match="no parameters"):
        halfstep.GradReducer(iter([]))
    with pytest.raises(halfstep.ConfigError, match="batches"):
        halfstep.GradReducer(params).reduce(batches=0)
    param.grad = torch.ones(2).to_sparse()
    with pytest.raises(TypeError, match="'table' has a sparse"):
        halfstep.GradReducer([("table", param)]).reduce()
