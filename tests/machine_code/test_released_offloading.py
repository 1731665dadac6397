"""Offloaded state that the third release saved on a GPU opens whole, stays on the host and goes on."""

from dataclasses import replace

import pytest
import torch
from released import archives


@pytest.mark.virtual_gpu
@pytest.mark.parametrize("layout", ["state_dict", "pickle"])
def test_offloaded_state_goes_on(layout, virtual_gpus, tmp_path_factory, monkeypatch):
    monkeypatch.syspath_prepend(archives.DATA.parent / "released")
    from third_release_runs import offloaded_optimizer, second, train_offloaded

    folder = archives.unpacked("third_release", tmp_path_factory, "offloaded")
    expected = torch.load(folder / "expected")
    if layout == "pickle":
        optimizer = torch.load(folder / "pickle", weights_only=False)
    else:
        optimizer = offloaded_optimizer(virtual_gpus[0])
        state = torch.load(folder / "state_dict")
        optimizer.param_groups[0]["params"][0].data.copy_(state.pop("weight"))
        optimizer.load_state_dict(state)
    assert torch.equal(train_offloaded(optimizer, ()), expected["saved"])
    # That release had no floor under a factored moment, and some of these rows are quiet enough to reach it.
    rule = optimizer.rule(optimizer.param_groups[0])
    unfloored = replace(rule, factoring=replace(rule.factoring, floored=False))
    monkeypatch.setattr(optimizer, "rule", lambda group: unfloored)
    error = (train_offloaded(optimizer, second.AFTER) - expected["later"]).abs().sum()
    assert error < 0.03 * (expected["later"] - expected["saved"]).abs().sum()
    assert optimizer.backend == "cuda"
    assert all(entry["exp_avg"].is_pinned() for entry in optimizer.state.values())
