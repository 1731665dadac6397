"""SGD against torch's, and Lion against its paper."""

import itertools

import pytest
import torch

import halfstep
from reference import Reference, assert_matches, noise, params_of, snapshot, take_steps

SHAPES = ((40, 131), (7,), (0, 4), ())
MOMENTA = [{}, {"momentum": 0.9}, {"momentum": 0.9, "dampening": 0.3}, {"momentum": 0.8, "nesterov": True}]


def weights():
    return [noise(shape, seed).requires_grad_() for seed, shape in enumerate(SHAPES)]


def assert_same_weights(ours, theirs):
    torch.testing.assert_close([p.cpu() for p in params_of(ours)], params_of(theirs), rtol=0, atol=1e-6)


def test_sgd_matches_torch_and_float64_for_every_option(backend):
    for momentum, decay, maximize in itertools.product([*MOMENTA, {"dampening": 0.5}], (0, 0.1), (False, True)):
        options = {"lr": 0.05, "weight_decay": decay, "maximize": maximize, **momentum}
        ours = halfstep.SGD(list(map(backend.param, weights())), backend=backend.option, **options)
        theirs, reference = torch.optim.SGD(weights(), **options), Reference("SGD", weights(), **options)
        take_steps(ours, range(4), reference)
        take_steps(theirs, range(4))
        assert_same_weights(ours, theirs)
        assert_matches(ours, reference)
        assert ours.backend == backend.name


def test_sgd_without_momentum_keeps_no_buffer():
    assert halfstep.SGD(weights()).bytes_per_param() == 8
    assert halfstep.SGD(weights(), momentum=0.9).bytes_per_param() == 12


def test_momentum_may_be_turned_on_and_off_as_in_torch(backend):
    ours = halfstep.SGD(list(map(backend.param, weights())), lr=0.05, dampening=0.5, backend=backend.option)
    theirs = torch.optim.SGD(weights(), lr=0.05, dampening=0.5)
    for seed, momentum in enumerate((0, 0, 0.9, 0.5, 0, 0.9)):
        for optimizer in ours, theirs:
            optimizer.param_groups[0]["momentum"] = momentum
            take_steps(optimizer, (seed,))
    assert_same_weights(ours, theirs)


def test_a_skipped_step_is_not_sgds_first(backend):
    options = {"lr": 0.05, "momentum": 0.9, "dampening": 0.5}
    ours = halfstep.SGD(list(map(backend.param, weights())), backend=backend.option, **options)
    reference = Reference("SGD", weights(), **options)
    take_steps(ours, (0,), scale=float("nan"))
    take_steps(ours, (1, 2), reference, scale=2.0)
    assert_matches(ours, reference)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("options", MOMENTA, ids=str)
def test_sgds_state_goes_to_torch_and_back(options, steps):
    unbroken, first = (torch.optim.SGD(weights(), lr=0.05, **options) for _ in range(2))
    take_steps(first, range(steps))
    second, third = halfstep.SGD(params_of(first)), torch.optim.SGD(params_of(first))
    second.load_state_dict(first.state_dict())
    second.prepare()
    take_steps(second, range(steps, 2 * steps))
    third.load_state_dict(second.export_state_dict())
    take_steps(third, range(2 * steps, 6))
    take_steps(unbroken, range(6))
    assert_same_weights(third, unbroken)


def test_old_torch_state_with_a_buffer_of_none_loads():
    ours, theirs = (cls(weights(), lr=0.05, momentum=0.9, dampening=0.5) for cls in (halfstep.SGD, torch.optim.SGD))
    ours.load_state_dict({**theirs.state_dict(), "state": {0: {"momentum_buffer": None}}})
    for optimizer in ours, theirs:
        take_steps(optimizer, (1, 2))
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("adam", [torch.optim.AdamW, halfstep.AdamW])
def test_sgd_refuses_adams_state(adam):
    other, ours = adam(weights()), halfstep.SGD(weights(), momentum=0.9)
    for optimizer in other, ours:
        take_steps(optimizer, (1,))
    before = snapshot(ours)
    with pytest.raises(ValueError, match=r"another optimizer: it has 'exp_avg', where.*'momentum_buffer'"):
        ours.load_state_dict(other.state_dict())
    assert snapshot(ours) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"momentum": -0.1}, "momentum must be"),
        ({"nesterov": True}, "nesterov=True needs"),
        ({"nesterov": True, "momentum": 0.9, "dampening": 0.1}, "nesterov=True needs"),
        ({"dampening": "some"}, "dampening must be a number"),
    ],
)
def test_sgd_refuses_bad_options_in_any_group(options, message):
    for params, given in (weights(), options), ([{"params": weights(), **options}], {}):
        with pytest.raises(halfstep.ConfigError, match=message):
            halfstep.SGD(params, **given)


def test_lion_follows_its_paper(backend):
    options = {"lr": 0.1, "betas": (0.8, 0.95), "weight_decay": 0.3}
    ours = halfstep.Lion(list(map(backend.param, weights())), backend=backend.option, **options)
    reference = Reference("Lion", weights(), **options)
    take_steps(ours, range(5), reference)
    assert_matches(ours, reference)
    assert ours.backend == backend.name


def test_lion_loads_state_without_a_step_count():
    """Other libraries' Lions keep none."""
    first = halfstep.Lion(weights(), lr=0.1)
    take_steps(first, (1, 2))
    second, exported = halfstep.Lion([p.detach().clone() for p in params_of(first)]), first.export_state_dict()
    assert list(exported["state"][0]) == ["exp_avg"]
    second.load_state_dict(exported)
    for optimizer in first, second:
        take_steps(optimizer, (3,))
    assert_same_weights(first, second)


@pytest.mark.parametrize("moments", ["int8", "int4"])
def test_coarse_momentum_is_unbiased_and_comes_to_rest(moments):
    """Beside a gradient that is a hundred times larger, and so sets the block's scale."""
    grad = torch.full((64, 128), 0.01)
    grad[:, 0], grad[:, 1] = 1, 0
    for cls, options in (halfstep.SGD, {"momentum": 0.9}), (halfstep.Lion, {"betas": (0.9, 0.9)}):
        ours, exact = (cls([torch.zeros(64, 128)], lr=0.01, moments=name, **options) for name in (moments, "fp32"))
        for optimizer in ours, exact:
            (param,) = params_of(optimizer)
            for size in [1] * 100 + [0] * 100 * (cls is halfstep.SGD):
                param.grad = grad * size
                optimizer.step()
        (moved,), (expected,) = params_of(ours), params_of(exact)
        assert moved[:, 2:].mean().item() == pytest.approx(expected[:, 2:].mean().item(), rel=0.02)
        assert not moved[:, 1].any()
        if cls is halfstep.SGD:
            assert ours.export_state_dict()["state"][0]["momentum_buffer"].abs().max() < 1e-3
