"""A small regression problem for the frameworks to train, and the float64 run that they must reproduce."""

from dataclasses import dataclass, field

import torch
from torch import nn

STEPS, BATCH, LR, CLIP = 8, 4, 1e-2, 0.05
CPU_KERNELS = {"backend": "fused"}


@dataclass(frozen=True)
class Setting:
    dtype: torch.dtype
    options: dict = field(default_factory=dict)
    state_dtypes: tuple = ()  # of the first weight's state, to show that no wrapper has cast it

    def __str__(self):
        return "-".join([str(self.dtype).removeprefix("torch."), *self.options.values()])


FP32 = Setting(torch.float32, {}, (torch.float32,))
SETTINGS = [
    FP32,
    Setting(torch.bfloat16, {"moments": "int8"}, (torch.int8, torch.uint8, torch.int16)),
    Setting(torch.bfloat16, {"moments": "fp16", "weights": "master"}, (torch.float16, torch.float32)),
]


class Regression(nn.Module):
    """The first weight is large enough for block-scaled moments."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))

    def forward(self, inputs, labels):
        outputs = self.layers(inputs.to(self.layers[0].weight.dtype))
        return {"loss": (outputs - labels).square().mean()}


def samples():
    """Exact in bf16, so that it does not matter where a framework casts them."""
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(STEPS * BATCH, 64, generator=generator).bfloat16().float()
    return [{"inputs": row, "labels": row[:2] * 2} for row in inputs]


def loader():
    return torch.utils.data.DataLoader(samples(), batch_size=BATCH)


def linear_decay(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)


def reference(schedule=linear_decay, clip=CLIP, lr=LR, **options):
    """The model after torch's own AdamW in float64."""
    model = Regression().double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, **options)
    scheduler = schedule(optimizer)
    for batch in loader():
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
        scheduler.step()
    return model


def assert_follows(model, expected):
    for param, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(param.detach().double(), wanted.detach(), rtol=0, atol=2e-5)


def assert_trained(model, optimizer, setting):
    """fp32 matches the reference. bf16 gradients differ from it, so there the distance travelled is compared."""
    assert optimizer.backend == "cpu"
    state = optimizer.state[next(model.parameters())]
    assert int(state["step"]) == STEPS
    assert set(setting.state_dtypes) <= {value.dtype for value in state.values()}
    expected = reference()
    if setting.dtype == torch.float32:
        assert_follows(model, expected)
        return
    start = flat(Regression().to(setting.dtype).parameters())
    moved = flat(map(optimizer.full_precision, model.parameters())) - start
    wanted = flat(expected.parameters()) - flat(Regression().parameters())
    assert (moved - wanted).norm() < 0.05 * wanted.norm()


def assert_same_run(model, optimizer, other_model, other_optimizer):
    for param, other in zip(model.parameters(), other_model.parameters(), strict=True):
        assert torch.equal(param, other)
        torch.testing.assert_close(optimizer.state[param], other_optimizer.state[other], rtol=0, atol=0)


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])
