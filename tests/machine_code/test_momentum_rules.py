"""The machine code of SGD, Lion and Muon's two stages against float64, on each of its paths through memory."""

import math

import pytest
from layouts import BF16, FP32, GRADIENT, LAYOUTS, WEIGHT, assert_only_the_view_changed, placed

import halfstep
from reference import Reference, snapshot

RULES = [
    ("SGD", {"maximize": True}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Lion", {"betas": (0.8, 0.9)}),
    ("Muon", {"momentum": 0.8, "adjust_lr_fn": "match_rms_adamw"}),
]
# The dtype, the formats, Muon's products, and the error allowed as a share of the distance travelled.
SETTINGS = {
    "wide": (FP32, {}, "fp32", 1e-4),
    "narrow": (BF16, {"moments": "int8", "weights": "split8"}, "bf16", 0.03),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(("name", "options"), RULES, ids=["sgd", "nesterov", "lion", "muon"])
def test_steps_match_float64_and_a_skipped_one_writes_nothing(name, options, setting, gpu):
    dtype, formats, products, allowed = SETTINGS[setting]
    options = {"lr": 0.125, "weight_decay": 0.1, **options}
    allocations, params = zip(*(placed(layout, WEIGHT, 0, dtype, gpu) for layout in LAYOUTS), strict=True)
    formats = {**formats, "matmul_dtype": products} if name == "Muon" else formats
    optimizer = getattr(halfstep, name)(params, backend="fused", **formats, **options)
    reference = Reference(name, params, **options)
    starts = [weight.clone() for weight in reference.weights]
    for step in 1, 2:
        for layout, param in zip(LAYOUTS, params, strict=True):
            param.grad = placed(layout, GRADIENT, step, dtype, gpu)[1]
        reference.step([param.grad for param in params], 4.0)
        optimizer.step(scale=4.0)
    assert optimizer.backend == "cuda"
    for layout, allocation, param, start, expected in zip(
        LAYOUTS, allocations, params, starts, reference.weights, strict=True
    ):
        error = (optimizer.full_precision(param).cpu() - expected).abs().sum()
        assert error <= allowed * (expected - start).abs().sum(), layout
        assert_only_the_view_changed(layout, WEIGHT, allocation, placed(layout, WEIGHT, 0, dtype, "cpu")[0])

    before = snapshot(optimizer)
    params[0].grad[0, 0] = math.inf
    optimizer.step(scale=4.0)
    assert optimizer.last_step.skipped and snapshot(optimizer) == before
