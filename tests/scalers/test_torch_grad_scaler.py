"""torch's own GradScaler drives halfstep's optimizers and MasterWeights."""

import math

import pytest
import torch
from scaling import assert_same, snapshot

import halfstep

BUILDERS = {
    **{name: getattr(halfstep, name) for name in ("AdamW", "FairseqAdam", "JukeboxAdam", "AnyPrecisionAdamW", "LAMB")},
    "MasterWeights": lambda params, **options: halfstep.MasterWeights(torch.optim.SGD(params, 0.1, 0.9), **options),
}


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
@pytest.mark.parametrize(
    ("dtype", "unscale_first"), [(torch.float32, False), (torch.float32, True), (torch.float16, False)]
)
def test_scaled_steps_equal_unscaled_ones(name, max_grad_norm, dtype, unscale_first):
    param, twin = (torch.linspace(-1, 1, 16, dtype=dtype).requires_grad_() for _ in range(2))
    optimizer, plain = (BUILDERS[name]([p], max_grad_norm=max_grad_norm) for p in (param, twin))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for step, size in enumerate([1.0, math.inf, 0.25, math.nan, 2.0]):
        grad = (torch.arange(16) - step) / 8 * size
        optimizer.zero_grad()
        scaler.scale((param.float() * grad).sum()).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if math.isfinite(size):
            twin.grad = grad.to(dtype)
            plain.step()
        assert_same(snapshot(optimizer), snapshot(plain))
    assert scaler.get_scale() == 256


def test_the_kernels_take_the_scale_and_the_flag(backend):
    param = backend.param([0.0, 0.0], torch.float16)
    optimizer = halfstep.AdamW([param], backend=backend.option)
    scaler = torch.amp.GradScaler(backend.device.type, init_scale=2.0**16)
    for skipped in True, False:
        optimizer.zero_grad()
        scaler.scale(param.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert bool(optimizer.last_step.skipped) == skipped
    assert optimizer.state[param]["exp_avg"].tolist() == pytest.approx([0.1, 0.1])
    assert int(optimizer.state[param]["step"]) == 1


@pytest.mark.parametrize("name", ["AdamW", "MasterWeights"])
def test_unscaling_is_taken_over_only_where_it_is_needed(name):
    def takes_over(dtype, **options):
        return BUILDERS[name]([torch.ones(1, dtype=dtype, requires_grad=True)], **options)._step_supports_amp_scaling

    assert not takes_over(torch.float32)
    assert not takes_over(torch.bfloat16)
    assert takes_over(torch.float16)
    assert takes_over(torch.float32, max_grad_norm=1.0)
