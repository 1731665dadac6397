"""`second_moment="factored"`."""

import copy
import math

import pytest
import torch

import halfstep
from reference import Reference, assert_matches, noise, params_of, snapshot, take_steps

# Two bands of tiles with odd rows; two strips on the CPU; stacked experts; a convolution; and two that stay whole.
SHAPES = [(261, 33), (3, 2176), (3, 40, 36), (30, 16, 3, 3), (9, 7), (131,)]
LEAN = {"moments": "int4", "weights": "split4"}


def build(backend, name="AdamW", dtype=torch.float32, shapes=SHAPES, **options):
    params = [backend.param(noise(shape, seed), dtype) for seed, shape in enumerate(shapes)]
    options = {"lr": 0.01, "second_moment": "factored", **options}
    return getattr(halfstep, name)(params, backend=backend.option, **options)


def reference_for(optimizer, name="AdamW", **options):
    return Reference(name, params_of(optimizer), lr=0.01, second_moment="factored", **options)


def exported(optimizer, key):
    return [state[key].cpu() for state in optimizer.export_state_dict()["state"].values()]


@pytest.mark.parametrize("clip", [None, 50.0])
def test_it_matches_float64(clip, backend):
    optimizer = build(backend, max_grad_norm=clip)
    reference = reference_for(optimizer, max_grad_norm=clip)
    take_steps(optimizer, [1, 2, 3], reference, scale=clip and 0.5)
    assert_matches(optimizer, reference)
    state = optimizer.state[params_of(optimizer)[2]]
    assert "exp_avg_sq" not in state and state["exp_avg_sq_col"].shape == (3, 36) and optimizer.backend == backend.name


@pytest.mark.parametrize(("name", "options"), [("FairseqAdam", {}), ("JukeboxAdam", {"eps_inside_sqrt": True})])
@pytest.mark.parametrize("backend", ["cpu", "portable"], indirect=True)
def test_the_other_adams_match_float64(name, options, backend):
    options = {"eps": 1e-3, "weight_decay": 0.1, **options}
    optimizer = build(backend, name, shapes=SHAPES[:1], **options)
    reference = reference_for(optimizer, name, **options)
    take_steps(optimizer, [1, 2], reference)
    assert_matches(optimizer, reference)


def test_quiet_rows_and_columns_are_divided_by_the_floor(backend):
    shapes = [(17, 256), (16, 264), (3, 40, 36)]
    optimizer = build(backend, shapes=shapes)
    reference = reference_for(optimizer)
    for step in range(2):
        grads = [noise(shape, step) * noise((*shape[:-1], 1), 7).exp() * noise(shape[-1], 8).exp() for shape in shapes]
        for param, grad in zip(params_of(optimizer), grads, strict=True):
            param.grad = backend.tensor(grad)
        optimizer.step(), reference.step(grads)
    assert_matches(optimizer, reference)
    for state in reference.state:
        assert 0.1 < (state["v"] < torch.minimum(state["r"], state["c"]) / 2).double().mean() < 0.9


@pytest.mark.parametrize("moments", ["fp32", "int4"])
@pytest.mark.parametrize("spike", [0, (0, 0), (slice(None), 0)], ids=["row", "element", "column"])
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_clipped_spike_does_not_speed_up_the_rest_of_its_matrix(spike, moments, backend):
    sizes = {}
    for kind, own in ("full", "fp32"), ("factored", moments):
        options = {"second_moment": kind, "moments": own, "max_grad_norm": 1.0, "weight_decay": 0.0}
        optimizer = build(backend, shapes=[(32, 128)], **options)
        (param,), sizes[kind] = params_of(optimizer), 0.0
        for step in range(200):
            param.detach().zero_()
            param.grad = 3e-5 * noise(param.shape, step)
            if step == 100:
                param.grad[spike] *= 1e6
            optimizer.step()
            sizes[kind] += (step > 100) * param[1:, 1:].square().mean().sqrt().item()
    assert 0.7 < sizes["factored"] / sizes["full"] < 2


def test_a_first_moment_beside_the_floor_is_read_rightly_with_either_sign_of_its_scale(backend):
    """A step stores it over the floor. Loaded values, and older releases' codes, are not."""
    exact, stepped, loaded = (build(backend, shapes=[(16, 264)], moments=name) for name in ("fp32", "int8", "int8"))
    sizes = noise((16, 1), 7).exp() * noise(264, 8).exp()
    for step in range(3):
        if step == 2:
            loaded.load_state_dict(exact.state_dict())
            signs = [next(iter(o.state.values()))["exp_avg_block_scale"].sign().mean() for o in (stepped, loaded)]
            assert signs == [-1, 1]
        for optimizer in exact, stepped, loaded:
            params_of(optimizer)[0].grad = backend.tensor(noise(sizes.shape, step) * sizes)
            optimizer.step()
    expected, *others = (exported(optimizer, "exp_avg")[0] / sizes for optimizer in (exact, stepped, loaded))
    assert all((value - expected).norm() < 0.03 * expected.norm() for value in others)


def test_a_lone_gradient_steps_by_5_lr_at_most(backend):
    optimizer = build(backend, shapes=[(64, 64)], weight_decay=0.0)
    (param,) = params_of(optimizer)
    before, param.grad = param.detach().clone(), backend.tensor(torch.eye(64))
    optimizer.step()
    torch.testing.assert_close(before - param.detach(), 0.05 * param.grad, rtol=0, atol=3e-7)


def test_strides_change_nothing(backend):
    plain, strided = build(backend, shapes=SHAPES[2:4]), build(backend, shapes=SHAPES[2:4])
    for index, (left, right) in enumerate(zip(params_of(plain), params_of(strided), strict=True)):
        right.data = right.data.mT.contiguous().mT
        left.grad = backend.tensor(noise(left.shape, index))
        right.grad = left.grad.transpose(0, 1).contiguous().transpose(0, 1)
    plain.step(), strided.step()
    assert all(map(torch.equal, params_of(plain), params_of(strided)))


def test_huge_gradients_are_clipped_and_an_infinite_one_is_lost_alone(backend):
    clipped, unclipped = (build(backend, shapes=SHAPES[:1], max_grad_norm=clip) for clip in (1.0, None))
    reference, grad = reference_for(clipped, max_grad_norm=1.0), noise(SHAPES[0], 1)
    params_of(clipped)[0].grad = backend.tensor(1e30 * grad)
    clipped.step(), reference.step([1e30 * grad])
    assert_matches(clipped, reference)

    (param,), grad[7, 9] = params_of(unclipped), math.inf
    param.grad = backend.tensor(grad)
    unclipped.step()
    take_steps(unclipped, [2])
    assert (~param.isfinite()).nonzero().tolist() == [[7, 9]]


def test_a_skipped_step_changes_nothing_and_a_copy_goes_on_alike(backend):
    optimizer = build(backend, dtype=torch.bfloat16, max_grad_norm=1.0, **LEAN)
    take_steps(optimizer, [1])
    before, resumed = snapshot(optimizer), copy.deepcopy(optimizer)
    resumed.load_state_dict(optimizer.state_dict())
    params_of(optimizer)[0].grad[3, 3] = math.nan
    optimizer.step()
    assert snapshot(optimizer) == before
    take_steps(optimizer, [2]), take_steps(resumed, [2])
    assert snapshot(optimizer) == snapshot(resumed)


@pytest.mark.parametrize("mode", ["native", "release", "int8"])
def test_three_bytes_follow_float64_in_every_gradients_mode(mode, backend):
    optimizer = build(backend, dtype=torch.bfloat16, gradients=mode, max_grad_norm=1e6, **LEAN)
    params, reference = params_of(optimizer), reference_for(optimizer)
    starts = copy.deepcopy(reference.weights)
    for step in range(3):
        grads = [
            noise(p.shape, 10 * step + i, p.dtype) * torch.linspace(1, 4, p.shape[-1]).to(p.dtype)
            for i, p in enumerate(params)
        ]
        torch.autograd.backward(params, [grad.to(backend.device) for grad in grads])
        optimizer.step(), optimizer.zero_grad(), reference.step(grads)
    for param, expected, start in zip(params, reference.weights, starts, strict=True):
        assert (optimizer.full_precision(param).cpu() - expected).norm() < 0.15 * (expected - start).norm()
    for second, state in zip(exported(optimizer, "exp_avg_sq")[:4], reference.state, strict=False):
        assert (second - state["v"]).norm() < (1e-2 if mode == "int8" else 1e-6) * state["v"].norm()
    assert optimizer.backend == backend.name


@pytest.mark.parametrize("moments", ["fp32", "int4"])
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_full_moment_loads_as_factors_and_they_export_in_full(moments, backend):
    full, factored = (build(backend, second_moment=kind, moments=moments) for kind in ("full", "factored"))
    take_steps(full, [1, 2, 3])
    factored.load_state_dict(full.state_dict())
    for ours, whole in zip(exported(factored, "exp_avg_sq")[:4], exported(full, "exp_avg_sq"), strict=False):
        v = whole if whole.dim() == 3 else whole.flatten(1)
        expected = v.mean(-1, keepdim=True) * v.mean(-2, keepdim=True) / v.mean((-2, -1), keepdim=True)
        torch.testing.assert_close(ours, expected.view(whole.shape), rtol=1e-5, atol=0)
    for ours, theirs in zip(exported(factored, "exp_avg"), exported(full, "exp_avg"), strict=True):
        assert (ours - theirs).norm() <= (moments == "int4") * 0.2 * theirs.norm()

    theirs = torch.optim.AdamW([param.detach().clone() for param in params_of(factored)])
    theirs.load_state_dict(factored.export_state_dict())
    full.load_state_dict(factored.state_dict())
    assert [state["exp_avg_sq"].shape for state in theirs.state.values()] == SHAPES
    assert not any("exp_avg_sq_row" in state for state in full.state.values())


def test_bad_options_are_refused():
    params = [torch.ones(2, 2, requires_grad=True)]
    for options, message in (
        ({"second_moment": "factorised"}, "factored"),
        ({"second_moment": "factored", "amsgrad": True}, "amsgrad"),
    ):
        with pytest.raises(halfstep.ConfigError, match=message):
            halfstep.AdamW(params, **options)
        with pytest.raises(halfstep.ConfigError, match=message):
            halfstep.AdamW([{"params": params, **options}])
    with pytest.raises(halfstep.ConfigError, match="second_moment"):
        halfstep.LAMB(params, second_moment="factored")
    with pytest.raises(halfstep.ConfigError, match="second_moment"):
        halfstep.Lion([{"params": params, "second_moment": "factored"}])
