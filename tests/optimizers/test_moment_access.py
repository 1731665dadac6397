"""`get_moment` and `set_moment`, and the state of other rules."""

import pytest
import torch

import halfstep
from reference import noise, params_of, snapshot, take_steps

KEYS = "exp_avg", "exp_avg_sq"


def trained(backend=None, **options):
    param = noise((33, 131), 0).requires_grad_() if backend is None else backend.param(noise((33, 131), 0))
    optimizer = halfstep.AdamW([param], weight_decay=0, backend=backend.option if backend else "fused", **options)
    take_steps(optimizer, [1, 2])
    return optimizer, param


@pytest.mark.parametrize("moments", ["fp32", "bf16", "fp16", "int8", "int4"])
@pytest.mark.parametrize("second_moment", ["full", "factored"])
@pytest.mark.filterwarnings("error")
def test_a_column_that_is_reset_is_the_only_one_that_stops(moments, second_moment):
    optimizer, param = trained(moments=moments, second_moment=second_moment)
    for key in KEYS:
        values = optimizer.get_moment(param, key)
        assert torch.equal(values, optimizer.export_state_dict()["state"][0][key]) and values.dtype == torch.float32
        values[:, 10] = 0
        optimizer.set_moment(param, key, values)
    before, param.grad = param.detach().clone(), torch.zeros_like(param)
    optimizer.step()
    assert (param == before).all(0).nonzero().flatten().tolist() == [10]


@pytest.mark.parametrize(("moments", "tolerance"), [("fp32", 0), ("fp16", 1e-3), ("int8", 0.03), ("int4", 0.3)])
def test_setting_one_moment_keeps_the_other(moments, tolerance):
    optimizer, param = trained(moments=moments)
    first, second = (optimizer.get_moment(param, key) for key in KEYS)
    optimizer.set_moment(param, "exp_avg_sq", 100 * second)
    for key, expected in zip(KEYS, (first, 100 * second), strict=True):
        assert (optimizer.get_moment(param, key) - expected).norm() <= tolerance * expected.norm()


def test_a_moment_is_zero_before_the_first_step_and_bad_values_are_refused():
    optimizer, param = trained(moments="int8")
    assert not halfstep.AdamW([param]).get_moment(param, "exp_avg").any()
    before = snapshot(optimizer)
    for name, values, message in (
        ("exp_av", param, "Did you mean 'exp_avg'"),
        ("exp_avg", param[0], "shape"),
        ("exp_avg", param / 0, "finite"),
        ("exp_avg_sq", param, "at least 0"),
    ):
        with pytest.raises(ValueError, match=message):
            optimizer.set_moment(param, name, values)
    assert snapshot(optimizer) == before


@pytest.mark.parametrize(
    ("saver", "loader"),
    [("AdamW", "Lion"), ("Lion", "AdamW"), ("Muon", "SGD"), ("SGD", "Muon"), ("SGD", "Lion"), ("AdamW", "SGD")],
)
def test_another_rules_state_is_refused(saver, loader):
    first, second = (getattr(halfstep, name)([noise((4, 4), 0).requires_grad_()]) for name in (saver, loader))
    take_steps(first, [1])
    groups = [dict(group) for group in second.param_groups]
    with pytest.raises(ValueError, match=r"another optimizer|lacks the tensor"):
        second.load_state_dict(first.state_dict())
    assert second.param_groups == groups and not second.state


def test_loading_restores_the_seed():
    (saver, _), (loader, param) = trained(moments="int8", seed=7), trained(moments="int8")
    param.data.copy_(params_of(saver)[0])
    loader.load_state_dict(saver.state_dict())
    for optimizer in saver, loader:
        take_steps(optimizer, [3])
    assert snapshot(saver) == snapshot(loader)
