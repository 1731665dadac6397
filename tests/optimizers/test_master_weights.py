"""MasterWeights makes any torch optimizer behave on 16-bit weights as it would on fp32 ones."""

import copy
import functools
import io
import math
import pickle

import pytest
import torch

import halfstep
from reference import snapshot

SHAPES = [(5, 7), (), (0,), (9,)]
DTYPES = [torch.float16, torch.bfloat16, torch.float16, torch.float32]
RULES = {
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.01, momentum=0.9, weight_decay=0.1),
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.01),
    "fused": lambda groups: torch.optim.AdamW(groups, lr=0.01, fused=True),
    "adagrad": lambda groups: torch.optim.Adagrad(groups, lr=0.01),
}
assert_same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
both_layouts = pytest.mark.parametrize("flat", [False, True], ids=["per_tensor", "flat"])


def make_params():
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape, dtype in zip(SHAPES, DTYPES, strict=True)]


def train(optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for param in optimizer.param_groups[0]["params"]:
            param.grad = torch.randn(param.shape).to(param)
        optimizer.step()


def sgd_on_one(dtype=torch.bfloat16, lr=1e-4, **options):
    param = torch.ones(1, dtype=dtype, requires_grad=True)
    param.grad = torch.ones_like(param)
    return param, halfstep.MasterWeights(torch.optim.SGD([param], lr=lr), **options)


@both_layouts
@pytest.mark.parametrize("rule", RULES)
def test_it_unscales_clips_and_skips_as_float64_would(rule, flat, backend):
    params = [backend.param(param) for param in make_params()]
    exact = [param.detach().cpu().double().requires_grad_() for param in params]
    optimizer = halfstep.MasterWeights(params, RULES[rule], flat=flat, max_grad_norm=2.0, backend=backend.option)
    reference = RULES["adamw" if rule == "fused" else rule](exact)
    for step in range(6):
        for param in params:
            param.grad = backend.tensor(torch.randn(param.shape) * 64 / 4**step, param.dtype)
        if step in (0, 3):
            params[0].grad[0, 0] = math.inf
        grads = [param.grad.clone() for param in params]
        optimizer.step(scale=16.0)
        assert_same([param.grad for param in params], grads)
        assert bool(optimizer.last_step.skipped) == (step in (0, 3))
        if step not in (0, 3):
            norm = torch.cat([grad.cpu().double().flatten() for grad in grads]).norm() / 16
            for wide, grad in zip(exact, grads, strict=True):
                wide.grad = grad.cpu().double() / 16 / max(1, norm / 2)
            reference.step()
    for param, wide in zip(params, exact, strict=True):
        torch.testing.assert_close(optimizer.full_precision(param).cpu().double(), wide, rtol=0, atol=1e-6)
        assert torch.equal(param, optimizer.full_precision(param).to(param.dtype))


def test_steps_too_small_for_the_weight_add_up():
    param, optimizer = sgd_on_one()
    for _ in range(1000):
        optimizer.step()
    assert optimizer.full_precision(param).item() == pytest.approx(0.9, abs=1e-4)


@both_layouts
def test_weights_edited_later_are_the_ones_trained(flat):
    param, optimizer = sgd_on_one(lr=0.25, flat=flat)
    optimizer.step()
    param.data.zero_()
    optimizer.step()
    assert param.item() == -0.25
    param.data = torch.full_like(param, 8)
    optimizer.step()
    assert param.item() == 7.75


@both_layouts
def test_a_weight_without_a_gradient_stays(flat):
    params = make_params()
    before = [param.detach().clone() for param in params]
    optimizer = halfstep.MasterWeights(params, RULES["sgd"], flat=flat)
    params[1].grad = torch.full_like(params[1], 50)
    optimizer.step()
    assert [torch.equal(*pair) for pair in zip(params, before, strict=True)] == [True, False, True, True]


@pytest.mark.parametrize("attached_to", ["wrapper", "inner"])
def test_a_scheduler_works_on_either_optimizer(attached_to):
    param, optimizer = sgd_on_one(lr=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer if attached_to == "wrapper" else optimizer.optimizer, 1, 0.5)
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    assert param.item() == 1 - 0.5 - 0.25 - 0.125


@both_layouts
def test_a_group_added_later_gets_masters_and_defaults(flat):
    _, optimizer = sgd_on_one(lr=2.0**-12, flat=flat)
    late = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    optimizer.add_param_group({"params": [late]})
    late.grad = torch.ones_like(late)
    optimizer.step()
    assert optimizer.full_precision(late).tolist() == [1 - 2.0**-12] * 2


def test_wrapping_keeps_the_state_so_far():
    param = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.ones_like(param)
    inner = torch.optim.SGD([param], lr=0.25, momentum=0.5)
    inner.step()
    halfstep.MasterWeights(inner).step()
    assert param.item() == 1 - 0.25 - 0.375


@both_layouts
@pytest.mark.parametrize("way", ["model_first", "optimizer_first", "deepcopy", "pickle"])
def test_it_continues_bit_for_bit(way, flat):
    params = make_params()
    optimizer = halfstep.MasterWeights(params, RULES["adamw"], flat=flat, max_grad_norm=1.0)
    train(optimizer, range(3))
    optimizer.param_groups[0]["lr"] = 0.003
    if way in ("deepcopy", "pickle"):
        resumed = copy.deepcopy(optimizer) if way == "deepcopy" else pickle.loads(pickle.dumps(optimizer))
    else:
        file, fresh = io.BytesIO(), make_params()
        torch.save(optimizer.state_dict(), file)
        resumed = halfstep.MasterWeights(fresh, RULES["adamw"], flat=flat, max_grad_norm=1.0)
        loads = [
            lambda: torch._foreach_copy_([param.data for param in fresh], [param.data for param in params]),
            lambda: resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True)),
        ]
        for load in loads if way == "model_first" else reversed(loads):
            load()
    train(optimizer, range(3, 6))
    train(resumed, range(3, 6))
    assert snapshot(resumed) == snapshot(optimizer)


def test_state_moves_from_torch_and_to_halfstep():
    params = make_params()
    wide = torch.optim.AdamW([param.detach().float().requires_grad_() for param in params])
    train(wide, range(2))
    optimizer = halfstep.MasterWeights(torch.optim.AdamW(params))
    optimizer.load_state_dict(wide.state_dict())
    assert_same(optimizer.state[params[0]]["exp_avg"], wide.state_dict()["state"][0]["exp_avg"])
    assert_same(optimizer.full_precision(params[0]), params[0].detach().float())
    train(optimizer, range(2))
    assert int(wide.state_dict()["state"][0]["step"]) == 2
    fused = halfstep.AdamW(params)
    fused.load_state_dict(optimizer.state_dict())
    assert_same(list(map(fused.full_precision, params)), list(map(optimizer.full_precision, params)))


def test_state_that_does_not_fit_is_refused():
    params = make_params()
    optimizer = halfstep.MasterWeights(params, RULES["adamw"])
    train(optimizer, range(1))
    before, saved = snapshot(optimizer), optimizer.state_dict()
    newer = {**saved, "param_groups": [{**saved["param_groups"][0], "master_weights_version": 2}]}
    for state, message in [
        (halfstep.MasterWeights(params, RULES["adamw"], flat=True).state_dict(), "`flat` different"),
        (halfstep.MasterWeights(params[::-1], RULES["adamw"]).state_dict(), "has shape"),
        (newer, "version 2"),
        ({"model": {}}, "param_groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
    assert snapshot(optimizer) == before


def test_backward_through_a_stepped_weight_is_an_error():
    param, optimizer = sgd_on_one()
    loss = (param * param).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_bytes_per_param_counts_masters_and_their_gradients():
    assert sgd_on_one()[1].bytes_per_param() == 2 + 2 + 4 + 4


def test_misuse_is_named():
    param = torch.ones(2, requires_grad=True)
    with pytest.raises(halfstep.ConfigError, match="either an optimizer"):
        halfstep.MasterWeights([param])
    with pytest.raises(halfstep.ConfigError, match="exactly the groups"):
        halfstep.MasterWeights([param], lambda _: torch.optim.SGD([param]), flat=True)
    with pytest.raises(halfstep.ConfigError, match="max_grad_norm"):
        halfstep.MasterWeights([param], RULES["sgd"], max_grad_norm=-1)
    with pytest.raises(halfstep.ConfigError, match="complex64"):
        halfstep.MasterWeights([torch.ones(1, dtype=torch.complex64, requires_grad=True)], RULES["sgd"])
    optimizer = halfstep.MasterWeights([("table", param)], RULES["sgd"])
    param.grad = torch.ones(2).to_sparse()
    with pytest.raises(TypeError, match=r"'table'.*sparse"):
        optimizer.step()
    param.grad, param.data = None, param.data.half()
    with pytest.raises(RuntimeError, match="Cast it first"):
        optimizer.step()
