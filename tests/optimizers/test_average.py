"""`ema_decay`, `averaged_weights` and `full_precision(averaged=True)`."""

import copy
import math

import pytest
import torch

import halfstep
from marks import ON_GPU
from reference import noise, params_of, snapshot, take_steps

WEIGHTS = [
    (torch.float32, "native"),
    (torch.float16, "master"),
    *((torch.bfloat16, weights) for weights in ("native", "split16", "split8", "kahan")),
]


def build(backend, dtype=torch.bfloat16, weights="split8", **options):
    params = [backend.param(noise(shape, seed), dtype) for seed, shape in enumerate([(9, 131), (5,), ()])]
    return halfstep.AdamW(params, lr=0.02, weights=weights, backend=backend.option, **options)


def values(optimizer, averaged=False):
    return torch.cat([optimizer.full_precision(p, averaged).cpu().double().flatten() for p in params_of(optimizer)])


def follow(optimizer, seeds, decay, average, earlier_steps=0):
    for seed in seeds:
        take_steps(optimizer, [seed])
        count = earlier_steps + int(optimizer.state[params_of(optimizer)[0]]["step"])
        warming = torch.as_tensor(decay).clamp(max=count / (9 + count) if count > 1 else 0)
        average = warming * average + (1 - warming) * values(optimizer)
    return average


@pytest.mark.parametrize("storage", ["fp32", "offset"])
def test_the_decay_warms_up_with_each_parameters_own_count(storage, backend):
    params = [backend.param(noise((9, 131), seed), torch.float32) for seed in range(2)]
    optimizer = halfstep.SGD(params, lr=0.1, ema_decay=0.3, ema_storage=storage, backend=backend.option)
    decays = [0, 2 / 11, 3 / 12, 0.3, 0.3]
    expected = [param.detach().double() for param in params]
    for step in range(5):
        active = params[: 1 + (step >= 2)]  # the second one starts late
        for param in active:
            param.grad = noise((9, 131), step + 2).to(param)
        optimizer.step()
        for index, param in enumerate(active):
            expected[index] = torch.lerp(param.detach().double(), expected[index], decays[step - 2 * index])
            error = optimizer.full_precision(param, averaged=True) - expected[index]
            assert error.abs().max() < {"fp32": 2e-6, "offset": 3e-4}[storage]


@pytest.mark.parametrize("restart", ["reset_moments", "momentum"])
def test_the_warm_up_goes_on_when_the_moments_start_again(restart, backend):
    param = backend.param(noise((9, 131), 0), torch.float32)
    optimizer = halfstep.SGD([param], lr=0.1, ema_decay=0.99, backend=backend.option)
    for step in range(1, 7):
        if step in (3, 5) and restart == "reset_moments":
            optimizer.reset_moments()
        elif step == 3:
            optimizer.param_groups[0]["momentum"] = 0.9
        before = optimizer.full_precision(param, averaged=True)
        param.grad = noise((9, 131), step).to(param)
        optimizer.step()
        expected = torch.lerp(param.detach(), before, step / (9 + step) if step > 1 else 0)
        torch.testing.assert_close(optimizer.full_precision(param, averaged=True), expected, rtol=0, atol=2e-6)


def test_an_average_loads_with_the_groups_of_a_new_optimizer():
    param = noise((9, 131), 0).requires_grad_()
    old, new = (halfstep.SGD([param], lr=0.1, ema_decay=0.9, backend="portable") for _ in range(2))
    for step in range(3):
        param.grad = noise((9, 131), step)
        old.step()
    new.load_state_dict({"state": old.state_dict()["state"], "param_groups": new.state_dict()["param_groups"]})
    assert torch.equal(new.full_precision(param, averaged=True), old.full_precision(param, averaged=True))


def assert_close(optimizer, average, start):
    assert (values(optimizer, True) - average).norm() < 0.01 * (average - start).norm()


@pytest.mark.parametrize(("lr", "decay"), [(1e-3, 0.999), (1e-6, 0.999), (1e-2, 0.9)])
@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("portable", marks=pytest.mark.integration), ON_GPU], indirect=True
)
def test_after_1000_steps_the_average_is_within_1_percent(lr, decay, backend):
    """For every format of weights."""
    params = [backend.param(0.1 * noise((8, 128), 0), dtype) for dtype, _ in WEIGHTS]
    groups = [{"params": [param], "weights": weights} for param, (_, weights) in zip(params, WEIGHTS, strict=True)]
    optimizer = halfstep.AdamW(groups, lr=lr, ema_decay=decay, ema_warmup=False, backend=backend.option)
    start = average = values(optimizer)
    for step in range(1000):
        grad = noise((8, 128), step + 1) + 0.3 * noise((8, 128), 0)
        for param in params:
            param.grad = grad.to(param)
        optimizer.step()
        average = decay * average + (1 - decay) * values(optimizer)
    errors = (values(optimizer, True) - average).view(len(params), -1).norm(dim=1)
    errors /= (average - start).view(len(params), -1).norm(dim=1)
    assert errors.max() < 0.01, errors


@pytest.mark.parametrize(("dtype", "weights"), WEIGHTS, ids=str)
def test_the_average_stands_still_on_a_skip_and_leaving_it_restores_every_bit(dtype, weights, backend):
    optimizer, plain = (build(backend, dtype, weights, max_grad_norm=1.0, ema_decay=d) for d in (0.7, None))
    start = values(optimizer)
    assert torch.equal(values(optimizer, True), start)
    assert_close(optimizer, follow(optimizer, [1, 2, 3], 0.7, start), start)
    take_steps(plain, [1, 2, 3])
    assert torch.equal(values(optimizer), values(plain)) and optimizer.backend == backend.name

    before, average = snapshot(optimizer), values(optimizer, True)
    params_of(optimizer)[1].grad[:1] = math.inf
    optimizer.step()
    assert snapshot(optimizer) == before
    with pytest.raises(KeyError), optimizer.averaged_weights():
        held = torch.cat([param.detach().cpu().flatten() for param in params_of(optimizer)])
        assert torch.equal(held, average.to(dtype)) and torch.equal(values(optimizer, True), average)
        assert torch.equal(values(optimizer), average)
        raise KeyError
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("how", ["state_dict", "deepcopy", "other formats"])
def test_the_average_is_saved(how, backend):
    unbroken = build(backend, ema_decay=0.7)
    take_steps(unbroken, [1, 2])
    resumed = copy.deepcopy(unbroken)
    if how != "deepcopy":
        resumed = halfstep.AdamW(params_of(resumed), weights="split8" if how == "state_dict" else "master")
        resumed.param_groups[0]["backend"] = backend.option
        resumed.load_state_dict(unbroken.state_dict())
    torch.testing.assert_close(values(resumed, True), values(unbroken, True), rtol=0, atol=3e-7)
    for optimizer in unbroken, resumed:
        take_steps(optimizer, [3])
    assert how == "other formats" or snapshot(resumed) == snapshot(unbroken)


@pytest.mark.parametrize("how", ["set in the group", "loaded from a run without"])
def test_an_average_that_is_switched_on_later_starts_from_the_weights(how, backend):
    optimizer = build(backend)
    take_steps(optimizer, [1, 2])
    if how == "set in the group":
        optimizer.param_groups[0]["ema_decay"] = 0.7
    else:
        saved = optimizer.state_dict()
        optimizer = halfstep.AdamW(params_of(optimizer), weights="split8", ema_decay=0.7, backend=backend.option)
        optimizer.load_state_dict(saved)
    start = values(optimizer)
    average = follow(optimizer, [3, 4], 0.7, start)
    optimizer.param_groups[0]["ema_decay"] = 0.2  # as a warm-up of the decay would
    optimizer.reset_moments()
    assert_close(optimizer, follow(optimizer, [5], 0.2, average, earlier_steps=4), start)
    optimizer.param_groups[0]["ema_decay"] = None
    take_steps(optimizer, [6])
    assert not any("ema_offset" in state for state in optimizer.state.values())


@pytest.mark.parametrize("saved", [False, True])
def test_a_loaded_average_goes_on_with_or_without_the_warm_up_as_it_was_saved(saved):
    def build_one(warmup):
        return halfstep.AdamW([noise(9, 0).requires_grad_()], lr=0.1, ema_decay=0.9, ema_warmup=warmup)

    unbroken, resumed = build_one(saved), build_one(not saved)
    for optimizer in unbroken, resumed:
        take_steps(optimizer, [1])
    resumed.load_state_dict(copy.deepcopy(unbroken.state_dict()))
    for optimizer in unbroken, resumed:
        take_steps(optimizer, [2])
    assert snapshot(resumed) == snapshot(unbroken)


def test_each_group_has_its_own_decay(backend):
    params, decays = [backend.param(noise((50,), seed)) for seed in range(3)], [0.9, None, 0.5]
    groups = [{"params": [param], "ema_decay": decay} for param, decay in zip(params, decays, strict=True)]
    optimizer = halfstep.AdamW(groups, lr=0.02, backend=backend.option)
    start, decay = values(optimizer), torch.tensor([decay or 0 for decay in decays]).repeat_interleave(50)
    assert_close(optimizer, follow(optimizer, [1, 2, 3], decay, start), start)
    assert "ema_offset" not in optimizer.state[params[1]]


def test_release_keeps_the_same_average(backend):
    ordinary, released = (build(backend, ema_decay=0.7, gradients=mode) for mode in ("native", "release"))
    for optimizer in ordinary, released:
        for _ in range(2):
            sum(param.float().square().sum() for param in params_of(optimizer)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert snapshot(ordinary) == snapshot(released)


@pytest.mark.parametrize("mode", ["native", "int8", "release"])
def test_nothing_trains_the_averaged_weights(mode):
    runs = [halfstep.AdamW([torch.ones(4, requires_grad=True)], ema_decay=0.5, gradients=mode) for _ in range(2)]
    for optimizer in runs:
        (param,) = params_of(optimizer)
        for _ in range(2):
            param.sum().backward()
            if optimizer is runs[0] and optimizer.state:
                with optimizer.averaged_weights():
                    for edit in optimizer.step, optimizer.averaged_weights().__enter__:
                        with pytest.raises(RuntimeError, match=r"Leave averaged_weights\(\)"):
                            edit()
            optimizer.step()
    assert snapshot(runs[0]) == snapshot(runs[1])


def test_bad_requests_are_refused():
    param = torch.ones(4, requires_grad=True)
    for decay in -0.1, 1.5, math.nan:
        with pytest.raises(halfstep.ConfigError, match="ema_decay"):
            halfstep.AdamW([param], ema_decay=decay)
    with pytest.raises(halfstep.ConfigError, match="no moving average"):
        halfstep.AdamW([param]).full_precision(param, averaged=True)


def test_no_edit_of_a_weight_disturbs_its_average(backend):
    param = backend.param(torch.full((8,), 4.6))
    optimizer = halfstep.AdamW([param], lr=1e-3, weight_decay=0, ema_decay=0.9, backend=backend.option)
    for _ in range(60):
        param.grad = -torch.ones_like(param)
        optimizer.step()
        param.data.clamp_(max=4.6052)
    average = optimizer.full_precision(param, averaged=True)
    optimizer.set_full_precision(param, torch.zeros_like(param))
    assert (average - 4.6062).abs().max() < 1e-4 and torch.equal(optimizer.full_precision(param, True), average)


def test_inside_the_average_exports_give_it_checkpoints_are_refused_and_buffers_are_lent():
    torch.manual_seed(0)
    model = halfstep.cast_model(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)))
    optimizer, batches = halfstep.AdamW(model.parameters(), lr=0.1, ema_decay=0.5), noise((3, 5, 4), 0).bfloat16()
    for batch in batches:
        model(batch)[0].sum().backward()
        optimizer.step()
    raw, average = (halfstep.full_precision_state_dict(model, optimizer, averaged) for averaged in (False, True))
    with optimizer.averaged_weights(model):
        torch.testing.assert_close(halfstep.full_precision_state_dict(model, optimizer), average, rtol=0, atol=0)
        for save in optimizer.state_dict, lambda: copy.deepcopy(optimizer):
            with pytest.raises(RuntimeError, match="averaged weights, so a checkpoint"):
                save()
        torch.optim.swa_utils.update_bn(batches, model)
        assert not torch.equal(model[1].running_mean, raw["1.running_mean"])
    for holder in optimizer, None:
        torch.testing.assert_close(halfstep.full_precision_state_dict(model, holder), raw, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:halfstep is using its slower")
@pytest.mark.parametrize("ema_storage", ["fp32", "offset"])
@pytest.mark.parametrize(("saved", "loaded"), [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_the_average_loads_beside_weights_of_another_width(saved, loaded, ema_storage):
    def averaging(param):
        return halfstep.AdamW(
            [param.requires_grad_()], lr=0.1, ema_decay=0.9, ema_warmup=False, ema_storage=ema_storage
        )

    first = averaging(noise((9, 5), 0).to(saved))
    take_steps(first, range(3))
    second = averaging(params_of(first)[0].detach().to(loaded))
    second.load_state_dict(first.state_dict())
    for optimizer in first, second:
        take_steps(optimizer, [3])
    torch.testing.assert_close(values(second, True), values(first, True), rtol=0, atol=1e-3)
    assert (values(first, True) - values(first)).abs().mean() > 0.05
