"""For any betas, idle elements and outliers, narrow moments take no step far beyond exact Adam's."""

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import halfstep
from marks import ON_GPU
from reference import noise

SHAPE = (32, 128)
NARROW = [{"moments": moments} for moments in ("bf16", "fp16", "int8", "int4")]
FACTORED = [{"moments": moments, "second_moment": "factored"} for moments in ("int8", "int4")]
# A ratio to a scaled root is held within 4, and the next gradient may add to that.
ALLOWANCE = 5.0


def steps_of(backend, groups, gradients, **options):
    """Shaped [group, step, row, column], in units of lr."""
    params = [backend.tensor(torch.zeros(SHAPE)) for _ in groups]
    groups = [{"params": [param], **group} for param, group in zip(params, groups, strict=True)]
    optimizer = halfstep.AdamW(groups, lr=1.0, weight_decay=0, backend=backend.option, **options)
    steps = []
    for gradient in gradients.to(backend.device):
        for param in params:
            param.zero_().grad = gradient
        optimizer.step()
        steps.append(torch.stack(params))
    assert optimizer.backend == backend.name
    return torch.stack(steps, dim=1).cpu()


def falling_silent(steps, size=1e-3, idle=8, start=50, seed=0):
    """The first `idle` columns have no gradient from step `start` on."""
    gradients = size * noise((steps, *SHAPE), seed)
    gradients[start:, :, :idle] = 0
    return gradients


@pytest.mark.parametrize("backend", ["cpu", ON_GPU], indirect=True)
@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(
    betas=st.tuples(st.sampled_from([0.0, 0.8, 0.9, 0.98, 0.995]), st.sampled_from([0.8, 0.9, 0.95, 0.99, 0.999])),
    size=st.sampled_from([1e-7, 1e-3, 10.0]),
    idle=st.sampled_from([0, 1, 8, 127]),
    outlier=st.sampled_from([1.0, 1e2, 1e5]),
    spike_at=st.none() | st.integers(0, 200),
    amsgrad=st.booleans(),
)
@example(betas=(0.98, 0.8), size=1e-7, idle=8, outlier=1.0, spike_at=None, amsgrad=False)
@example(betas=(0.98, 0.8), size=1e-3, idle=8, outlier=1.0, spike_at=None, amsgrad=True)
def test_no_step_is_far_beyond_exact_adams(betas, size, idle, outlier, spike_at, amsgrad, backend):
    gradients = falling_silent(300, size, idle)
    gradients[slice(None) if spike_at is None else spike_at, :, -1] *= outlier
    groups = [{}, *NARROW, *([] if amsgrad else FACTORED)]
    exact, *others = steps_of(backend, groups, gradients, betas=betas, amsgrad=amsgrad).abs().amax((2, 3))
    bound = (2 * exact.cummax(0).values).clamp(min=ALLOWANCE)
    for group, largest in zip(groups[1:], others, strict=True):
        assert (largest <= bound).all(), (group, largest.max(), exact.max())


@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("portable", marks=pytest.mark.integration), ON_GPU], indirect=True
)
def test_the_neighbours_of_idle_elements_recover_when_beta1_is_high(backend):
    groups = [{}, {"moments": "int8"}, *FACTORED]
    errors = []
    for idle in 8, 0:
        exact, *others = steps_of(backend, groups, falling_silent(450, idle=idle), betas=(0.98, 0.8))[:, -30:, :, 8:]
        errors.append(torch.stack([(ours - exact).norm() for ours in others]))
    assert (errors[0] < 1.3 * errors[1]).all(), errors


@pytest.mark.parametrize("moments", ["int8", "int4"])
def test_a_loaded_ratio_that_had_grown_in_fp32_gives_no_huge_step(moments):
    params = [torch.zeros(SHAPE), torch.zeros(SHAPE)]
    options = {"lr": 1.0, "betas": (0.98, 0.8), "weight_decay": 0}
    theirs, ours = torch.optim.AdamW(params[:1], **options), halfstep.AdamW(params[1:], moments=moments, **options)
    *gradients, last = falling_silent(500)
    for params[0].grad in gradients:
        theirs.step()
    ours.load_state_dict(theirs.state_dict())
    params[1].grad = last
    ours.step()
    assert params[1].abs().max() < 2


def test_a_root_that_has_sunk_gives_no_step_beyond_5_lr(backend):
    """Gradients that suddenly grow do to the ratio what rounding may, and exact Adam then steps by over 6 lr."""
    param = backend.tensor(torch.zeros(SHAPE))
    optimizer = halfstep.AdamW([param], lr=1.0, weight_decay=0, moments="int8", backend=backend.option)
    param.grad = backend.tensor(torch.full(SHAPE, 1e-4))
    optimizer.step()
    optimizer.state[param]["step"].fill_(10_000)
    param.grad.fill_(1.0)
    for _ in range(12):
        param.zero_()
        optimizer.step()
        assert 3 < param.abs().max() < 5
