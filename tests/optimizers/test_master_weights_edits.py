"""Whatever users do to a torch optimizer's state and groups, they can do through MasterWeights."""

import copy
import gc
import weakref
from collections import defaultdict

import pytest
import torch

import halfstep
from reference import noise, params_of, snapshot, take_steps

both_layouts = pytest.mark.parametrize("flat", [False, True], ids=["per_tensor", "flat"])


def wrapped(params, **options):
    return halfstep.MasterWeights(params, lambda groups: torch.optim.AdamW(groups, lr=0.01), **options)


def replace_parameter(optimizer, first, second):
    """As pruning and densifying do: a new tensor takes the place, and the edited state, of an old one."""
    entry = optimizer.state.get(first)
    entry["exp_avg"], entry["exp_avg_sq"] = entry["exp_avg"][:3], entry["exp_avg_sq"][:3]
    del optimizer.state[first]
    new = optimizer.param_groups[0]["params"][0] = torch.ones(3, dtype=first.dtype, requires_grad=True)
    optimizer.state[new] = entry


def swap(optimizer, first, second):
    optimizer.state[first], optimizer.state[second] = optimizer.state.pop(second), optimizer.state.pop(first)


def set_aside(optimizer, first, second):
    kept, optimizer.state = optimizer.state, defaultdict(dict)
    assert not optimizer.state
    optimizer.state = kept


def offload(optimizer, first, second):
    for entry in optimizer.state.values():
        for key, value in entry.items():
            entry[key] = value.clone()


EDITS = {
    "delete": lambda optimizer, first, second: optimizer.state.__delitem__(first),
    "clear": lambda optimizer, first, second: optimizer.state.clear(),
    "clear_entry": lambda optimizer, first, second: optimizer.state[first].clear(),
    "empty_entry": lambda optimizer, first, second: optimizer.state.update({first: {}}),
    "new_state": lambda optimizer, first, second: setattr(optimizer, "state", defaultdict(dict)),
    "in_place": lambda optimizer, first, second: optimizer.state[first]["exp_avg"].zero_(),
    "like_the_weight": lambda optimizer, first, second: optimizer.state[first].update(exp_avg=torch.ones_like(first)),
    "own_entry": lambda optimizer, first, second: optimizer.state.setdefault("counter", 1),
    "deep_copy": lambda optimizer, first, second: optimizer.state.update(
        {first: copy.deepcopy(optimizer.state[first])}
    ),
    **{edit.__name__: edit for edit in (replace_parameter, swap, set_aside)},
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("edit", [*EDITS.values(), offload], ids=[*EDITS, "offload"])
def test_an_edit_has_the_effect_that_it_has_in_torch(edit, dtype):
    values = [noise(6, seed, torch.bfloat16) for seed in (0, 1)]
    ours = wrapped([value.to(dtype, copy=True).requires_grad_() for value in values])
    theirs = torch.optim.AdamW([value.double().requires_grad_() for value in values], lr=0.01)
    for optimizer in ours, theirs:
        for step in range(5):
            for index, param in enumerate(params_of(optimizer)):
                param.grad = noise(param.shape, 10 * step + index, torch.bfloat16).to(param.dtype)
            optimizer.step()
            if step == 2:
                edit(optimizer, *params_of(optimizer))
    ours.load_state_dict(ours.state_dict())
    for param, exact in zip(params_of(ours), params_of(theirs), strict=True):
        torch.testing.assert_close(ours.full_precision(param).double(), exact.detach(), rtol=0, atol=1e-6)
        assert ours.state[param]["step"] == theirs.state[exact]["step"]
    assert len(ours.state) == len(theirs.state) and ours.state.get("counter") == theirs.state.get("counter")


def test_lent_moments_are_updated_in_place():
    optimizer = wrapped([torch.zeros(1, dtype=torch.bfloat16, requires_grad=True)])
    first, second = torch.zeros(4), torch.zeros(4)
    param = optimizer.param_groups[0]["params"][0] = torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
    optimizer.state[param].update(step=torch.tensor(0.0), exp_avg=first, exp_avg_sq=second)
    param.grad = torch.ones_like(param)
    optimizer.step()
    assert first.tolist() == pytest.approx([0.1] * 4) and optimizer.state[param]["exp_avg_sq"] is second


@both_layouts
def test_cleared_state_is_freed_and_the_low_bits_stay(flat):
    param = noise(8, 0, torch.bfloat16).requires_grad_()
    optimizer = wrapped([param], flat=flat)
    take_steps(optimizer, (1,))
    moment, weight = weakref.ref(optimizer.state[param]["exp_avg"]), optimizer.full_precision(param)
    optimizer.state.clear()
    gc.collect()
    assert moment() is None and param not in optimizer.state and optimizer.state.pop(param, None) is None
    assert torch.equal(optimizer.full_precision(param), weight)
    with pytest.raises(KeyError):
        del optimizer.state[param]


def test_what_flat_masters_cannot_follow_is_refused():
    params = [noise(2, seed, torch.bfloat16).requires_grad_() for seed in range(3)]
    optimizer = wrapped(params[:2], flat=True)
    take_steps(optimizer, (1,))
    with pytest.raises(halfstep.ConfigError, match="flat=False"):
        optimizer.state[params[1]] = {}
    optimizer.param_groups[0]["params"][1] = params[2]
    with pytest.raises(halfstep.ConfigError, match="cannot change"):
        optimizer.step()


@both_layouts
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float8_e4m3fn], ids=str)
def test_a_frozen_parameter_of_any_dtype_is_left_alone(dtype, flat):
    base, adapter = torch.ones(4).to(dtype), torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    optimizer = wrapped([("base", base), ("adapter", adapter)], flat=flat, max_grad_norm=1.0)
    adapter.grad = torch.ones_like(adapter)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.full_precision(adapter).tolist() == pytest.approx([0.9899] * 2)
    assert optimizer.full_precision(base).tolist() == [1] * 4
    base.grad = base.clone()
    with pytest.raises(halfstep.ConfigError, match=r"'base'.*dtype"):
        optimizer.step()


@both_layouts
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_lazy_module_trains_and_resumes(dtype, flat):
    def build():
        model = torch.nn.LazyLinear(4, dtype=dtype)
        return model, wrapped(model.named_parameters(), flat=flat)

    (model, optimizer), (twin, resumed) = build(), build()
    optimizer.step()
    model(torch.ones(8, dtype=dtype))
    take_steps(optimizer, (1, 2))
    loads = [lambda: resumed.load_state_dict(optimizer.state_dict()), lambda: twin.load_state_dict(model.state_dict())]
    for load in reversed(loads) if flat else loads:  # flat masters need their shapes first
        load()
    for each in optimizer, resumed:
        take_steps(each, (3,))
    assert snapshot(resumed) == snapshot(optimizer) and resumed.state[twin.weight]["step"] == 3
    assert dtype == torch.float32 or not torch.equal(optimizer.full_precision(model.weight), model.weight.float())
