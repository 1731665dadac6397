"""Saved state finds its own parameter or is refused. It is never swapped, cast or dropped without a word."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from distributed.gloo_ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import halfstep
from reference import noise, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "error:The state of")
FLATTENED = StateDictOptions(flatten_optimizer_state_dict=True)
# a and b have one shape, so a swap would fit. c and d are too small for scaled moments, and d needs no low bits.
LAYERS = {"a": (64, torch.bfloat16), "b": (64, torch.bfloat16), "c": (4, torch.bfloat16), "d": (4, torch.float32)}
OPTIMIZERS = {
    "int8": lambda params: halfstep.AdamW(params, moments="int8", weights="split8", backend="portable"),
    "fp32": lambda params: halfstep.AdamW(params, weights="split8", backend="portable"),
    "masters": lambda params: halfstep.MasterWeights(params, torch.optim.AdamW),
    "masters_around_ours": lambda params: halfstep.MasterWeights(params, halfstep.AdamW),
}
every_kind = pytest.mark.parametrize("kind", ["int8", "masters", "masters_around_ours"])


def model_of(layers):
    model = nn.ModuleDict()
    for name in layers:
        width, dtype = LAYERS[name]
        torch.manual_seed(ord(name))
        model[name] = nn.Linear(width, width, dtype=dtype)
    return model


def build(kind, layers, named=True):
    model = model_of(layers)
    return model, OPTIMIZERS[kind](model.named_parameters() if named else model.parameters())


def train(model, optimizer):
    for name, param in model.named_parameters():
        param.grad = noise(param.shape, sum(name.encode()), param.dtype)
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def states_of(model, optimizer):
    return {name: dict(optimizer.state[param]) for name, param in model.named_parameters()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def load_checkpoint(model, optimizer, folder, options=None):
    state = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, state, options=options)


def save_stages(kind, stages, folder, named=True):
    saved, expected = {}, {}
    for layers in stages:
        stage = train(*build(kind, layers, named))
        saved |= get_optimizer_state_dict(*stage, options=FLATTENED)
        expected |= states_of(*stage)
    dcp.save(saved, checkpoint_id=folder)
    return expected


@every_kind
def test_layers_in_another_order_get_their_own_state(kind):
    source, (model, optimizer) = train(*build(kind, "abcd")), build(kind, "dbca")
    optimizer.load_state_dict(source[1].state_dict())
    assert_same(states_of(model, optimizer), states_of(*source))
    assert optimizer.param_groups[0]["param_names"][0] == "d.weight"


@every_kind
def test_groups_in_another_order_get_their_own_options(kind):
    def grouped(order, rates):
        model = model_of("ab")
        groups = [{"params": model[name].named_parameters(name), "lr": rates[name]} for name in order]
        return model, OPTIMIZERS[kind](groups)

    source, target = train(*grouped("ab", {"a": 0.1, "b": 0.2})), grouped("ba", {"a": 1.0, "b": 1.0})
    target[1].load_state_dict(source[1].state_dict())
    assert_same(states_of(*target), states_of(*source))
    assert [group["lr"] for group in target[1].param_groups] == [0.2, 0.1]


@every_kind
@pytest.mark.parametrize("prefix", ["module", "_orig_mod.module", "model"])
def test_a_wrapper_around_the_model_changes_nothing(kind, prefix):
    source, model = train(*build(kind, "ab")), model_of("ba")
    wrapped = OPTIMIZERS[kind](model.named_parameters(prefix))
    wrapped.load_state_dict(source[1].state_dict())
    bare = build(kind, "ab")
    bare[1].load_state_dict(wrapped.state_dict())
    for target in (model, wrapped), bare:
        assert_same(states_of(*target), states_of(*source))


@every_kind
@pytest.mark.parametrize(
    ("saved", "built", "message"),
    [
        (["xy"], ["xz"], "Only it has: 'y'. Only the optimizer has: 'z'"),
        (["xxy"], ["xyx"], "not unique"),
        (["wx", "yz"], ["wy", "xz"], "none holds exactly 'w', 'y'"),
    ],
)
def test_names_that_disagree_are_refused_until_they_are_deleted(kind, saved, built, message):
    source, target = (
        OPTIMIZERS[kind]([{"params": [(n, torch.ones(2, requires_grad=True)) for n in names]} for names in side])
        for side in (saved, built)
    )
    for group in source.param_groups:
        for index, param in enumerate(group["params"]):
            param.grad = noise(2, index)
    source.step()
    state, before = source.state_dict(), snapshot(target)
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(state)
    assert snapshot(target) == before
    for group in state["param_groups"]:
        del group["param_names"]
    target.load_state_dict(state)
    assert_same(target.state_dict()["state"], source.state_dict()["state"])


def test_flat_masters_in_another_order_are_refused():
    source, target = (
        halfstep.MasterWeights(model_of(layers).named_parameters(), torch.optim.AdamW, flat=True)
        for layers in ("ab", "ba")
    )
    with pytest.raises(ValueError, match="in another order"):
        target.load_state_dict(source.state_dict())


@every_kind
@pytest.mark.parametrize("named", [False, True])
def test_a_distributed_checkpoint_loads_in_another_order(kind, named, tmp_path):
    source, target = train(*build(kind, "abcd", named)), build(kind, "cdba", named)
    dcp.save(get_optimizer_state_dict(*source), checkpoint_id=tmp_path)
    load_checkpoint(*target, tmp_path)
    assert_same(states_of(*target), states_of(*source))


@every_kind
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("saved", "loaded"), [(["ab", "cd"], ["abcd"]), (["abcd"], ["d", "ab"]), (["cd", "ab"], ["ca"])]
)
def test_a_flattened_checkpoint_loads_under_another_pipeline_split(kind, named, saved, loaded, tmp_path):
    expected = save_stages(kind, saved, tmp_path, named)
    for layers in loaded:
        load_checkpoint(*(stage := build(kind, layers, named)), tmp_path, FLATTENED)
        states = states_of(*stage)
        assert_same(states, {name: expected[name] for name in states})


@pytest.mark.parametrize("layers", ["a", "ca", "dcba"])
def test_another_split_does_not_hide_a_cast(layers, tmp_path):
    save_stages("int8", ["cd", "ab"], tmp_path)
    with pytest.raises(ValueError, match=r"(int8|codes).*formats that it was saved in"):
        load_checkpoint(*build("fp32", layers), tmp_path, FLATTENED)


def test_another_split_does_not_hide_low_bits_that_an_fp32_model_drops(tmp_path):
    save_stages("fp32", ["ac"], tmp_path)
    model = model_of("c").float()
    with pytest.raises(ValueError, match="low_bits"):
        load_checkpoint(model, OPTIMIZERS["fp32"](model.parameters()), tmp_path, FLATTENED)


@on_ranks(1)
def test_another_split_does_not_hide_a_cast_by_sharding(tmp_path):
    def by_columns(layers):
        model = model_of(layers)
        for layer in model.values():
            layer.weight = nn.Parameter(distribute_tensor(layer.weight.data, init_device_mesh("cpu", (1,)), [Shard(1)]))
        return model, OPTIMIZERS["int8"](model.parameters())

    save_stages("int8", ["ab"], tmp_path / "whole")
    with pytest.raises(ValueError, match="without their scales"):
        load_checkpoint(*by_columns("b"), tmp_path / "whole", FLATTENED)

    source, target = train(*by_columns("ab")), by_columns("b")
    dcp.save(get_optimizer_state_dict(*source, options=FLATTENED), checkpoint_id=tmp_path / "sharded")
    load_checkpoint(*target, tmp_path / "sharded", FLATTENED)
    assert torch.equal(*(states_of(*side)["b.weight"]["exp_avg_sq"].to_local() for side in (source, target)))


@every_kind
@pytest.mark.parametrize("has_some_state", [False, True])
def test_a_template_without_room_for_the_state_is_refused(kind, has_some_state, tmp_path):
    source, (model, optimizer) = train(*build(kind, "cd")), build(kind, "cd")
    dcp.save({"optimizer": source[1]}, checkpoint_id=tmp_path)
    if has_some_state:
        train(model["c"], optimizer)
    with pytest.raises(ValueError, match=f"state of {2 if has_some_state else 4} of the parameters was saved"):
        dcp.load({"optimizer": optimizer}, checkpoint_id=tmp_path)
    train(model, optimizer)
    dcp.load({"optimizer": optimizer}, checkpoint_id=tmp_path)
    assert_same(states_of(model, optimizer), states_of(*source))


def test_gradients_that_keep_torch_from_making_the_state_do_not_lose_it(tmp_path):
    save_stages("fp32", ["cd"], tmp_path)
    model, optimizer = build("fp32", "c")
    model["c"].bias.grad = torch.ones_like(model["c"].bias)
    with pytest.raises(ValueError, match="prepare"):
        load_checkpoint(model, optimizer, tmp_path, FLATTENED)


def test_state_that_a_user_drops_starts_again_with_a_warning():
    (_, source), (model, optimizer) = train(*build("fp32", "c")), build("fp32", "c")
    saved = copy.deepcopy(source.state_dict())
    del saved["state"][0]
    with pytest.warns(UserWarning, match="state of 1 of the parameters"):
        optimizer.load_state_dict(saved)
    assert [int(state["step"]) for state in states_of(*train(model, optimizer)).values()] == [1, 2]


def test_a_note_beside_a_frozen_parameter_is_saved_and_loaded():
    params = [torch.zeros(2, dtype=torch.uint8), torch.ones(2, requires_grad=True)]
    source, target = halfstep.AdamW(params), halfstep.AdamW(params)
    source.state[params[0]]["note"] = "quantized"
    target.load_state_dict(source.state_dict())
    assert target.state[params[0]] == {"note": "quantized"}


@pytest.mark.parametrize("options", [None, FLATTENED], ids=["nested", "flattened"])
def test_a_template_without_room_for_the_average_is_refused(options, tmp_path):
    model = model_of("cd")
    source = train(model, halfstep.AdamW(model.named_parameters(), weights="split8", ema_decay=0.9, backend="portable"))
    dcp.save(get_optimizer_state_dict(*source, options=options), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match=r"ema_offset.*ema_decay"):
        load_checkpoint(*build("fp32", "cd"), tmp_path, options)
