"""One optimizer whose groups follow different rules, with different numbers of moments and passes."""

import math

import pytest
import torch

import halfstep
from reference import Reference, noise, params_of, snapshot, take_steps

# Options under which the three differ by far more than the tolerance.
SHARED = {"lr": 0.02, "betas": (0.9, 0.5), "eps": 0.01, "weight_decay": 0.1}
RULES = {"AdamW": {"amsgrad": True}, "LAMB": {}, "JukeboxAdam": {}}


class Mixed(halfstep.FusedOptimizer):
    def __init__(self, groups, **options):
        models = {name: getattr(halfstep, name)([torch.ones(1)], **SHARED, **own) for name, own in RULES.items()}
        self.rules = {name: model.rule(model.param_groups[0]) for name, model in models.items()}
        super().__init__(groups, {**models["LAMB"].defaults, "algorithm": "AdamW"}, **options)

    def rule(self, group):
        return self.rules[group["algorithm"]]


def build(backend, **options):
    groups = [
        {
            "params": [backend.param(noise((33, 130), seed), torch.bfloat16), backend.param(noise(7, seed))],
            "algorithm": name,
        }
        for seed, name in enumerate(RULES)
    ]
    return Mixed(groups, max_grad_norm=3.0, backend=backend.option, **options)


def test_each_group_follows_its_own_rule_under_one_norm(backend):
    optimizer = build(backend)
    references = [
        Reference(name, group["params"], **SHARED, **RULES[name], max_grad_norm=None)
        for name, group in zip(RULES, optimizer.param_groups, strict=True)
    ]
    for step in range(1, 5):
        take_steps(optimizer, (step,), scale=2.0)
        norm = math.hypot(*(float(param.grad.double().norm()) for param in params_of(optimizer))) / 2
        assert float(optimizer.last_step.grad_norm) == pytest.approx(norm, rel=1e-6)
        for reference, group in zip(references, optimizer.param_groups, strict=True):
            reference.step([param.grad for param in group["params"]], scale=2 * norm / 3)
    actual = [optimizer.full_precision(param).cpu().double() for param in params_of(optimizer)]
    torch.testing.assert_close(actual, [w for reference in references for w in reference.weights], rtol=0, atol=2e-6)
    assert ["max_exp_avg_sq" in optimizer.state[param] for param in params_of(optimizer)[::2]] == [True, False, False]
    assert optimizer.backend == backend.name


def test_all_rules_skip_together_and_resume_bit_for_bit(backend):
    unbroken, resumed = (build(backend, moments="int8", weights="split8") for _ in range(2))
    take_steps(unbroken, (1, 2))
    for param, other in zip(params_of(resumed), params_of(unbroken), strict=True):
        param.data.copy_(other)
    resumed.load_state_dict(unbroken.state_dict())
    params_of(unbroken)[-1].grad[0] = math.inf
    unbroken.step()
    for optimizer in unbroken, resumed:
        take_steps(optimizer, (3,))
    assert snapshot(resumed) == snapshot(unbroken)
