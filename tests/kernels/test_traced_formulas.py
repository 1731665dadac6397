"""Kernels that are traced from Python compute what that Python does in float64."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
from plugin_rules import WithRule

import halfstep
from reference import noise

NAMES = ("first", "second", "third", "fourth")
MOMENTS = tuple(map(halfstep.Moment, NAMES))
# x and y are tensors, and s is a number between 0 and 1. Each is well-conditioned for any finite values.
OPERATIONS = [
    lambda x, y, s: x + y,
    lambda x, y, s: s - x * y,
    lambda x, y, s: torch.div(x, y.abs() + s),
    lambda x, y, s: s / (1 + abs(x)) - y / s,
    lambda x, y, s: x.add(y, alpha=-0.3),
    lambda x, y, s: (x * s).sub_(y),
    lambda x, y, s: x**2 - torch.pow(y, 3) / 8,
    lambda x, y, s: (x.abs() + s) ** -1.5 + (y.square() + 1) ** s,
    lambda x, y, s: (1 + s) ** x.clamp(-3, 3),
    lambda x, y, s: x / (y.square().sqrt() + s),
    lambda x, y, s: torch.rsqrt(x * x + s) * (y.abs() + s) ** 0.25,
    lambda x, y, s: torch.exp(-x.abs()) + y.clamp(max=1).expm1(),
    lambda x, y, s: (x.abs() + s).log() * torch.log1p(y * y),
    lambda x, y, s: x.tanh() - torch.sigmoid(y),
    lambda x, y, s: torch.atan2(x, y.abs() + s),
    lambda x, y, s: -x.sign() * y,
    lambda x, y, s: x.lerp(y, s),
    lambda x, y, s: torch.lerp(x, y, x.sigmoid()),
    lambda x, y, s: torch.addcmul(x, x, y, value=0.2),
    lambda x, y, s: x.addcdiv(y, x * x + 1, value=-0.5),
    lambda x, y, s: torch.clamp(x, min=-y.abs(), max=y.abs()) + y.clamp_min(s),
    lambda x, y, s: torch.maximum(x, y) - 0.5 * x.minimum(-y),
    lambda x, y, s: torch.where(x > s, y, -s * x),
    lambda x, y, s: x.where((x <= y) & ~(y < 0) | x.ge(1), 0.25),
    lambda x, y, s: (x != y).to(x.dtype) * y + torch.eq(x, x) * x,
    lambda x, y, s: x * 2 if s > 0.5 else y - x,
]
NUMBERS = [
    lambda h, step: h.beta1,
    lambda h, step: 1 - h.beta2**step,
    lambda h, step: math.sqrt(h.beta1) * math.exp(-h.beta2),
    lambda h, step: (step + 1) ** -h.beta1,
    lambda h, step: torch.tanh(h.lr + step.log()),
    lambda h, step: min(h.beta1, h.beta2) / 2,
    lambda h, step: 0.7,
]


def random_rule(seed):
    """Uses every operation once, on the arguments and on earlier results. A fifth of them go into each output."""
    choose = random.Random(seed)
    numbers = choose.sample(NUMBERS, 4)
    lines = [
        (operation, *choose.sample(range(6 + position // 2), 2), choose.randrange(4))
        for position, operation in enumerate(choose.sample(OPERATIONS, len(OPERATIONS)))
    ]

    def delta(h, step, weight, grad, moments):
        values, scalars = [weight, grad, *moments], [number(h, step) for number in numbers]
        for operation, x, y, s in lines:
            values.append(operation(values[x], values[y], scalars[s]).clamp(-3, 3))
        *moments[:], change = (sum(values[6 + part :: 5]) / 3 for part in range(5))
        return h.lr * change

    return halfstep.Rule(MOMENTS, ("beta1", "beta2"), delta)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.integration) for seed in (1, 2))])
def test_a_random_rule_matches_its_python_in_float64(seed, kernels):
    rule, param = random_rule(seed), kernels.param(noise(700, 0))
    optimizer = WithRule([param], rule, backend="fused")
    for step, (lr, beta1, beta2) in enumerate([(0.5, 0.9, 0.3), (0.25, 0.4, 0.8)], 1):
        optimizer.param_groups[0].update(lr=lr, betas=(beta1, beta2))
        moments = [noise(700, 10 * step + position) for position in range(4)]
        for name, moment in zip(NAMES, moments, strict=True):
            optimizer.set_moment(param, name, moment.to(kernels.device))
        weight, grad = param.detach().cpu().double(), noise(700, step)
        param.grad = kernels.tensor(grad)
        optimizer.step()

        h = SimpleNamespace(lr=torch.tensor(lr).double(), beta1=beta1, beta2=beta2)
        moments = [moment.double() for moment in moments]
        expected = weight + rule.delta(h, torch.tensor(step).double(), weight, grad.double(), moments)
        found = [param.detach(), *(optimizer.get_moment(param, name) for name in NAMES)]
        torch.testing.assert_close([t.cpu().double() for t in found], [expected, *moments], rtol=0, atol=2e-5)
    assert optimizer.backend == kernels.name


FUNCTIONS = {
    "exp": lambda x, y: x.exp(),
    "expm1": lambda x, y: x.expm1(),
    "log": lambda x, y: x.log(),
    "log1p": lambda x, y: x.log1p(),
    "tanh": lambda x, y: x.tanh(),
    "atan2": torch.atan2,
    "pow": torch.pow,
    "clamp": lambda x, y: torch.maximum(x, y).clamp(-2, 2),
}


def functions(h, step, weight, grad, moments):
    """The moments are two arguments and a result. Each step applies the next function."""
    moments[2] = sum(torch.where(step == at, f(*moments[:2]), 0) for at, f in enumerate(FUNCTIONS.values(), 1))
    return 0 * grad


FUNCTIONS_RULE = halfstep.Rule(MOMENTS[:3], (), functions)


def test_the_functions_are_accurate_over_all_of_fp32_and_at_its_edges(kernels):
    edges = torch.tensor([0.0, 1e-42, 1e-20, 0.3, 0.5, 1.0, 2.0, 3.0, 87.0, 89.0, 100.0, 1e30, 3e38, math.inf])
    edges = torch.cat([edges, -edges, torch.tensor([math.nan])])
    spread = [noise(1500, seed) * (10 * noise(1500, seed + 2)).exp() ** (torch.arange(1500) % 2) for seed in (0, 1)]
    x, y = torch.cat([torch.cartesian_prod(edges, edges).T, torch.stack(spread)], 1)
    param = kernels.param(torch.zeros_like(x))
    param.grad = kernels.tensor(torch.zeros_like(x))
    optimizer = WithRule([param], FUNCTIONS_RULE, backend="fused")
    optimizer.prepare()
    for name, function in FUNCTIONS.items():
        optimizer.state[param]["first"].copy_(x)
        optimizer.state[param]["second"].copy_(y)
        optimizer.step()
        torch.testing.assert_close(
            optimizer.state[param]["third"].cpu(),
            function(x.double(), y.double()).float(),
            rtol=2e-5 if name == "pow" else 5e-7,
            atol=1e-44,
            equal_nan=True,
            msg=lambda message, name=name: f"{name}: {message}",
        )
