"""Each rule's options against float64."""

import pytest
import torch

import halfstep
from reference import Reference, assert_matches, noise, take_steps


@pytest.mark.parametrize(("moments", "weights"), [("int8", "kahan"), ("fp16", "split8"), ("bf16", "master")])
def test_amsgrad_works_with_narrow_moments(moments, weights, backend):
    options = {"moments": moments, "weights": weights, "backend": backend.option}
    param = backend.param(noise((32, 256), 0), torch.bfloat16)
    optimizer = halfstep.AdamW([param], amsgrad=True, lr=0.05, betas=(0.9, 0.5), **options)
    reference = Reference("AdamW", [param], lr=0.05, betas=(0.9, 0.5), amsgrad=True)
    start = reference.weights[0].clone()
    take_steps(optimizer, range(1, 7), reference)
    error = (optimizer.full_precision(param).cpu() - reference.weights[0]).abs().sum()
    assert error < {"int8": 1e-2, "fp16": 1e-3, "bf16": 4e-3}[moments] * (reference.weights[0] - start).abs().sum()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"amsgrad": True, "maximize": True, "betas": (0.0, 0.5)}),
        ("AdamW", {"eps": 0.1, "max_grad_norm": 3.0}),
        ("FairseqAdam", {"eps": 0.1, "amsgrad": True, "betas": (0.9, 0.5), "weight_decay": 0.1}),
        ("JukeboxAdam", {"eps": 0.1, "weight_decay": 0.1}),
        ("JukeboxAdam", {"eps": 0.1, "weight_decay": 0.1, "bias_correction": False, "eps_inside_sqrt": True}),
        ("LAMB", {"weight_decay": 0.0}),
        ("LAMB", {"weight_decay": 0.0, "use_nvlamb": True, "max_grad_norm": None}),
        ("LAMB", {"weight_decay": 0.1, "adam_w_mode": False, "eps": 0.01}),
        ("LAMB", {"weight_decay": 0.1, "bias_correction": False, "grad_averaging": False}),
    ],
)
def test_options_match_float64(name, options, backend):
    params = [backend.param(values) for values in (noise((9, 37), 0), noise((), 1), torch.zeros(5))]
    optimizer = getattr(halfstep, name)(params, lr=0.02, backend=backend.option, **options)
    reference = Reference(name, params, lr=0.02, **options)
    take_steps(optimizer, range(1, 7), reference)
    assert_matches(optimizer, reference)


@pytest.mark.parametrize(("gradient", "name", "step"), [(1e-8, "FairseqAdam", 0.0307), (1e-8, "AdamW", 0.5)])
def test_the_adams_differ_in_where_eps_enters(gradient, name, step, backend):
    param = backend.param([0.0])
    optimizer = getattr(halfstep, name)([param], lr=1.0, backend=backend.option)
    param.grad = backend.tensor([gradient])
    optimizer.step()
    assert param.item() == pytest.approx(-step, rel=2e-3)
