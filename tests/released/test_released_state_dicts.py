"""The first saved format of the scalers, MasterWeights and BMUF, which every later release must go on from.

Never write these files again. A new format gets new files beside them.
"""

import json
import math
from pathlib import Path

import pytest
import torch
from distributed.gloo_ranks import on_ranks

import halfstep

DATA = Path(__file__).parents[1] / "data" / "scaling_v1"
SCALERS = json.loads((DATA / "scalers.json").read_text())


def scales_after(scaler, overflows):
    param = torch.zeros(1, requires_grad=True)
    optimizer, scales = halfstep.AdamW([param]), []
    for overflow in overflows:
        param.grad = torch.tensor([math.inf if overflow else 0.0])
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


def masters_on(weights, flat=False):
    params = [weight.clone().requires_grad_() for weight in weights]
    return params, halfstep.MasterWeights(params, lambda groups: torch.optim.AdamW(groups, lr=0.01), flat=flat)


def train(params, optimizer, steps, bmuf=None):
    for step in steps:
        for param in params:
            param.grad = ((torch.arange(param.numel()) * step % 7 - 3) / 4).view(param.shape).to(param.dtype)
        optimizer.step()
        if bmuf:
            bmuf.step()
    return [optimizer.full_precision(param) for param in params]


@pytest.mark.parametrize("case", SCALERS, ids=lambda case: case["scaler"])
def test_a_scaler_goes_on(case):
    scaler = halfstep.build_scaler(case["scaler"], **case["options"])
    scaler.load_state_dict(case["state"])
    assert scales_after(scaler, case["overflows"]) == case["expected"]


@pytest.mark.parametrize("flat", [False, True])
def test_master_weights_go_on(flat):
    saved = torch.load(DATA / ("flat_masters.pt" if flat else "masters.pt"), weights_only=True)
    params, optimizer = masters_on(saved["weights"], flat)
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(train(params, optimizer, range(5, 10)), saved["expected"], rtol=0, atol=1e-6)


@on_ranks(1)
def test_bmuf_goes_on():
    saved = torch.load(DATA / "bmuf.pt", weights_only=True)
    params, optimizer = masters_on(saved["weights"])
    bmuf = halfstep.BMUF(optimizer, global_sync_iter=3, warmup_iterations=1)
    optimizer.load_state_dict(saved["optimizer"])
    bmuf.load_state_dict(saved["bmuf"])
    torch.testing.assert_close(train(params, optimizer, range(5, 10), bmuf), saved["expected"], rtol=0, atol=1e-6)
