"""Runs that bitsandbytes and torchao began and saved continue in halfstep."""

import io

import pytest
import torch

import halfstep

# Blocks that cross rows and end short, whole blocks, and a tensor too small for 8 bits.
SHAPES = [(50, 201), (32, 256), (70,)]


def their_optimizer(name, params):
    if name.startswith("bnb."):
        from bitsandbytes import optim
    else:
        from torchao import optim
    return getattr(optim, name.partition(".")[2])(params, lr=2e-3, betas=(0.8, 0.95), weight_decay=0.1)


def step(optimizer, params, seed):
    """How far the weights moved. Gradients vary a hundredfold along a row."""
    generator = torch.Generator().manual_seed(seed)
    before = torch.cat([param.detach().flatten() for param in params])
    for param in params:
        param.grad = (torch.randn(param.shape, generator=generator) + 0.5) * torch.logspace(-2, 0, param.shape[-1])
    with torch.compiler.set_stance("force_eager"):  # torchao would compile for a minute
        optimizer.step()
    return torch.cat([param.detach().flatten() for param in params]) - before


def continued(name, make_ours):
    """The size of the difference between the two next steps, as a share of theirs."""
    torch.manual_seed(0)
    params = [torch.randn(shape, requires_grad=True) for shape in SHAPES]
    theirs = their_optimizer(name, params)
    for seed in range(20):
        step(theirs, params, seed)
    torch.save(theirs.state_dict(), file := io.BytesIO())
    copies = [param.detach().clone().requires_grad_() for param in params]
    ours = make_ours(copies)
    ours.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert all(type(value) is torch.Tensor for state in ours.state.values() for value in state.values())
    expected = step(theirs, params, 20)
    return float((step(ours, copies, 20) - expected).norm() / expected.norm())


@pytest.mark.integration
@pytest.mark.parametrize(("moments", "bound"), [("fp32", 1e-3), ("fp16", 2e-3), ("int8", 0.05)])
@pytest.mark.parametrize("name", ["bnb.AdamW8bit", "bnb.AdamW32bit", "torchao.AdamW8bit", "torchao.AdamW4bit"])
def test_the_next_step_is_the_one_that_they_would_take(name, moments, bound):
    gap = continued(name, lambda params: halfstep.AdamW(params, moments=moments, backend="fused"))
    assert gap < bound


@pytest.mark.integration
def test_bitsandbytes_lion_continues_too():
    assert continued("bnb.Lion8bit", lambda params: halfstep.Lion(params, backend="fused")) < 1e-3


def bitsandbytes_state(size=256, **changes):
    """Flat, as before its tensors were nested. Each value is the number of its block, from 1."""
    scales = torch.arange(1.0, -(-5000 // size) + 1)
    parts = {
        "state": torch.full((50, 100), 255, dtype=torch.uint8),
        "qmap": torch.linspace(0, 1, 256),
        "absmax": scales,
    }
    state = {"step": 3, **{f"{name}{number}": part for name, part in parts.items() for number in (1, 2)}, **changes}
    state = {key: value for key, value in state.items() if value is not None}
    return {"state": {0: state}, "param_groups": [{"params": [0], "lr": 0.5}]}


@pytest.mark.parametrize("size", [256, 2048])
def test_older_layouts_of_bitsandbytes_are_read(size):
    param = torch.zeros(50, 100, requires_grad=True)
    optimizer = halfstep.AdamW([param])
    optimizer.load_state_dict(bitsandbytes_state(size))
    assert optimizer.state[param].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert torch.equal(optimizer.state[param]["exp_avg_sq"].flatten(), torch.arange(5000) // size + 1.0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state2": None}, "has 1 of bitsandbytes' moments, but this optimizer keeps 2"),
        ({"state1": torch.ones(50, 100)}, "something has cast it"),
        ({"state1": torch.ones(100, 50, dtype=torch.uint8)}, r"of shape \(100, 50\)"),
        ({"state1": torch.ones(100, 50, dtype=torch.uint8).T}, "non-contiguous"),
        ({"absmax2": None}, "block-wise"),
        ({"absmax1": torch.ones(7)}, r"has 5000 codes.*absmax1. 7"),
    ],
)
def test_state_that_cannot_be_read_is_refused_whole(changes, message):
    optimizer = halfstep.AdamW([torch.zeros(50, 100, requires_grad=True)])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(bitsandbytes_state(**changes))
    assert not optimizer.state and optimizer.param_groups[0]["lr"] == 1e-3
