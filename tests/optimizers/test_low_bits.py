"""A weight keeps its low bits from one optimizer to the next, for as long as nobody overwrites it."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

import halfstep
from halfstep.optimizers.state import low_bits
from reference import noise

BUILDERS = {
    "split16": lambda params, lr: halfstep.AdamW(params, lr, backend="fused"),
    "master": lambda params, lr: halfstep.AdamW(params, lr, weights="master", backend="fused"),
    "release": lambda params, lr: halfstep.SGD(params, lr, gradients="release", backend="fused"),
    "MasterWeights": lambda params, lr: halfstep.MasterWeights(torch.optim.AdamW(params, lr)),
}
each_optimizer = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


def layer(cast=False):
    torch.manual_seed(0)
    return halfstep.cast_model(nn.Linear(16, 8)) if cast else nn.Linear(16, 8).bfloat16()


def train(model, optimizer, seeds=(1,)):
    for seed in seeds:
        model(noise((4, model.weight.shape[1]), seed).to(model.weight.dtype)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer.full_precision(model.weight)


def exact(model):
    return halfstep.full_precision_state_dict(model)["weight"]


@each_optimizer
@pytest.mark.parametrize("first", ["split16", "MasterWeights"])
@pytest.mark.parametrize("fate", ["alive", "dropped", "cleared", "entry cleared"])
def test_the_next_optimizer_starts_from_every_bit(first, build, fate):
    model = layer()
    earlier = BUILDERS[first](model.parameters(), 1e-5)
    learnt = train(model, earlier)
    assert not torch.equal(learnt, model.weight.float())
    if fate == "cleared":
        earlier.state.clear()
    elif fate == "entry cleared":
        earlier.state[model.weight].clear()
    elif fate == "dropped":
        del earlier
        gc.collect()
    later = build(model.parameters(), 0.0)
    assert torch.equal(later.full_precision(model.weight), learnt) and torch.equal(train(model, later), learnt)


@pytest.mark.parametrize("weights", ["split16", "master"])
def test_two_optimizers_that_take_turns_lose_nothing(weights):
    param = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    optimizers = [halfstep.SGD([param], 2.0**-14, weights=each, backend="fused") for each in ("split16", weights)]
    param.grad = torch.ones_like(param)
    for optimizer in optimizers * 5:
        optimizer.step()
    assert [each.full_precision(param).tolist() for each in optimizers] == [[1 - 10 * 2.0**-14] * 4] * 2


@each_optimizer
@pytest.mark.parametrize("when", ["before", "after"])
def test_an_overwritten_weight_has_none(build, when):
    model, other = layer(), {"weight": noise((8, 16), 7).bfloat16(), "bias": torch.zeros(8)}
    train(model, BUILDERS["split16"](model.parameters(), 1e-5))
    if when == "before":
        model.load_state_dict(other)
    later = build(model.parameters(), 0.0)
    if when == "after":
        getattr(later, "prepare", bool)()
        model.load_state_dict(other)
    assert torch.equal(train(model, later), other["weight"].float())


def test_an_optimizer_without_low_bits_leaves_none_behind():
    model = layer(cast=True)
    train(model, halfstep.AdamW(model.parameters(), 1e-2, weights="native"))
    assert torch.equal(exact(model), model.weight.float())


@each_optimizer
@pytest.mark.parametrize("cast", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_a_trial_that_is_rolled_back_leaves_no_trace(build, cast, order):
    plain, model = layer(cast), layer(cast)
    optimizer = build(model.parameters(), 1e-5)
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    for _ in range(2):
        train(model, optimizer, (5, 6))
        for part, saved in list(zip((model, optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True))[::order]:
            part.load_state_dict(saved)
    assert torch.equal(train(model, optimizer), train(plain, build(plain.parameters(), 1e-5)))


@each_optimizer
@pytest.mark.parametrize("order", [1, -1])
def test_the_weight_has_them_after_either_order_of_loading(build, order):
    source, model = layer(cast=True), layer()
    saver, loader = (build(each.parameters(), 1e-5) for each in (source, model))
    learnt = train(source, saver)
    for part, saved in [(model, source.state_dict()), (loader, saver.state_dict())][::order]:
        part.load_state_dict(saved)
    del loader, part
    assert torch.equal(exact(model), learnt)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("loaded", ["16 bits", "all bits"])
def test_a_weight_that_is_now_in_fp32_gets_them_once(dtype, loaded):
    source, model = halfstep.cast_model(nn.Linear(16, 8), dtype), nn.Linear(16, 8)
    saver = halfstep.AdamW(source.parameters(), 1e-5, backend="portable")
    source.weight.grad = torch.ones_like(source.weight)
    saver.step()
    model.load_state_dict(source.state_dict() if loaded == "16 bits" else halfstep.full_precision_state_dict(source))
    halfstep.AdamW(model.parameters()).load_state_dict(saver.state_dict())
    assert torch.equal(model.weight, saver.full_precision(source.weight))


def test_a_parameter_that_replaces_a_cast_one_gets_them():
    model = layer(cast=True)
    expected = exact(model)
    model.weight = nn.Parameter(model.weight.detach().clone())
    assert torch.equal(halfstep.AdamW(model.parameters()).full_precision(model.weight), expected)
    assert not torch.equal(expected, model.weight.float())


def test_a_weight_that_has_had_no_gradient_has_them_in_checkpoints_and_pickles():
    torch.manual_seed(0)
    model, resumed = nn.Linear(8, 8), nn.Linear(8, 8).bfloat16()
    exact = model.weight.detach().clone()
    optimizer = halfstep.AdamW(halfstep.cast_model(model).parameters())
    model.bias.sum().backward()
    optimizer.step()
    resumed.load_state_dict(model.state_dict())
    loaded = halfstep.AdamW(resumed.parameters())
    loaded.load_state_dict(pickle.loads(pickle.dumps(optimizer.state_dict())))
    for each in loaded, pickle.loads(pickle.dumps(optimizer)):
        assert torch.equal(each.full_precision(each.param_groups[0]["params"][0]), exact)


def test_a_checkpoint_from_before_the_first_step_has_them():
    model, fresh = layer(cast=True), layer()
    saver, loader = (halfstep.AdamW(each.parameters(), 0.0) for each in (model, fresh))
    loader.load_state_dict(saver.state_dict())
    fresh.load_state_dict(model.state_dict())
    assert not saver.state and not loader.state and torch.equal(train(fresh, loader), exact(model))


@pytest.mark.parametrize("dtypes", [("fp32", "bf16"), ("bf16", "fp16"), ("bf16", "fp32")], ids="-".join)
def test_a_cast_in_mid_run_keeps_them(dtypes):
    model = halfstep.cast_model(layer(cast=True), dtypes[0])
    optimizer = halfstep.AdamW(model.parameters(), 1e-5, backend="fused")
    learnt = train(model, optimizer)
    halfstep.cast_model(model, dtypes[1])
    optimizer.param_groups[0]["lr"] = 0.0
    assert torch.equal(train(model, optimizer), learnt) and optimizer.state[model.weight]["step"] == 2


def test_the_first_released_step_of_a_cast_model_is_the_ordinary_one():
    results = []
    for mode in "native", "release":
        torch.manual_seed(0)
        model = halfstep.cast_model(nn.Sequential(*(nn.Linear(128, 128) for _ in range(2))))
        optimizer = halfstep.AdamW(model.parameters(), moments="int4", weights="split8", gradients=mode)
        model(noise((4, 128), 1).bfloat16()).sum().backward()
        optimizer.step()
        results.append(halfstep.full_precision_state_dict(model, optimizer))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("rows", [5, 11])
def test_resizing_keeps_those_of_the_rows_that_stay(trained, rows):
    model = layer(cast=True)
    optimizer = halfstep.AdamW(model.parameters(), ema_decay=0.5)
    if trained:
        train(model, optimizer)
    before = [optimizer.full_precision(model.weight, averaged) for averaged in (False, True)]
    model.weight.data = torch.cat([model.weight.data, torch.ones(3, 16).bfloat16()])[:rows]
    for averaged, values in enumerate(before):
        assert torch.equal(
            optimizer.full_precision(model.weight, averaged), torch.cat([values, torch.ones(3, 16)])[:rows]
        )


def test_they_can_be_freed_and_are_not_pickled():
    model = layer()
    optimizer = halfstep.AdamW(model.parameters())
    train(model, optimizer)
    del optimizer
    held = weakref.ref(low_bits.record_of(model.weight).kept["low_bits"])
    torch.save(list(model.parameters()), file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()))[0], model.weight)
    assert held() is not None and torch.equal(exact(copy.deepcopy(model)), model.weight.float())
    halfstep.free_low_bits(model)
    assert held() is None and torch.equal(exact(model), model.weight.float())


def test_state_that_a_user_moves_away_is_not_held():
    model = layer()
    optimizer = halfstep.AdamW(model.parameters())
    learnt, state = train(model, optimizer), optimizer.state[model.weight]
    held = weakref.ref(state["low_bits"])
    state["low_bits"] = state["low_bits"].clone()
    assert held() is None and torch.equal(exact(model), learnt)


def test_two_optimizers_that_take_turns_resume_exactly():
    def job():
        model = layer()
        return model, *(BUILDERS["split16"](model.parameters(), 1e-5) for _ in range(2))

    def take_turns(model, *optimizers):
        return [train(model, optimizer) for optimizer in optimizers][-1]

    unbroken, resumed = job(), job()
    take_turns(*unbroken)
    for new, old in zip(resumed, unbroken, strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert torch.equal(take_turns(*resumed), take_turns(*unbroken))


def test_bits_that_are_learnt_after_freeing_are_kept():
    model = layer(cast=True)
    optimizer = BUILDERS["split16"](model.parameters(), 1e-5)
    train(model, optimizer)
    halfstep.free_low_bits(model)
    learnt = train(model, optimizer)
    del optimizer
    assert torch.equal(exact(model), learnt)


def test_the_next_optimizer_leaves_a_dropped_ones_state_dict_alone():
    model = layer()
    optimizer = BUILDERS["split16"](model.parameters(), 1e-5)
    train(model, optimizer)
    saved = optimizer.state_dict()["state"][0]["low_bits"]
    expected = saved.clone()
    del optimizer
    train(model, BUILDERS["split16"](model.parameters(), 1e-5))
    assert torch.equal(saved, expected)


def test_saving_in_inference_mode_does_not_stop_the_training():
    model = layer(cast=True)
    optimizer = halfstep.AdamW(model.parameters(), lr=0, weights="split8", backend="portable")
    optimizer.prepare()
    with torch.inference_mode():
        optimizer.state_dict()
    assert not torch.equal(train(model, optimizer), model.weight.float())


@pytest.mark.parametrize("gradients", ["int8", "release"])
def test_an_optimizer_that_a_parameters_hook_refers_to_is_freed(gradients):
    def job():
        model = layer()
        optimizer = halfstep.SGD(model.parameters(), gradients=gradients, backend="portable")
        model.weight.register_hook(lambda grad: optimizer and None)
        train(model, optimizer)
        return weakref.ref(optimizer)

    reference = job()
    gc.collect()
    assert reference() is None
