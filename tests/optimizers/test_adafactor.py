"""Adafactor against Hugging Face's."""

import copy

import pytest
import torch

import halfstep
from reference import noise, params_of, take_steps

# A matrix, a stack, convolutions of 3 x 3 and 1 x 1, a narrow one, a vector and a scalar.
SHAPES = [(261, 33), (2, 20, 36), (40, 30, 3, 3), (5, 4, 1, 1), (6, 100, 3), (131,), ()]
MANUAL = {"lr": 0.01, "relative_step": False}
OPTIONS = [
    {},
    {"warmup_init": True, "weight_decay": 0.5, "eps": (0.1, 3.0)},
    {**MANUAL, "scale_parameter": False, "clip_threshold": 0.3, "decay_rate": -1.3},
    {**MANUAL, "beta1": 0.8, "weight_decay": 0.1, "clip_threshold": 2.0},
]


def pair(backend, **options):
    transformers = pytest.importorskip("transformers.optimization")
    values = [noise(shape, seed) for seed, shape in enumerate(SHAPES)]
    ours = halfstep.Adafactor([backend.param(value) for value in values], backend=backend.option, **options)
    return ours, transformers.Adafactor([value.clone() for value in values], **options)


def assert_same_steps(ours, theirs, seeds):
    for seed in seeds:
        starts = [param.clone() for param in params_of(theirs)]
        take_steps(ours, [seed]), take_steps(theirs, [seed])
        for mine, expected, start in zip(params_of(ours), params_of(theirs), starts, strict=True):
            bound = 5e-7 * start.abs().max() + 1e-5 * (expected - start).abs().max()
            assert (mine.detach().cpu() - expected).abs().max() <= bound, mine.shape


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_matches_transformers(options, backend):
    ours, theirs = pair(backend, **options)
    assert_same_steps(ours, theirs, [1, 2, 3])
    assert ours.backend == backend.name


@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[3]], ids=str)
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_it_loads_their_state_and_exports_to_them(options, backend):
    (ours, theirs), (_, heir) = pair(backend, **options), pair(backend, **options)
    ours = halfstep.Adafactor(params_of(ours), lr=1.0, relative_step=False, backend="fused")
    take_steps(theirs, [1, 2])
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    for mine, other in zip(params_of(ours), params_of(theirs), strict=True):
        mine.data.copy_(other)
    assert_same_steps(ours, theirs, [3])

    exported = ours.export_state_dict()
    assert exported["state"][0].keys() == theirs.state_dict()["state"][0].keys()
    heir.load_state_dict(exported)
    for mine, other in zip(params_of(ours), params_of(heir), strict=True):
        other.copy_(mine.detach())
    assert_same_steps(ours, heir, [4])


@pytest.mark.parametrize("mode", ["release", "int8"])
def test_bf16_with_four_low_bits_follows_fp32(mode, backend):
    values = [0.05 * noise(shape, seed).bfloat16() for seed, shape in enumerate([(130, 33), *SHAPES[1:3]])]
    options = {**MANUAL, "scale_parameter": False, "max_grad_norm": 1e6}
    exact = halfstep.Adafactor([value.double() for value in values], backend="portable", **options)
    params = [backend.param(value) for value in values]
    ours = halfstep.Adafactor(params, weights="split4", gradients=mode, backend=backend.option, **options)
    for step in range(3):
        grads = [noise(value.shape, 10 * step + index, torch.bfloat16) for index, value in enumerate(values)]
        torch.autograd.backward(params, [grad.to(backend.device) for grad in grads])
        for param, grad in zip(params_of(exact), grads, strict=True):
            param.grad = grad.double()
        ours.step(), exact.step()
    for param, expected, start in zip(params, params_of(exact), values, strict=True):
        assert (ours.full_precision(param).cpu() - expected).norm() < 0.02 * (expected - start).norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0.1}, "relative_step"),
        ({"relative_step": False}, "needs an lr"),
        ({**MANUAL, "warmup_init": True}, "warmup_init"),
        ({"eps": 1e-8}, "eps must be 2 numbers"),
        ({"decay_rate": 0.8}, "decay_rate"),
        ({"clip_threshold": 0}, "clip_threshold"),
        ({"beta1": 1.0}, "beta1"),
    ],
    ids=str,
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(halfstep.ConfigError, match=message):
        halfstep.Adafactor([torch.ones(2, requires_grad=True)], **options)


def test_its_config_follows_the_runs_lr_unless_it_chooses_its_own():
    for relative_step, lr in (False, 0.1), (True, None):
        built = halfstep.build_optimizer("adafactor", [torch.ones(2)], lr=0.1, relative_step=relative_step)
        assert built.param_groups[0]["lr"] == lr
