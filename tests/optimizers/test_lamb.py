"""LAMB against float64 on the tensors of apex's own tests, with the error measured against the update."""

import pytest
import torch

import halfstep
from reference import Reference, noise, take_steps

LAYERS = [(4096, 1024), (4096,), (4096, 2048), (32320, 1024), (1,)]
OPTIONS = [{"weight_decay": 0.0}, {"weight_decay": 0.01}, {"betas": (0.6, 0.9), "eps": 3e-6}]
TOLERANCE = 1e-3


def relative_error(shapes, options, backend, lr_error=0.0):
    params = [backend.param(noise(shape, index)) for index, shape in enumerate(shapes)]
    optimizer = halfstep.LAMB(params, lr=5e-3 * (1 + lr_error), backend=backend.option, **options)
    reference = Reference("LAMB", params, lr=5e-3, **options)
    take_steps(optimizer, range(1, 8), reference)
    return max(
        (param.detach().cpu() - expected).abs().max() / (expected - noise(param.shape, index)).abs().max()
        for index, (param, expected) in enumerate(zip(params, reference.weights, strict=True))
    )


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("shapes", [[(1,)], [(278_011,)]], ids=str)
def test_lamb_matches_float64(shapes, options, backend):
    assert relative_error(shapes, options, backend) < TOLERANCE


@pytest.mark.huge
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_lamb_matches_float64_on_46_million_weights(options, backend):
    assert relative_error(LAYERS, options, backend) < TOLERANCE


def test_the_bound_catches_an_error_of_one_percent_in_lr(backend):
    assert relative_error([(1000,)], {}, backend, lr_error=0.01) > 5 * TOLERANCE


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_lamb_on_16_bit_weights_is_as_accurate(dtype, backend):
    param = backend.param(noise(5000, 0), dtype)
    optimizer, reference = halfstep.LAMB([param], backend=backend.option), Reference("LAMB", [param])
    take_steps(optimizer, range(1, 8), reference)
    assert (optimizer.full_precision(param).cpu() - reference.weights[0]).abs().max() < 2e-6
