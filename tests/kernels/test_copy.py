"""The multi-tensor copy, cast and multiply, and the gradient meter."""

import itertools
import math

import pytest
import torch

from halfstep.ops.copy import TensorCopier
from halfstep.ops.meter import GradientMeter
from reference import noise

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize(("source_dtype", "dtype"), list(itertools.product(DTYPES, repeat=2)), ids=str)
def test_copies_are_exact_for_any_layout(source_dtype, dtype, backend):
    sources = [
        backend.tensor(noise(shape, 0), source_dtype) for shape in ((70_001,), (0,), (), (9, 31), (31, 9), (12,))
    ]
    sources[3], sources[5] = sources[3].t(), sources[5][1:]
    destinations = [backend.tensor(torch.zeros(source.shape), dtype) for source in sources]
    destinations[4] = backend.tensor(torch.zeros(9, 31), dtype).t()
    copier, found_inf = TensorCopier(backend.option), backend.tensor(0.0)
    for factor in 0.3, backend.tensor(3.0):
        copier(sources, destinations, factor, found_inf)
        for source, destination in zip(sources, destinations, strict=True):
            assert torch.equal(destination, (source.float() * factor).to(dtype))
    assert found_inf == 0


@pytest.mark.parametrize(("value", "factor"), [(math.nan, 1.0), (-math.inf, 0.0), (40000.0, 2.0)])
def test_what_is_not_finite_once_stored_is_flagged(value, factor, backend):
    source, found_inf = backend.tensor(torch.ones(1001)), backend.tensor(0.0)
    source[-1] = value
    TensorCopier(backend.option)([source], [backend.tensor(torch.zeros(1001), torch.float16)], factor, found_inf)
    assert found_inf == 1


def test_a_copier_follows_new_tensors_and_works_in_place(backend):
    copier = TensorCopier(backend.option)
    for size in 5, 5, 300:
        tensor = backend.tensor(torch.ones(size))
        copier([tensor], [tensor], 2.0)
        assert (tensor == 2).all()
    with pytest.raises(ValueError, match="300 elements"):
        copier([tensor], [backend.tensor(torch.ones(3))])


def test_the_meter_counts_missing_gradients_in_first_bad(backend):
    grads = [None, backend.tensor([3.0]), None, backend.tensor([4.0], torch.float16)]
    meter = GradientMeter(backend.option)
    result = meter(grads, 2.0, 1.25)
    assert (result.grad_norm, result.factor, result.first_bad, result.skipped) == (2.5, 0.25, -1, False)
    grads[3].fill_(math.nan)
    assert meter(grads).first_bad == 3
