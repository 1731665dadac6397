"""`gradient_norms()`, and the name of a gradient that made a step skip."""

import math

import pytest
import torch

import halfstep
from reference import noise

MODES = ["native", "int8", "release", *["fp32"] * hasattr(torch.Tensor, "grad_dtype")]


class Spike(torch.autograd.Function):
    """A finite loss, whose gradient is `size` everywhere."""

    @staticmethod
    def forward(context, weight, size):
        context.gradient = torch.full_like(weight, size)
        return weight.sum()

    @staticmethod
    def backward(context, scale):
        return context.gradient * scale, None


@pytest.mark.parametrize("mode", MODES)
def test_each_norm_is_that_of_the_last_step_unscaled_and_unclipped(mode, backend):
    params = {name: backend.param(noise((4, 100), 0), torch.bfloat16) for name in ("low", "idle", "high")}
    optimizer = halfstep.AdamW(params.items(), max_grad_norm=0.1, gradients=mode, backend=backend.option)
    scaler = halfstep.build_scaler("static")
    for sizes in {"idle": 9, "low": 7}, {"low": 0.5, "high": 2}, {"low": 1, "high": math.inf}:
        scaler.scale(sum(Spike.apply(params[name], size) for name, size in sizes.items())).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if math.inf not in sizes.values():
            norms = optimizer.gradient_norms()
            assert (
                list(norms) == sorted(sizes, key=sizes.get, reverse=True) and optimizer.last_step.first_bad_name is None
            )
            assert norms == pytest.approx({name: 20 * size for name, size in sizes.items()}, rel=1e-5)
            assert optimizer.parameter_norms().tolist() == [norms.get(name, 0) for name in params]
    assert (
        optimizer.last_step.first_bad_name
        == scaler.last_step.first_bad_name
        == next(iter(optimizer.gradient_norms()))
        == "high"
    )


def test_they_need_a_step_that_measures():
    param = torch.zeros(4, requires_grad=True)
    optimizer, param.grad = halfstep.AdamW([param]), torch.ones(4)
    optimizer.step()
    with pytest.raises(halfstep.ConfigError, match=r"max_grad_norm=math\.inf"):
        optimizer.gradient_norms()
    optimizer.max_grad_norm = math.inf
    optimizer.step()
    assert optimizer.gradient_norms() == {"parameter 0": 2}


def test_a_step_of_zero_gradients_leaves_the_shares_alone():
    params = [torch.zeros(4, requires_grad=True) for _ in range(2)]
    optimizer = halfstep.SGD(params, lr=1.0, max_grad_norm=1.0, gradients="release")
    for size in 1, 0:
        (size * (params[0].sum() + 2 * params[1].sum())).backward()
        optimizer.step()
        assert [float(optimizer.state[param]["grad_share"]) for param in params] == pytest.approx([0.2, 0.8])
