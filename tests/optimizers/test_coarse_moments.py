"""Moments of 8 and 4 bits, of which the first is relative to the root of the second."""

import math
import warnings

import pytest
import torch

import halfstep
from halfstep.ops import errors as kernel_errors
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


def storable(root):
    """Each root, or the least that four bits can hold beside its block's largest."""
    blocks = root.reshape(len(root) if root.dim() > 1 else 1, -1).split(128, dim=1)
    return torch.cat([block.maximum(block.amax(1, keepdim=True) / 15**2) for block in blocks], 1).view(root.shape)


def moments_of(optimizer):
    """For each parameter, the ratio of the first moment to the root of the second, and that root."""
    states = optimizer.export_state_dict()["state"].values()
    pairs = [(state["exp_avg"].cpu().double(), state["exp_avg_sq"].cpu().double().sqrt()) for state in states]
    return [value for first, root in pairs for value in (first / storable(root), root)]


def test_int4_holds_every_element_within_one_code(backend):
    optimizer = build(backend, "int4")
    reference = Reference("AdamW", params_of(optimizer), lr=0.01)
    take_steps(optimizer, [1], reference)
    pairs = [(state["m"], state["v"].sqrt()) for state in reference.state]
    exact = [value for first, root in pairs for value in (first / storable(root), root)]
    spacings = [lambda ratio: 7 * ratio, lambda root: 15 * root.sqrt()] * len(SHAPES)
    for held, value, code_of in zip(moments_of(optimizer), exact, spacings, strict=True):
        rows = [t.reshape(len(t) if t.dim() > 1 else 1, -1) for t in (held, value)]
        for ours, theirs in zip(*(t.split(128, dim=1) for t in rows), strict=True):
            codes = [code_of(t / theirs.abs().amax(1, keepdim=True)) for t in (ours, theirs)]
            assert (codes[0] - codes[0].round()).abs().max() < 5e-3 and (codes[0] - codes[1]).abs().max() < 1.005
    for param in params_of(optimizer):
        rows = len(param) if param.dim() > 1 else 1
        assert optimizer.state[param]["exp_avg"].nbytes == rows * math.ceil(param.numel() / rows / 2)
    assert optimizer.backend == backend.name


@pytest.mark.parametrize("other", MOMENTS)
@pytest.mark.parametrize("how", ["loaded", "switched"])
@pytest.mark.parametrize("backend", ["cpu", ON_GPU], indirect=True)
def test_int4_converts_to_and_from_every_format(other, how, backend):
    # As a share of the largest value: half the gap between the root's two highest codes, or a ratio's two roundings.
    errors = {"fp32": 1e-6, "bf16": 2**-7, "fp16": 2**-10, "int8": 1 / 250, "int4": 1 / 13}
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
    assert largest["fp32"] < 2 and largest["int8"] < 4 and largest["int4"] < 4, largest


@long_runs
@pytest.mark.parametrize("amsgrad", [False, True])
def test_quiet_elements_drift_hardly_farther_than_in_fp32(amsgrad, backend):
    factors = [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6]
    _, ways = walk(backend, with_outliers(factors), 600, mean=0.0, amsgrad=amsgrad)
    drift = {key: way.view(len(factors), 8, 128)[..., 1:].square().mean((1, 2)).sqrt() for key, way in ways.items()}
    for moments in "int8", "int4":
        ratios = drift[moments] / drift["fp32"]
        assert ratios[0] < 1.2 and ratios.max() < 1.3, ratios


@long_runs
def test_elements_whose_gradient_stops_come_to_rest_beside_loud_ones(backend):
    travel = {}
    for moments in "fp32", "int8", "int4":
        param = backend.param(torch.zeros(32, 128))
        optimizer = halfstep.AdamW([param], lr=1.0, weight_decay=0, moments=moments, backend=backend.option)
        for step in range(200):
            param.grad = backend.tensor(noise(param.shape, step))
            param.grad[:, :64] *= 3e-4 * (step < 5)
            optimizer.step()
        travel[moments] = param[:, :64].abs().max()
    assert travel["int8"] < 1.1 * travel["fp32"] and travel["int4"] < 1.5 * travel["fp32"]


def adam_with(first):
    """Adam as a downstream project would write it, with the second moment first."""

    def delta(h, step, weight, grad, moments):
        moments[:] = 0.999 * moments[0] + 0.001 * grad * grad, 0.9 * moments[1] + 0.1 * grad
        return -h.lr * moments[1] / (1 - 0.9**step) / (moments[0] / (1 - 0.999**step)).sqrt()

    class Downstream(halfstep.FusedOptimizer):
        RULE = halfstep.Rule((halfstep.Moment("v", squared=True), first), (), delta)

        def rule(self, group):
            return self.RULE

    return Downstream([torch.zeros(32, 128)], {"lr": 1.0}, moments="int4", backend="portable")


def test_a_downstream_rule_gets_relative_moments_or_a_warning(monkeypatch):
    monkeypatch.setattr(kernel_errors, "_warned", set())
    with pytest.warns(RuntimeWarning, match="Moment\\('m', relative_to='v'\\)"):
        adam_with(halfstep.Moment("m"))
    with pytest.raises(halfstep.ConfigError, match="cannot be relative to 'w'"):
        adam_with(halfstep.Moment("m", relative_to="w"))
    monkeypatch.setattr(kernel_errors, "_warned", set())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer = adam_with(halfstep.Moment("m", relative_to="v"))
        (param,) = params_of(optimizer)
        for step in range(30):
            param.zero_().grad = noise(param.shape, step) * torch.logspace(-2, 0, 128)
            optimizer.step()
            assert param.abs().max() < 2
