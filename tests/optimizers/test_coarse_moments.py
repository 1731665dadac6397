"""`moments="int4"`, and the bound on the steps that 8-bit and 4-bit moments take."""

import itertools
import math

import pytest
import torch

import halfstep
from marks import ON_GPU
from reference import Reference, noise, params_of, snapshot, take_steps

MOMENTS = ["fp32", "bf16", "fp16", "int8", "int4"]
# Odd rows, a row that ends in one element, rows of several dimensions, and a long odd vector.
SHAPES = [(125, 33), (33, 129), (31, 3, 5, 9), (32771,)]
# For runs of hundreds of steps.
long_runs = pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("portable", marks=pytest.mark.integration), ON_GPU], indirect=True
)


def build(backend, moments, shapes=SHAPES, **options):
    params = [backend.param(noise(shape, seed)) for seed, shape in enumerate(shapes)]
    return halfstep.AdamW(params, lr=0.01, moments=moments, backend=backend.option, **options)


def moments_of(optimizer):
    """The first moments and the roots of the second."""
    states = optimizer.export_state_dict()["state"].values()
    return [value.cpu().double() for state in states for value in (state["exp_avg"], state["exp_avg_sq"].sqrt())]


def test_int4_holds_every_element_within_one_code(backend):
    optimizer = build(backend, "int4")
    reference = Reference("AdamW", params_of(optimizer), lr=0.01)
    take_steps(optimizer, [1], reference)
    exact = [value for state in reference.state for value in (state["m"], state["v"].sqrt())]
    for held, value, top in zip(moments_of(optimizer), exact, itertools.cycle([7, 15])):
        rows = [t.reshape(len(t) if t.dim() > 1 else 1, -1) for t in (held, value)]
        for ours, theirs in zip(*(t.split(128, dim=1) for t in rows), strict=True):
            codes = [t.sign() * top * (t.abs() / theirs.abs().amax(1, keepdim=True)).sqrt() for t in (ours, theirs)]
            assert (codes[0] - codes[0].round()).abs().max() < 1e-3 and (codes[0] - codes[1]).abs().max() < 1.001
    for param in params_of(optimizer):
        rows = len(param) if param.dim() > 1 else 1
        assert optimizer.state[param]["exp_avg"].nbytes == rows * math.ceil(param.numel() / rows / 2)
    assert optimizer.backend == backend.name


@pytest.mark.parametrize("other", MOMENTS)
@pytest.mark.parametrize("how", ["loaded", "switched"])
@pytest.mark.parametrize("backend", ["cpu", ON_GPU], indirect=True)
def test_int4_converts_to_and_from_every_format(other, how, backend):
    # As a share of the largest value: half the gap between the two highest codes of the first moment.
    errors = {"fp32": 1e-6, "bf16": 2**-8, "fp16": 2**-11, "int8": 1 / 127, "int4": 1 / 7}
    for old, new in ("int4", other), (other, "int4"):
        source = build(backend, old)
        take_steps(source, [1, 2])
        before, target = moments_of(source), build(backend, new) if how == "loaded" else source
        if how == "loaded":
            target.load_state_dict(source.state_dict())
        else:
            target.param_groups[0]["moments"] = new
        for value, expected in zip(moments_of(target), before, strict=True):
            assert (value - expected).abs().max() <= (old != new) * errors[new] * expected.abs().max()
        fresh = build(backend, new)
        fresh.prepare()
        take_steps(target, [3])
        sizes = [{key: (dtype, len(data)) for key, (dtype, data) in snapshot(o).items()} for o in (target, fresh)]
        assert sizes[0] == sizes[1]


def test_torch_continues_from_exported_int4_moments(backend):
    ours = build(backend, "int4", SHAPES[:3])
    take_steps(ours, [1, 2])
    theirs = torch.optim.AdamW([param.detach().clone() for param in params_of(ours)])
    theirs.load_state_dict(ours.export_state_dict())
    for optimizer in ours, theirs:
        take_steps(optimizer, [3])
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=0, atol=1e-6)


def walk(backend, sizes, steps, mean, **options):
    """For each format, the largest step and the whole way, in units of lr."""
    params = {moments: backend.tensor(torch.zeros(sizes.shape)) for moments in ("fp32", "int8", "int4")}
    groups = [{"params": [param], "moments": moments} for moments, param in params.items()]
    optimizer = halfstep.AdamW(groups, lr=1.0, weight_decay=0, backend=backend.option, **options)
    largest, ways = dict.fromkeys(params, 0.0), dict.fromkeys(params, 0.0)
    for step in range(steps):
        grad = backend.tensor((noise(sizes.shape, step + 1) + mean) * sizes)
        for param in params.values():
            param.zero_().grad = grad
        optimizer.step()
        for moments, param in params.items():
            largest[moments], ways[moments] = max(largest[moments], float(param.abs().max())), ways[moments] + param
    return largest, ways


def with_outliers(factors):
    sizes = torch.ones(len(factors), 8, 128)
    sizes[:, :, 0] = torch.tensor(factors).unsqueeze(1)
    return sizes.flatten(0, 1)


@pytest.mark.parametrize("options", [{}, {"betas": (0.9, 0.95)}, {"amsgrad": True}], ids=str)
def test_no_step_exceeds_5_lr(options, backend):
    steps = 300 if backend.name == "cpu" else 40
    largest, _ = walk(backend, (2.5 * noise((32, 128), 0)).exp(), steps, mean=0.5, **options)
    assert largest["fp32"] < 2 and 4 < largest["int8"] <= 5 and 4 < largest["int4"] <= 5


@long_runs
@pytest.mark.parametrize("amsgrad", [False, True])
def test_quiet_elements_drift_at_most_a_few_times_as_far_as_in_fp32(amsgrad, backend):
    factors = [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6]
    _, ways = walk(backend, with_outliers(factors), 600, mean=0.0, amsgrad=amsgrad)
    drift = {key: way.view(len(factors), 8, 128)[..., 1:].square().mean((1, 2)).sqrt() for key, way in ways.items()}
    for moments in "int8", "int4":
        ratios = drift[moments] / drift["fp32"]
        assert ratios[0] < 1.2 and ratios.max() < (6 if amsgrad else 4), ratios


@long_runs
@pytest.mark.parametrize("beta2", [0.9, 0.95])
def test_what_a_step_held_back_is_used_up(beta2, backend):
    """While the second moment fades, each step may spend less of it."""
    param = backend.param(torch.zeros(32, 128))
    optimizer = halfstep.AdamW([param], lr=1.0, betas=(0.9, beta2), moments="int8", eps=0.0, backend=backend.option)
    first, second = torch.full_like(param, 30.0), torch.ones_like(param)
    optimizer.state[param] = {"step": torch.tensor(1000.0), "exp_avg": first, "exp_avg_sq": second}
    optimizer.param_groups[0]["weight_decay"], param.grad = 0.0, torch.zeros_like(param)
    for _ in range(200):
        param.data.zero_()
        optimizer.step()
    assert param.abs().max() < 0.1
