"""Over thousands of steps, narrow moments give float64 Adam's mean update."""

import runpy
from pathlib import Path

import pytest

from marks import ON_GPU

update_errors = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "accuracy.py"))["update_errors"]


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(
    "backend",
    [
        "cpu",
        pytest.param("portable", marks=pytest.mark.huge),
        pytest.param("emulated", marks=[pytest.mark.huge, pytest.mark.timeout(1200)]),
        ON_GPU,
    ],
    indirect=True,
)
def test_the_errors_are_those_of_the_manuals_table(backend, amsgrad):
    measured = update_errors([1, 100, 10_000], amsgrad, backend=backend.option, device=backend.device)
    errors = {moments: mean for moments, (mean, _) in measured.items()}
    singles = {moments: single for moments, (_, single) in measured.items()}
    assert singles["bf16"].max() < 0.07 and singles["fp16"].max() < 0.02
    assert singles["int8"][0].max() < 0.05 and singles["int8"][1].max() < 0.16 and singles["int4"][0].max() < 0.22
    assert errors["bf16"].abs().max() < 0.02 and errors["fp16"].abs().max() < 0.02
    assert errors["int8"][:2].abs().max() < 0.02 and errors["int8"][2].abs().max() < 0.05
    assert errors["int4"][0].abs().max() < 0.02 and errors["int4"][1].abs().max() < 0.08
