"""Saving, loading, converting and copying an optimizer."""

import copy
import io
import itertools
import pickle
from pathlib import Path

import pytest
import torch

import halfstep
from halfstep.optimizers import state_bytes
from reference import Reference, assert_matches, noise, params_of, snapshot, take_steps

MOMENTS = ["fp32", "bf16", "fp16", "int8"]
WEIGHTS = ["native", "master", "split16", "split8", "kahan"]
# The share of a value that one rounding to each format may lose; for scaled moments, of the block's largest.
RESOLUTION = {"fp32": 0, "bf16": 2**-8, "fp16": 2**-10, "int8": 2**-6}
RESOLUTION |= {"native": 2**-8, "master": 2**-23, "split16": 2**-23, "split8": 2**-15, "kahan": 2**-15}
STORED = Path(__file__).parents[1] / "data" / "optimizer_v1"


def build(values=None, backend="portable", device="cpu", cls=halfstep.AdamW, **options):
    values = values or [noise((21, 200), 0, torch.bfloat16), noise(5, 1, torch.bfloat16)]
    params = [value.detach().clone().to(device).requires_grad_() for value in values]
    return cls(params, **{"lr": 0.01, **options}, backend=backend)


def trained(**options):
    optimizer = build(**options)
    take_steps(optimizer, (1, 2))
    return optimizer


def serialised(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def through_a_file(optimizer):
    return torch.load(io.BytesIO(serialised(optimizer.state_dict())), weights_only=True)


def assert_same_values(actual, expected, moments, weights):
    ours, theirs = actual.export_state_dict()["state"], expected.export_state_dict()["state"]
    for index, (param, other) in enumerate(zip(params_of(actual), params_of(expected), strict=True)):
        assert ours[index]["step"] == theirs[index]["step"]
        for key in "exp_avg", "exp_avg_sq":
            moment = theirs[index][key]
            torch.testing.assert_close(ours[index][key], moment, rtol=0, atol=RESOLUTION[moments] * moment.abs().max())
        weight = expected.full_precision(other)
        torch.testing.assert_close(actual.full_precision(param), weight, rtol=RESOLUTION[weights], atol=0)


@pytest.mark.parametrize(("moments", "weights"), list(zip([*MOMENTS, "int8"], WEIGHTS, strict=True)))
def test_a_reloaded_optimizer_continues_bit_for_bit(moments, weights, backend):
    options = {"moments": moments, "weights": weights, "backend": backend.option, "device": backend.device}
    unbroken = trained(seed=7, max_grad_norm=1.0, **options)
    resumed = build(params_of(unbroken), lr=0.5, **options)
    resumed.load_state_dict(through_a_file(unbroken))
    for optimizer in unbroken, resumed:
        take_steps(optimizer, (3, 4))
    assert snapshot(resumed) == snapshot(unbroken)


def test_state_moves_between_backends(kernels):
    fused = trained(backend=kernels.option, device=kernels.device)
    portable = build(params_of(fused))
    portable.load_state_dict(through_a_file(fused))
    assert snapshot(portable) == snapshot(fused) and portable.backend == "portable"
    take_steps(portable, (3,))
    take_steps(fused, (3,))
    returned = build(params_of(portable), kernels.option, kernels.device)
    returned.load_state_dict(through_a_file(portable))
    weights = [optimizer.full_precision(params_of(optimizer)[0]) for optimizer in (returned, fused)]
    torch.testing.assert_close(*weights, rtol=0, atol=5e-7)


def test_every_format_converts_to_every_other():
    formats = list(zip(itertools.cycle(MOMENTS), WEIGHTS))
    for source_formats, (moments, weights) in itertools.product(formats, repeat=2):
        source = trained(**dict(zip(("moments", "weights"), source_formats, strict=True)))
        target = build(params_of(source), moments=moments, weights=weights)
        target.load_state_dict(through_a_file(source))
        assert all(map(torch.equal, params_of(target), params_of(source)))
        assert state_bytes(target) == state_bytes(trained(moments=moments, weights=weights))
        assert_same_values(target, source, moments, weights)


@pytest.mark.parametrize("name", ["fp32-master", "bf16-kahan", "fp16-split16", "int8-split8", "int8-native"])
def test_stored_state_of_version_1_loads_whole(name, backend):
    stored = torch.load(STORED / f"{name}.pt", weights_only=True)
    moments, weights = name.split("-")
    optimizer = build(stored["params"], backend.option, backend.device, moments=moments, weights=weights, lr=0.5)
    optimizer.load_state_dict(stored["state_dict"])
    assert stored["state_dict"]["param_groups"][0]["format_version"] == 1 and optimizer.param_groups[0]["lr"] == 0.01
    param = params_of(optimizer)[0]
    decoded = {**optimizer.export_state_dict()["state"][0], "weight": optimizer.full_precision(param)}
    for key, expected in stored["first_rows"].items():
        torch.testing.assert_close(decoded[key][:2].cpu(), expected, rtol=1e-6, atol=0)
    take_steps(optimizer, (3,))
    assert optimizer.state[param]["step"] == 3


@pytest.mark.parametrize("layout", ["torch", "fairseq", "apex"])
def test_other_libraries_state_continues(layout, backend):
    theirs = torch.optim.AdamW([noise((9, 7), 0).requires_grad_()], lr=0.02, betas=(0.8, 0.9), amsgrad=True)
    reference = Reference("AdamW", params_of(theirs), lr=0.02, betas=(0.8, 0.9), amsgrad=True, max_grad_norm=None)
    take_steps(theirs, (1, 2), reference)
    saved = copy.deepcopy(theirs.state_dict())
    if layout == "fairseq":
        saved["state"][0]["step"], saved["param_groups"][0]["max_grad_norm"] = 2, 0.0
    elif layout == "apex":
        saved["param_groups"][0]["step"] = int(saved["state"][0].pop("step"))
    ours = build(params_of(theirs), backend.option, backend.device, max_grad_norm=2.0)
    ours.load_state_dict(saved)
    reference.options["max_grad_norm"] = 2.0
    take_steps(ours, (3, 4), reference)
    assert_matches(ours, reference)


def test_anyprecision_state_brings_its_compensation():
    state = {"step": torch.tensor(5.0), "exp_avg": torch.tensor([0.5]), "exp_avg_sq": torch.tensor([0.25])}
    state = {key: value.bfloat16() for key, value in {**state, "compensation": torch.tensor([2**-10])}.items()}
    group = {"params": [0], "lr": 0.1, "use_kahan_summation": True, "momentum_dtype": torch.bfloat16}
    for cls, options in (halfstep.AnyPrecisionAdamW, {"use_kahan_summation": True}), (halfstep.AdamW, {}):
        optimizer = build([torch.ones(1, dtype=torch.bfloat16)], cls=cls, **options)
        optimizer.load_state_dict({"state": {0: state}, "param_groups": [group]})
        assert optimizer.full_precision(params_of(optimizer)[0]).item() == 1 + 2**-10


def test_torch_continues_from_exported_state():
    ours = trained(moments="int8", weights="split8", amsgrad=True)
    masters = [ours.full_precision(param).requires_grad_() for param in params_of(ours)]
    theirs = torch.optim.AdamW(masters)
    theirs.load_state_dict(ours.export_state_dict())
    before = snapshot(ours)
    for master, param in zip(masters, params_of(ours), strict=True):
        master.grad = param.grad.float()
    theirs.step()
    assert snapshot(ours) == before
    ours.step()
    torch.testing.assert_close(ours.full_precision(params_of(ours)[0]), masters[0].detach(), rtol=2**-15, atol=1e-6)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_is_independent_and_keeps_its_options(duplicate, backend):
    original = build(backend=backend.option, device=backend.device, moments="int8", weights="split8", max_grad_norm=1)
    torch.optim.lr_scheduler.StepLR(original, 1)
    take_steps(original, (1,))
    twin, before = duplicate(original), snapshot(original)
    take_steps(twin, (2,))
    assert snapshot(original) == before
    take_steps(original, (2,))
    assert snapshot(original) == snapshot(twin)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_loads_state_and_adds_groups_like_the_original(duplicate):
    original = trained()
    twin = duplicate(build(params_of(original)))
    twin.load_state_dict(original.state_dict())
    assert snapshot(twin) == snapshot(original) and twin.defaults == original.defaults


def test_entries_that_belong_to_no_parameter_are_saved_and_loaded():
    source, target = trained(), build()
    extras = {"counter": 1, "history": {"losses": [2.0], "step": 3}}
    source.state.update(extras)
    take_steps(source, (3,))
    target.load_state_dict(through_a_file(source))
    assert {key: target.state[key] for key in extras} == extras and state_bytes(target) == state_bytes(source)


def test_bytes_per_param_counts_gradients_in_their_own_dtype():
    optimizer = build([torch.zeros(128, 128, dtype=torch.bfloat16)], moments="int8", weights="split8")
    if not hasattr(torch.Tensor, "grad_dtype"):
        pytest.skip("this torch has no grad_dtype")
    params_of(optimizer)[0].grad_dtype = torch.float32
    assert optimizer.bytes_per_param() == 9.0625


def test_loading_shares_no_memory():
    source = trained()
    target, before = build(params_of(source)), snapshot(source)
    target.load_state_dict(state_dict=source.state_dict())
    take_steps(target, (3,))
    assert snapshot(source) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s["state"][1].update(exp_avg=torch.zeros(4)), r"parameter 1 of group 0.*shape \(4,\)"),
        (lambda s: s["state"][0].update(exp_avg_block_scale=torch.zeros(21, 1)), r"exp_avg_block_scale.*\(21, 2\)"),
        (lambda s: s["state"][0].pop("exp_avg_block_scale"), "dropped a part"),
        (lambda s: s["state"][0].update(exp_avg=s["state"][0]["exp_avg"].float()), "has cast it"),
        (lambda s: s["state"][1].update(step=-1), "expected a count"),
        (lambda s: s["param_groups"][0].update(format_version=3), "format version 3.*Upgrade"),
        (lambda s: s["param_groups"][0].update(lr=float("nan")), "lr must be"),
        (lambda s: s["param_groups"][0]["params"].pop(), r"\[1\] parameters.*\[2\]"),
        (lambda s: s["state"].update({"1": s["state"].pop(1)}), "entry '1', which none of its groups lists"),
        (lambda s: s.pop("state"), "'state' and 'param_groups'"),
    ],
)
def test_damaged_state_is_refused_and_changes_nothing(damage, message):
    saved = through_a_file(trained(moments="int8", lr=0.3))
    damage(saved)
    optimizer = trained(moments="int8")
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert snapshot(optimizer) == before and optimizer.param_groups[0]["lr"] == 0.01


def test_another_optimizers_state_is_refused():
    sgd = torch.optim.SGD(params_of(build()), momentum=0.9)
    take_steps(sgd, (1,))
    with pytest.raises(ValueError, match="parameter 0 of group 0"):
        build().load_state_dict(sgd.state_dict())


@pytest.mark.parametrize("moments", ["fp16", "int8", "int4"])
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_torch_fails_on_codes_before_it_moves_a_weight(moments, name, options, kind):
    ours = trained(values=[noise((33, 131), 0)], cls=getattr(halfstep, name), moments=moments, **options)
    (param,) = params_of(ours)
    before, stock = param.clone(), getattr(torch.optim, name)([param], **options)
    stock.load_state_dict(through_a_file(ours))
    stock.param_groups[0].update(kind)
    with pytest.raises((TypeError, RuntimeError)):
        stock.step()
    assert torch.equal(param, before)


def test_loading_leaves_an_earlier_state_dict_as_it_was():
    optimizer, other = trained(), trained(lr=0.5, betas=(0.5, 0.5))
    before, earlier = snapshot(optimizer), optimizer.state_dict()
    optimizer.load_state_dict(other.state_dict())
    optimizer.load_state_dict(earlier)
    assert snapshot(optimizer) == before


def test_loading_never_drops_an_average_in_silence():
    stopped = trained(ema_decay=0.9)
    stopped.param_groups[0]["ema_decay"] = None
    with pytest.warns(UserWarning, match="moving average is dropped"):
        build(params_of(stopped)).load_state_dict(stopped.state_dict())
    averaging = build(params_of(stopped), ema_decay=0.5)
    averaging.load_state_dict(stopped.state_dict())
    assert averaging.param_groups[0]["ema_decay"] == 0.5
    assert torch.equal(*(each.state[params_of(each)[0]]["ema_offset"] for each in (averaging, stopped)))


def test_hooks_run_and_foreign_keys_survive():
    optimizer, calls = trained(), []
    optimizer.state[params_of(optimizer)[0]]["note"] = "kept"
    optimizer.register_load_state_dict_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_load_state_dict_post_hook(lambda *_: calls.append("post"))
    optimizer.load_state_dict(through_a_file(optimizer))
    assert calls == ["pre", "post"] and optimizer.state[params_of(optimizer)[0]]["note"] == "kept"


@pytest.mark.parametrize(
    ("cls", "dtype", "options", "cost"),
    [
        (halfstep.AdamW, torch.bfloat16, {"moments": "fp16"}, 10.0625),
        (halfstep.AdamW, torch.bfloat16, {"moments": "int8", "weights": "split8"}, 7.0625),
        (halfstep.AdamW, torch.bfloat16, {"moments": "int8", "weights": "native"}, 6.0625),
        (halfstep.AnyPrecisionAdamW, torch.bfloat16, {"use_kahan_summation": True}, 10),
        (halfstep.AnyPrecisionAdamW, torch.bfloat16, {"momentum_dtype": torch.float32}, 10),
        (halfstep.AnyPrecisionAdamW, torch.bfloat16, {"moments": "fp32", "weights": "split16"}, 14),
        (halfstep.LAMB, torch.float32, {}, 16),
    ],
)
def test_state_and_checkpoint_take_the_promised_bytes(cls, dtype, options, cost):
    optimizer = build([torch.zeros(512, 1024, dtype=dtype)], cls=cls, **options)
    assert optimizer.bytes_per_param() == cost
    optimizer.prepare()
    state = (cost - 2 * dtype.itemsize) * 512 * 1024
    assert state_bytes(optimizer) == state + 8
    assert len(serialised(optimizer.state_dict())) < state + 5000


def test_only_torchs_own_fake_step_is_taken_for_one():
    def _init_optim_state(optimizer):
        take_steps(optimizer, (1,))

    _init_optim_state(optimizer := build())
    assert optimizer.state[params_of(optimizer)[0]]["step"] == 1
