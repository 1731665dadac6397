"""What docs/migration.md says of halfstep is true."""

import re

import pytest
import torch
from hydra import compose, initialize_config_module

import halfstep
import halfstep.conf
from ecosystem.installs import CHECKOUT

PAGE = (CHECKOUT / "docs" / "migration.md").read_text(encoding="utf-8")
WORDS = {word for code in re.findall(r"`([^`\n]+)`", PAGE) for word in code.split()}


def test_every_setting_that_it_names_exists():
    known = set()
    with initialize_config_module("halfstep.conf", version_base="1.3"):
        choices = [word for word in WORDS if re.fullmatch(r"(optimizer|precision|comm|lr_scheduler)=\w+", word)]
        for choice in choices:
            config = compose("config", [choice])
            known |= {f"{group}.{key}" for group in config for key in config[group]}
    groups = "|".join(config)
    named = {word.partition("=")[0] for word in WORDS if re.fullmatch(rf"({groups})\.\w+(=\w+)?", word)}
    assert len(named) > 25
    assert named - known == {"scaler.scale", "scaler.step", "scaler.update"}  # methods


@pytest.mark.parametrize("moments", ["fp16", "int8"])
def test_torch_fails_on_scaled_moments_unless_they_are_exported(moments):
    def next_step(saved):
        param = torch.zeros(64, 128, requires_grad=True)
        stock, param.grad = torch.optim.AdamW([param]), grad
        stock.load_state_dict(saved)
        stock.step()
        return param.detach().abs().mean() / 1e-3

    param, grad = torch.zeros(64, 128, requires_grad=True), torch.linspace(1e-3, 2e-3, 128).repeat(64, 1)
    optimizer, param.grad = halfstep.AdamW([param], moments=moments), grad
    optimizer.step()
    assert next_step(optimizer.export_state_dict()) == pytest.approx(1, abs=0.02)
    with pytest.raises(TypeError, match="can't multiply sequence by non-int of type 'float'"):
        next_step(optimizer.state_dict())


def test_the_three_adams_differ_as_it_says():
    def moved(name, start, grad, steps, **options):
        param = torch.tensor([start], dtype=torch.float64, requires_grad=True)
        optimizer = getattr(halfstep, name)([param], lr=1e-3, backend="portable", **options)
        for _ in range(steps):
            param.grad = torch.full_like(param, grad)
            optimizer.step()
        return (start - param.item()) / 1e-3

    assert moved("AdamW", 0.0, 1e-8, 1) == pytest.approx(0.5)
    assert moved("FairseqAdam", 0.0, 1e-8, 1) == pytest.approx(0.03, abs=0.005)
    decays = [moved(name, 1.0, 0.0, 10, weight_decay=0.1) for name in ("AdamW", "FairseqAdam", "JukeboxAdam")]
    assert decays == pytest.approx([1, 1, 0.19], abs=0.005)


@pytest.mark.parametrize(
    ("call", "first", "window", "floor", "ceiling"),
    [
        ('build_scaler("fairseq", init_scale=2**32, scale_window=1000, min_scale=1)', 2**32, 1000, 1, torch.inf),
        ('build_scaler("jukebox", scale_factor=2, scale_window=2000)', 2**16, 2000, 0, 2**24),
    ],
    ids=["DynamicLossScaler", "amp"],
)
def test_its_recipes_scale_as_apex_does(call, first, window, floor, ceiling):
    assert f"`{call}`" in PAGE
    scaler, scale, clean = eval(call, vars(halfstep).copy()), first, 0
    param = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([param], lr=0)
    for overflow in [False] * 3 + [True] * (34 if floor else 2) + [False] * (window + 1):
        param.grad = torch.tensor([torch.inf if overflow else 1.0])
        scaler.step(optimizer)
        scaler.update()
        scale, clean = (max(scale / 2, floor), 0) if overflow else (scale, clean + 1)
        if clean == window:
            scale, clean = min(scale * 2, ceiling), 0
        assert scaler.get_scale() == scale
