"""SGD, Lion and Muon with every `gradients` mode, a scaler, the moving average and a resume, all at once."""

import copy
import math

import pytest
import torch

import halfstep
from halfstep.optimizers.gradients import hooks
from reference import Reference, noise, params_of, snapshot

SHAPES = ((40, 131), (32, 128), (40, 131), (9,))
RULES = {"SGD": {"momentum": 0.9}, "Lion": {}, "Muon": {"adjust_lr_fn": "match_rms_adamw"}}
# The mode, the formats, and the error that they may leave, as a share of the distance travelled.
SETTINGS = {
    "native": ({"moments": "int4", "weights": "split8"}, 0.25),
    "fp32": ({}, 1e-4),
    "int8": ({"moments": "fp16", "weights": "master"}, 0.03),
    "release": ({"moments": "int8", "weights": "split8"}, 0.03),
}


def build(name, gradients, backend, weights=None):
    weights = weights or [noise(shape, seed) for seed, shape in enumerate(SHAPES)]
    options = {**RULES[name], **SETTINGS[gradients][0], **({"matmul_dtype": "fp32"} if name == "Muon" else {})}
    params = [backend.param(weight, torch.bfloat16) for weight in weights]
    return getattr(halfstep, name)(
        params, lr=0.02, gradients=gradients, ema_decay=0.5, backend=backend.option, **options
    )


def step(optimizer, seed, size=1.0):
    scaler, params = halfstep.build_scaler("static", init_scale=8.0), params_of(optimizer)
    grads = [size * noise(p.shape, 100 * seed + i, p.dtype).to(p.device) for i, p in enumerate(params)]
    scaler.scale(sum((p.float() * g).sum() for p, g in zip(params, grads, strict=True))).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return grads


def flat(tensors):
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


@pytest.mark.parametrize("gradients", SETTINGS)
@pytest.mark.parametrize(
    "name", ["Muon", *(pytest.param(name, marks=pytest.mark.integration) for name in ("SGD", "Lion"))]
)
def test_it_follows_float64_skips_and_resumes(name, gradients, backend, monkeypatch):
    if gradients == "fp32" and not hasattr(torch.Tensor, "grad_dtype"):
        pytest.skip("needs torch 2.10")
    monkeypatch.setattr(hooks, "_SMALLEST_BUCKET", 1)
    optimizer = build(name, gradients, backend)
    params = params_of(optimizer)
    reference = Reference(name, params, lr=0.02, **RULES[name])
    start = average = flat(params)
    for seed in range(3):
        reference.step(step(optimizer, seed))
        decay = (seed + 1) / (seed + 10) if seed else 0  # it is still warming up
        average = average.lerp(flat(reference.weights), 1 - decay)
    for averaged, expected in (False, flat(reference.weights)), (True, average):
        error = (flat(optimizer.full_precision(param, averaged) for param in params) - expected).abs().sum()
        assert error < (SETTINGS[gradients][1] + 1e-3 * averaged) * (expected - start).abs().sum()

    before = snapshot(optimizer)
    step(optimizer, 3, size=math.inf)
    assert optimizer.last_step.skipped and snapshot(optimizer) == before

    resumed = build(name, gradients, backend, params)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for each in optimizer, resumed:
        step(each, 4)
    assert snapshot(resumed) == snapshot(optimizer) != before
    assert optimizer.backend == backend.name
