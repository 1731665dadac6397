"""Rules that a downstream project writes in Python run as machine code, and match their papers."""

import math
from types import SimpleNamespace

import pytest
import torch
from plugin_rules import ADEMAMIX, CAUTIOUS_ADAMW, WithRule

import halfstep
from reference import Reference, assert_matches, noise, take_steps

SHAPES = ((33, 131), (77,))
LR, B1, B2, B3, EPS, WD, ALPHA, WARMUP = 0.1, 0.9, 0.99, 0.999, 1e-8, 0.1, 5.0, 3.0


class Paper(Reference):
    def _change(self, p, state, g):
        t = state["t"] = state["t"] + 1
        m = state["m"] = B1 * state["m"] + (1 - B1) * g
        v = state["v"] = B2 * state["v"] + (1 - B2) * g * g
        m_hat, root = m / (1 - B1**t), (v / (1 - B2**t)).sqrt() + EPS
        if self.name == "cautious":
            mask = (m * g > 0).double()
            return -LR * (m_hat / root * mask / mask.mean() + WD * p)
        ln1, ln3 = math.log(B1), math.log(B3)
        b3 = B3 if t >= WARMUP else math.exp(ln1 * ln3 / ((1 - t / WARMUP) * ln3 + t / WARMUP * ln1))
        slow = state["slow"] = b3 * state.get("slow", 0) + (1 - b3) * g
        return -LR * ((m_hat + min(t * ALPHA / WARMUP, ALPHA) * slow) / root + WD * p)


@pytest.mark.parametrize(("name", "rule"), [("ademamix", ADEMAMIX), ("cautious", CAUTIOUS_ADAMW)], ids=["mix", "mask"])
def test_it_matches_its_paper(name, rule, gpu):
    params = [noise(shape, 0).to(gpu).requires_grad_() for shape in SHAPES]
    numbers = {"alpha": ALPHA, "warmup": WARMUP}
    optimizer = WithRule(params, rule, LR, numbers, max_grad_norm=10.0, backend="fused")
    paper = Paper(name, params, max_grad_norm=10.0)
    take_steps(optimizer, range(4), paper)
    assert optimizer.backend == "cuda"
    assert_matches(optimizer, paper, atol=5e-6)


def _functions(h, step, weight, grad, moments):
    moments[0] = torch.atan2(grad, weight) + torch.tanh(grad) * (1 + weight**2).log()
    return -h.lr * torch.exp(-grad.abs()) * (grad.abs() + 0.5) ** h.beta1 * step**-h.beta2


def test_the_functions_run_as_machine_code(gpu):
    weight, grad = noise(999, 0), noise(999, 1)
    param = weight.to(gpu).requires_grad_()
    param.grad = grad.to(gpu)
    rule = halfstep.Rule((halfstep.Moment("values"),), ("beta1", "beta2"), _functions)
    optimizer = WithRule([param], rule, backend="fused")
    optimizer.step()
    moments, h = [None], SimpleNamespace(lr=0.1, beta1=B1, beta2=B2)
    expected = weight + _functions(h, 1.0, weight.double(), grad.double(), moments)
    found = [tensor.cpu().double() for tensor in (param.detach(), optimizer.get_moment(param, "values"))]
    torch.testing.assert_close(found, [expected, *moments], rtol=0, atol=2e-6)


def test_normuons_rows_stay_on_the_gpu_while_the_rest_is_offloaded(gpu):
    options = {"lr": 0.02, "ns_coefficients": "polar_express", "row_beta": 0.9, "cautious_decay": True}
    param = noise((32, 1024), 0).to(gpu).requires_grad_()
    optimizer = halfstep.Muon([param], offload=True, matmul_dtype="fp32", backend="fused", **options)
    reference = Reference("Muon", [param], **options)
    take_steps(optimizer, [1], reference)
    optimizer.load_state_dict(optimizer.state_dict())
    take_steps(optimizer, [2], reference)
    assert_matches(optimizer, reference)
    assert optimizer.state[param]["momentum_buffer"].is_cpu and optimizer.state[param]["row_avg_sq"].device == gpu
