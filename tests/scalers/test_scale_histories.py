"""Each strategy moves its scale as the original does, and within its limits."""

import copy
import io
import json
import math
import pickle
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from scaling import OPTIMIZERS, STRATEGIES, scaled_step

import halfstep
from halfstep.scalers import SCALERS

HISTORIES = json.loads((Path(__file__).parents[1] / "data" / "scalers.json").read_text())


def reloaded(scaler, fresh):
    file = io.BytesIO()
    torch.save(scaler.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return fresh


def history(scaler, overflows):
    param = torch.zeros(2, requires_grad=True)
    optimizer, scales = halfstep.AdamW([param]), []
    for overflow in overflows:
        scaled_step(scaler, optimizer, param, math.inf if overflow else 0.0)
        scales.append(scaler.get_scale())
    return scales


@pytest.mark.parametrize("reload_every", [None, 30, 1])
@pytest.mark.parametrize("kind", ["halfstep", "masters"])
@pytest.mark.parametrize("case", HISTORIES["cases"], ids=lambda case: case["scaler"])
def test_history_matches_the_original_under_real_fp16_overflows(case, kind, reload_every):
    param = torch.zeros(3, dtype=torch.float16, requires_grad=True)
    optimizer = OPTIMIZERS[kind]([param])
    scaler = halfstep.build_scaler(case["scaler"], **case["options"])
    for step, (overflow, expected) in enumerate(zip(HISTORIES["overflows"], case["expected"], strict=True)):
        if reload_every and step % reload_every == 0:
            scaler = reloaded(scaler, halfstep.build_scaler(case["scaler"], **case["options"]))
        optimizer.zero_grad()
        scaler.scale((param.float() * (1e6 if overflow else 1e-4)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert bool(scaler.last_step.skipped) == overflow
        assert scaler.get_scale() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "scale"), list(zip(STRATEGIES, [1, 128, 2**16, 2**16, 2**15, 2**16], strict=True)), ids=STRATEGIES
)
def test_first_scale(name, scale):
    assert halfstep.build_scaler(name).get_scale() == scale
    assert halfstep.build_scaler(name, init_scale=8).get_scale() == (1 if name == "none" else 8)


def test_fixed_scales_never_move():
    assert history(halfstep.build_scaler("static"), [0, 1, 1, 0]) == [128] * 4
    assert history(halfstep.build_scaler("none"), [0, 1, 1, 0]) == [1] * 4


@pytest.mark.parametrize("name", STRATEGIES[2:])
def test_scale_stays_between_the_floor_and_infinity(name):
    assert history(halfstep.build_scaler(name, init_scale=16, min_scale=3), [1] * 6)[-2:] == [3, 3]
    scales = history(halfstep.build_scaler(name, init_scale=2.0**125, scale_window=1), [0] * 6)
    assert scales[-1] == (2.0**24 if name == "jukebox" else 2.0**127)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda scaler: pickle.loads(pickle.dumps(scaler))])
def test_a_copy_goes_on_alone(duplicate):
    scaler = halfstep.build_scaler("dynamic", init_scale=4, scale_window=3)
    history(scaler, [0, 0])
    assert history(duplicate(scaler), [0, 1]) == [8, 4]
    assert history(scaler, [1]) == [2]


def test_dynamic_continues_from_torch_grad_scaler():
    state = {**torch.amp.GradScaler("cpu", init_scale=32.0).state_dict(), "_growth_tracker": 1999}
    scaler = halfstep.build_scaler("dynamic")
    scaler.load_state_dict(state)
    assert history(scaler, [0]) == [64]
    with pytest.raises(ValueError, match="GradScaler"):
        halfstep.build_scaler("fairseq").load_state_dict(state)


def test_a_fixed_scale_is_not_overruled_by_a_checkpoint():
    assert reloaded(halfstep.build_scaler("static"), halfstep.build_scaler("static", init_scale=4)).get_scale() == 4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"strategy": "FairseqScaler"}, "FairseqScaler"),
        ({"scale": math.nan}, "saved scale"),
        ({"scale": 0.0}, "saved scale"),
        ({"clean_steps": None}, "clean_steps"),
    ],
)
def test_damaged_state_is_refused_and_changes_nothing(damage, message):
    scaler = halfstep.build_scaler("dynamic")
    before = scaler.state_dict()
    with pytest.raises(ValueError, match=message):
        scaler.load_state_dict({**before, "scale": 2.0, **damage})
    assert scaler.state_dict() == before


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dinamic", {}, "Did you mean 'dynamic'"),
        ("dynamic", {"scale_windw": 3}, "Did you mean 'scale_window'"),
        ("dynamic", {"scale_window": 0}, "scale_window"),
        ("dynamic", {"scale_factor": 1}, "scale_factor"),
        ("dynamic", {"init_scale": 1, "min_scale": 2}, "at least min_scale"),
        ("static", {"init_scale": -1}, "init_scale"),
        ("static", {"init_scale": math.inf}, "init_scale"),
        ("fairseq", {"tolerance": 1.5}, "tolerance"),
        ("fairseq", {"threshold": 1e9}, "threshold"),
        ("hysteresis", {"hysteresis": 0}, "hysteresis"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(halfstep.ConfigError, match=message):
        halfstep.build_scaler(name, **options)


def test_a_downstream_strategy_needs_only_public_names(monkeypatch):
    monkeypatch.setattr(SCALERS, "_entries", dict(SCALERS._entries))

    @dataclass
    class BackoffConfig(halfstep.ScalerConfig):
        divisor: float = 4.0

    @halfstep.register_scaler("test_backoff", dataclass=BackoffConfig)
    class Backoff(halfstep.LossScaler):
        def __init__(self, init_scale, divisor):
            super().__init__(init_scale, min_scale=1.0, counters={"overflows": 0})
            self.divisor = divisor

        def advance(self, state, overflow):
            scale = torch.where(overflow, state["scale"] / self.divisor, state["scale"])
            return {"scale": scale, "overflows": state["overflows"] + overflow}

    scaler = halfstep.build_scaler(BackoffConfig(init_scale=32))
    assert history(scaler, [0, 1, 1, 1]) == [32, 8, 2, 1]
    assert scaler.state_dict()["overflows"] == 3
