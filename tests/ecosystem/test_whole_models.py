"""cast_model, parameter_groups, full_precision_state_dict and load_full_precision."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import halfstep
from halfstep.ops.portable import pieces
from halfstep.optimizers.state import low_bits

OPTIMIZERS = {
    "AdamW": lambda groups, lr: halfstep.AdamW(groups, lr=lr, backend="fused"),
    "master": lambda groups, lr: halfstep.AdamW(groups, lr=lr, weights="master", backend="fused"),
    "release": lambda groups, lr: halfstep.AdamW(groups, lr=lr, gradients="release", max_grad_norm=1, backend="fused"),
    "int8": lambda groups, lr: halfstep.AdamW(groups, lr=lr, gradients="int8", ema_decay=0.9, backend="fused"),
    "MasterWeights": lambda groups, lr: halfstep.MasterWeights(torch.optim.SGD(groups, lr=lr)),
    "flat": lambda groups, lr: halfstep.MasterWeights(groups, lambda g: torch.optim.SGD(g, lr=lr), flat=True),
}


class Net(nn.Module):
    """Has a tied, a frozen and an unused weight, a batch norm, and buffers."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.frozen, self.unused = nn.Embedding(11, 8), nn.Linear(8, 8), nn.Linear(3, 3)
        self.batch, self.norm, self.head = nn.BatchNorm1d(8), nn.LayerNorm((1, 8)), nn.Linear(8, 11)
        self.gain = nn.Parameter(torch.tensor(1.2345))
        self.head.weight = self.embed.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("frequencies", torch.rand(4))

    def forward(self):
        hidden = self.batch(self.frozen(self.embed(torch.arange(6))))
        return (self.head(self.norm(hidden[:, None])) * self.gain).float().square().mean()


def step(model, optimizer):
    optimizer.zero_grad()
    model().backward()
    optimizer.step()


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def cast_run(kind="AdamW", lr=1e-5, dtype=torch.bfloat16):
    model = halfstep.cast_model(Net().eval(), dtype)
    return model, OPTIMIZERS[kind](halfstep.parameter_groups(model), lr)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_every_bit_survives_the_cast_and_steps_at_lr_zero(kind, dtype):
    model, optimizer = cast_run(kind, 0.0, dtype)
    assert {name for name, value in model.state_dict().items() if value.dtype == torch.float32} == {
        "frequencies",
        *(f"batch.{name}" for name in ("weight", "bias", "running_mean", "running_var")),
    }
    for _ in range(3):
        saved = halfstep.full_precision_state_dict(model, optimizer)
        assert_same(saved, Net().state_dict())
        step(model, optimizer)
    assert saved["head.weight"] is saved["embed.weight"] and model.head.weight is model.embed.weight
    assert torch.equal(optimizer.full_precision(model.embed.weight), Net().embed.weight)
    assert_same(halfstep.full_precision_state_dict(model), Net().state_dict())


def test_small_steps_show_in_the_saved_copy():
    model, optimizer = cast_run()
    before = halfstep.full_precision_state_dict(model, optimizer)
    step(model, optimizer)
    moved = halfstep.full_precision_state_dict(model, optimizer)["embed.weight"] - before["embed.weight"]
    assert moved.count_nonzero() == moved.numel() and moved.abs().max() < 2e-5
    assert_same(before, Net().state_dict())


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_checkpoint_wins_over_the_kept_bits(kind):
    (model, optimizer), (resumed, second) = cast_run(kind), cast_run(kind)
    step(model, optimizer)
    resumed.load_state_dict(model.state_dict())
    second.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for _ in range(2):
        expected = halfstep.full_precision_state_dict(model, optimizer)
        assert_same(halfstep.full_precision_state_dict(resumed, second), expected)
        step(model, optimizer)
        step(resumed, second)


def test_the_kept_bits_outlast_loading_state_that_has_none():
    original = Net().eval()
    stock = torch.optim.AdamW(halfstep.parameter_groups(original), lr=0)
    step(original, stock)
    model, optimizer = cast_run()
    optimizer.load_state_dict(stock.state_dict())
    step(model, optimizer)
    assert torch.equal(optimizer.full_precision(model.embed.weight), original.embed.weight)


def test_the_moving_average_starts_from_every_bit():
    model = halfstep.cast_model(Net().eval())
    groups = halfstep.parameter_groups(model)
    groups[0].update(ema_decay=0.75, ema_warmup=False)
    optimizer = halfstep.AdamW(groups, lr=1e-5, backend="fused")
    start = halfstep.full_precision_state_dict(model, optimizer, averaged=True)
    assert_same(start, Net().state_dict())
    step(model, optimizer)
    now, averaged = (halfstep.full_precision_state_dict(model, optimizer, averaged) for averaged in (False, True))
    expected = start["embed.weight"].double().lerp(now["embed.weight"].double(), 0.25)
    torch.testing.assert_close(averaged["embed.weight"].double(), expected, rtol=0, atol=3e-7)
    assert torch.equal(averaged["head.bias"], now["head.bias"])  # its group keeps no average


def test_overwritten_rows_lose_their_kept_bits():
    model, optimizer = cast_run(lr=0.0)
    expected = Net().state_dict()
    for name in "embed.weight", "frozen.weight":
        model.get_parameter(name).data[2] = expected[name][2] = 0.5
    step(model, optimizer)
    assert_same(halfstep.full_precision_state_dict(model, optimizer), expected)


def test_a_weight_that_thaws_later_brings_its_bits():
    model = halfstep.cast_model(Net().eval())
    optimizer = halfstep.AdamW(model.parameters(), lr=0, backend="fused")
    step(model, optimizer)
    model.frozen.requires_grad_()
    step(model, optimizer)
    assert torch.equal(optimizer.full_precision(model.frozen.weight), Net().frozen.weight)


def test_kept_bits_hold_no_memory_longer_than_needed():
    models = [halfstep.cast_model(nn.Linear(4, 4)) for _ in range(2)]
    extras = [weakref.ref(low_bits.record_of(model.weight).kept["low_bits"]) for model in models]
    assert extras[0]().nbytes == 2 * 16
    halfstep.free_low_bits(models[0])
    del models[1]
    gc.collect()
    assert [extra() for extra in extras] == [None, None]
    exact, unwanted = nn.Linear(4, 4).bfloat16().float(), nn.Linear(4, 4)
    halfstep.cast_model(exact)
    halfstep.cast_model(unwanted, keep_low_bits=False)
    assert not low_bits.are_kept(exact.weight) and not low_bits.are_kept(unwanted.weight)


def test_casts_can_be_repeated_and_undone(monkeypatch):
    monkeypatch.setitem(pieces._PIECE_SIZES, "cpu", 20)
    model = Net()
    model().backward()
    expected = copy.deepcopy(model.state_dict())
    for dtype in "bf16", torch.bfloat16, torch.float16:
        halfstep.cast_model(model, dtype, keep_fp32="unused")
    assert (model.gain.grad.dtype, model.unused.weight.dtype) == (torch.float16, torch.float32)
    assert_same(halfstep.cast_model(model, torch.float32).state_dict(), expected)


def test_lazy_meta_recurrent_and_channels_last_layers_are_cast():
    layers = [nn.LazyLinear(2), nn.Linear(2, 2, device="meta"), nn.LSTM(4, 4), nn.Conv2d(3, 4, 3)]
    lazy, meta, lstm, conv = halfstep.cast_model(
        nn.ModuleList([*layers[:3], layers[3].to(memory_format=torch.channels_last)])
    )
    inputs = torch.ones(1, 4, dtype=torch.bfloat16)
    assert [len(group["params"]) for group in halfstep.parameter_groups(lazy)] == [1, 1]
    assert lazy(inputs).dtype == meta.weight.dtype == lstm(inputs)[0].dtype == torch.bfloat16
    assert conv.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_loading_sets_every_bit(kind):
    model, optimizer = cast_run(kind, lr=0.0)
    wanted = Net(seed=1).state_dict()
    halfstep.load_full_precision(model, optimizer, {f"module.{k}": v for k, v in wanted.items() if k != "head.weight"})
    step(model, optimizer)
    assert_same(halfstep.full_precision_state_dict(model, optimizer), wanted)


def test_the_kept_bits_can_be_handed_over_before_the_first_step():
    model, optimizer = cast_run()
    halfstep.load_full_precision(model, optimizer)
    assert torch.equal(optimizer.full_precision(model.embed.weight), Net().embed.weight)
    assert len(optimizer.state) == sum(param.requires_grad for param in model.parameters())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved.pop("head.bias"), r"Missing: \['head.bias'\]"),
        (lambda saved: saved.update(extra=torch.ones(1)), r"Unexpected: \['extra'\]"),
        (lambda saved: saved.update({"head.bias": torch.ones(1)}), r"head.bias has the shape \(1,\); expected \(11,\)"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(change, message):
    (model, optimizer), saved = cast_run(), Net(seed=1).state_dict()
    change(saved)
    with pytest.raises(ValueError, match=message):
        halfstep.load_full_precision(model, optimizer, saved)
    assert_same(halfstep.full_precision_state_dict(model, optimizer), Net().state_dict())


def test_compiled_models_and_several_optimizers_give_the_plain_names():
    model = halfstep.cast_model(Net().eval())
    model.norm = torch.compile(model.norm, backend="eager")
    compiled = torch.compile(model, backend="eager")
    groups = halfstep.parameter_groups(compiled)
    optimizers = [halfstep.AdamW([group], backend="fused") for group in groups]
    assert "norm.weight" in groups[1]["param_names"]
    halfstep.load_full_precision(compiled, optimizers, Net(seed=1).state_dict())
    assert_same(halfstep.full_precision_state_dict(compiled, optimizers), Net(seed=1).state_dict())


def test_groups_name_the_trainable_parameters_and_spare_biases_and_norms():
    decayed, spared = halfstep.parameter_groups(Net(), weight_decay=0.3, no_decay="unused.*")
    assert (decayed["param_names"], decayed["weight_decay"], spared["weight_decay"]) == (["embed.weight"], 0.3, 0)
    assert set(spared["param_names"]) == {
        *("gain", "head.bias"),
        *(f"{layer}.{name}" for layer in ("unused", "batch", "norm") for name in ("weight", "bias")),
    }
    assert halfstep.AdamW([decayed, spared]).param_groups[0]["param_names"] == ["embed.weight"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, _: halfstep.cast_model(model, torch.int8), "Unknown dtype"),
        (lambda model, _: halfstep.cast_model(model, keep_fp32="hed"), "'hed', which names no parameter"),
        (lambda model, _: halfstep.parameter_groups(model.frozen), "no parameter with requires_grad"),
        (lambda model, _: halfstep.parameter_groups(model.parameters()), "Expected a model"),
        (lambda _, optimizer: halfstep.full_precision_state_dict(Net(), optimizer), "trains no parameter"),
        (lambda model, optimizer: halfstep.full_precision_state_dict(model, optimizer, True), "ema_decay"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((halfstep.ConfigError, TypeError), match=message):
        call(*cast_run())
