"""Frozen and lazy parameters are accepted, as in torch. A tensor is refused only when it would be updated."""

import copy

import pytest
import torch

import halfstep
from reference import Reference, noise, snapshot, take_steps

FROZEN = [torch.uint8, torch.int32, torch.float8_e4m3fn, torch.complex64, torch.float16]


def frozen(dtype):
    return torch.nn.Parameter(torch.ones(4, 2).to(dtype), requires_grad=False)


@pytest.mark.parametrize("dtype", FROZEN, ids=str)
def test_a_frozen_parameter_of_any_dtype_is_left_alone(dtype, backend):
    params = [frozen(dtype), backend.param(noise(8, 0), torch.bfloat16)]
    reference = Reference("AdamW", params[1:])
    optimizer = halfstep.AdamW(params, weights="split16", backend=backend.option)
    optimizer.prepare()
    params[1].grad = backend.tensor(noise(8, 1), torch.bfloat16)
    optimizer.step()
    reference.step([params[1].grad])
    optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(optimizer.full_precision(params[1]).cpu(), reference.weights[0].float())
    assert list(optimizer.export_state_dict()["state"]) == [1] and optimizer.bytes_per_param() == 14
    optimizer.set_full_precision(params[0], torch.full((4, 2), 2.0))
    assert optimizer.full_precision(params[0]).eq(2).all()


@pytest.mark.parametrize(
    ("dtype", "cause"), [(torch.float8_e4m3fn, "'base'.*float8"), (torch.float16, "extends bfloat16")], ids=str
)
def test_a_thawed_parameter_that_cannot_be_updated_is_refused_and_no_weight_changes(dtype, cause):
    base, adapter = frozen(dtype), torch.ones(3, requires_grad=True)
    optimizer = halfstep.AdamW([("adapter", adapter), ("base", base)], weights="split8", backend="portable")
    adapter.grad, base.grad = torch.ones(3), base.detach().clone()
    with pytest.raises(halfstep.ConfigError, match=cause):
        optimizer.step()
    assert adapter.eq(1).all() and base.float().eq(1).all()


@pytest.mark.parametrize("weights", ["split16", "split8"])
def test_fp32_adapters_alone_need_no_low_bits(weights):
    optimizers = [halfstep.AdamW([torch.ones(4, requires_grad=True)], weights=name) for name in (weights, "native")]
    for optimizer in optimizers:
        take_steps(optimizer, (1, 2))
    assert snapshot(optimizers[0]) == snapshot(optimizers[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lazy_module_trains_and_resumes_before_it_has_a_shape(dtype):
    def build():
        model = torch.nn.LazyLinear(4, dtype=dtype)
        return model, halfstep.AdamW(model.named_parameters(), lr=0.1)

    def train(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(2, 8, dtype=dtype)).square().sum().backward()
        optimizer.step()

    model, optimizer = build()
    optimizer.prepare()
    optimizer.step()
    assert not optimizer.state_dict()["state"]
    train(model, optimizer)
    twin, resumed = build()
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    twin.load_state_dict(model.state_dict())
    train(model, optimizer)
    train(twin, resumed)
    assert snapshot(resumed) == snapshot(optimizer) and resumed.state[twin.weight]["step"] == 2


def test_full_precision_follows_edits_of_the_groups():
    first, second = (torch.full((2,), value, requires_grad=True) for value in (1.0, 2.0))
    optimizer = halfstep.AdamW([first])
    assert optimizer.full_precision(first).eq(1).all()
    optimizer.param_groups[0]["params"][0] = second
    assert optimizer.full_precision(second).eq(2).all()
    with pytest.raises(ValueError, match="not one of the optimizer's parameters"):
        optimizer.full_precision(first)
