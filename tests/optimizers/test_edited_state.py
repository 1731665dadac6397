"""Users and libraries lend, clear, cast and replace what is in `optimizer.state`."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch

import halfstep
from halfstep.ops.step.plan import Plan
from reference import Reference, assert_matches, noise, params_of, snapshot, take_steps

KEYS = "exp_avg", "exp_avg_sq"
scaled_moments = pytest.mark.parametrize("moments", ["fp16", "int8", "int4"])


def trained(moments, **options):
    optimizer = halfstep.AdamW([noise((33, 131), 0).requires_grad_()], moments=moments, backend="fused", **options)
    take_steps(optimizer, [1, 2])
    return optimizer, optimizer.state[params_of(optimizer)[0]]


def reloaded(optimizer, moments):
    fresh = halfstep.AdamW(copy.deepcopy(params_of(optimizer)), moments=moments, backend="fused")
    fresh.load_state_dict(optimizer.state_dict())
    return fresh


def exported(optimizer):
    return [optimizer.export_state_dict()["state"][0][key] for key in KEYS]


def test_lent_moments_are_updated_in_place(backend):
    """As a sampled softmax does, with some rows of its own tables at each step."""
    results = []
    for make in torch.optim.AdamW, lambda params: halfstep.AdamW(params, backend=backend.option):
        tables = [noise((12, 16), 0), torch.zeros(12, 16), torch.zeros(12, 16)]
        optimizer = make([backend.param([0.0])])
        for count in range(4):
            rows = noise((12,), count).argsort()[:6]
            param, first, second = lent = [backend.tensor(table[rows]) for table in tables]
            optimizer.state.clear()
            optimizer.param_groups[0]["params"][0] = param
            optimizer.state[param].update(step=torch.tensor(float(count)), exp_avg=first, exp_avg_sq=second)
            param.grad = backend.tensor(noise(param.shape, count))
            optimizer.step()
            for table, values in zip(tables, lent, strict=True):
                table[rows] = values.cpu()
        results.append(tables)
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("mode", ["native", "int8", "release"])
def test_cleared_state_is_freed_and_starts_again(mode, backend):
    param = backend.param(noise((33, 131), 0), torch.bfloat16)
    options = {"moments": "int4", "ema_decay": 0.9, "max_grad_norm": 1.0, "gradients": mode}
    optimizer = halfstep.AdamW([param], backend=backend.option, **options)
    take_steps(optimizer, [1, 2])
    held = [weakref.ref(tensor.untyped_storage()) for tensor in optimizer.state[param].values()]
    exact = optimizer.full_precision(param)
    optimizer.state.clear()
    assert torch.equal(optimizer.full_precision(param), exact)
    halfstep.free_low_bits([param])
    gc.collect()
    assert not any(storage() for storage in held)
    take_steps(optimizer, [3])
    assert optimizer.state[param]["step"] == 1 and len(optimizer.state[param]) == len(held)


@pytest.mark.parametrize("restart", ["reset_moments", "cleared state", "new optimizer", "new released optimizer"])
def test_rounding_draws_fresh_bits_after_a_restart(restart):
    """With the same bits each time, most weights would never move and a few would run away."""
    param, optimizer = torch.ones(16, 128, dtype=torch.bfloat16, requires_grad=True), None
    mode = "release" if "released" in restart else "native"
    for step in range(200):
        if optimizer is None or (step % 4 == 0 and restart.startswith("new")):
            optimizer = halfstep.AdamW([param], 1e-4, weight_decay=0, weights="native", gradients=mode, backend="fused")
        elif step % 4 == 0:
            optimizer.reset_moments() if restart == "reset_moments" else optimizer.state.clear()
        param.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    # Each of 200 steps moves a weight by 2^-8 with a chance of 2.56%.
    assert param.float().mean().item() == pytest.approx(0.98, abs=1e-3) and param.float().std() < 1.1 * 0.0087


def test_a_run_that_restarts_its_moments_resumes_exactly():
    unbroken, _ = trained("int8")
    unbroken.reset_moments()
    take_steps(unbroken, [3])
    resumed = reloaded(unbroken, "int8")
    for optimizer in unbroken, resumed:
        optimizer.reset_moments()
        take_steps(optimizer, [4, 5])
    assert snapshot(resumed) == snapshot(unbroken)


@scaled_moments
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("replacement", ["values", "cast codes"])
def test_floats_in_place_of_codes_are_refused(moments, dtype, replacement):
    optimizer, state = trained(moments)
    dtype = torch.bfloat16 if dtype == state["exp_avg"].dtype else dtype
    state["exp_avg"] = (exported(optimizer)[0] if replacement == "values" else state["exp_avg"]).to(dtype)
    weight = params_of(optimizer)[0].clone()
    for use in optimizer.step, optimizer.state_dict, optimizer.export_state_dict:
        with pytest.raises(ValueError, match=rf"parameter 0.*'exp_avg' as {dtype}.*set_moment"):
            use()
    assert torch.equal(params_of(optimizer)[0], weight)


@scaled_moments
def test_plain_moments_without_scales_are_converted(moments):
    optimizer, state = trained(moments)
    plain = optimizer.export_state_dict()["state"][0]
    state.clear()
    state.update(plain)
    for key, value in zip(KEYS, exported(optimizer), strict=True):
        assert (value - plain[key]).norm() <= (2e-3 if moments == "fp16" else 1e-5) * plain[key].norm()


@scaled_moments
def test_codes_that_are_zeroed_in_place_stand_for_zeros(moments):
    optimizer, state = trained(moments)
    expected = exported(optimizer)[0]
    state["exp_avg"][3] = expected[3] = 0
    assert torch.equal(exported(optimizer)[0], expected)


@pytest.mark.parametrize("saved_as", [torch.contiguous_format, torch.channels_last], ids=str)
def test_channels_last_state_lies_as_its_weight_does(saved_as, backend):
    """Release 0.1 kept all state contiguous."""

    def build(layout):
        param = noise((4, 6, 3, 5), 0).to(backend.device, memory_format=layout).requires_grad_()
        return halfstep.AdamW([param], backend=backend.option), param

    (first, old), (second, new) = build(saved_as), build(torch.channels_last)
    reference = Reference("AdamW", [old])
    take_steps(first, [1, 2], reference)
    new.data.copy_(old)
    second.load_state_dict(first.state_dict())
    for layout in torch.channels_last, torch.contiguous_format:
        new.grad = noise(new.shape, 3).to(backend.device, memory_format=layout)
        second.step()
        reference.step([new.grad])
        assert_matches(second, reference)
    for optimizer, param in (first, old), (second, new):
        assert [optimizer.state[param][key].stride() for key in KEYS] == [param.stride()] * 2


@pytest.mark.parametrize("mode", ["native", "int8", "release"])
def test_a_changing_set_of_gradients_binds_no_slot_twice(mode, backend):
    params = [backend.param(noise((5,), seed)) for seed in range(12)]
    optimizer = halfstep.AdamW(params, max_grad_norm=1.0, gradients=mode, backend=backend.option)
    with mock.patch.object(Plan, "bind", autospec=True, side_effect=Plan.bind) as bind:
        for step in range(12):
            sum(param.sum() for index, param in enumerate(params) if noise((12,), step)[index] > 0).backward()
            optimizer.step()
            optimizer.zero_grad()
    bound = [(id(call.args[0]), call.args[1].index) for call in bind.call_args_list if call.args[0].count == 12]
    assert len(set(bound)) == len(bound) == (24 if mode == "int8" else 12)
