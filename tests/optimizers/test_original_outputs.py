"""Each rule reproduces the implementation that it replaces."""

import json
from pathlib import Path

import pytest
import torch

import halfstep

DATA = Path(__file__).parents[1] / "data"
UPDATES = json.loads((DATA / "updates.json").read_text())


@pytest.mark.parametrize("case", UPDATES["cases"], ids=lambda case: case["optimizer"])
def test_updates_match_the_original(case, backend):
    params = [backend.param(values) for values in UPDATES["params"]]
    optimizer = getattr(halfstep, case["optimizer"])(params, **case["options"], backend=backend.option)
    for grads in UPDATES["grads"]:
        for param, grad in zip(params, grads, strict=True):
            param.grad = backend.tensor(grad)
        optimizer.step()
    assert optimizer.backend == backend.name
    for param, expected in zip(params, case["expected"], strict=True):
        torch.testing.assert_close(param.detach().cpu(), torch.tensor(expected), rtol=0, atol=5e-6)


@pytest.mark.parametrize("spelling", ["scale_{}", "{}_scale"], ids=["jukebox", "fairseq"])
def test_training_continues_from_fp16_statistics(spelling, backend):
    case = json.loads((DATA / "jukebox_checkpoint.json").read_text())
    state = {"step": case["state"]["step"]}
    for key in "exp_avg", "exp_avg_sq":
        state[key] = torch.tensor(case["state"][key], dtype=torch.float16)
        state[spelling.format(key)] = case["state"][f"scale_{key}"]
    param = backend.param(case["param"], torch.float16)
    optimizer = halfstep.JukeboxAdam([param], moments="fp16", backend=backend.option)
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [{**case["group"], "params": [0]}]})
    param.grad = backend.tensor(case["grad"], torch.float16)
    optimizer.step()
    assert torch.equal(param.detach().cpu(), torch.tensor(case["expected"], dtype=torch.float16))
