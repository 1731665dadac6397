"""The two values of `ema_storage`."""

import math

import pytest
import torch

import halfstep
from reference import noise, params_of, take_steps


def build(backend, storage, **options):
    params = [backend.param(noise((9, 131), 0), torch.bfloat16)]
    group = {"params": params, "ema_storage": storage, "weights": "split8"}
    return halfstep.AdamW([group], lr=0.02, ema_decay=0.7, backend=backend.option, **options)


def average_of(optimizer):
    return optimizer.full_precision(params_of(optimizer)[0], averaged=True).cpu()


def test_changes_below_half_an_ulp_add_up(backend):
    param, steps = backend.param(torch.full((2048,), 1.5)), 50
    optimizer = halfstep.SGD([param], lr=0.0, ema_decay=0.9999, ema_warmup=False, backend=backend.option)
    for _ in range(1 + steps):
        take_steps(optimizer, [1])
        param.data.fill_(1.5002)
    expected = (float(param.detach()[0]) - 1.5) * (1 - 0.9999**steps)
    assert (average_of(optimizer).double() - 1.5).mean() == pytest.approx(expected, rel=0.03)


def test_it_starts_from_the_weight_at_the_first_update_and_keeps_zeros_and_infinities(backend):
    param = backend.param(torch.ones(4))
    optimizer = halfstep.SGD([param], lr=0.0, ema_decay=0.75, ema_warmup=False, backend=backend.option)
    optimizer.prepare()
    param.data.copy_(torch.tensor([0.0, 2.0, -math.inf, 3.0]))
    take_steps(optimizer, [1])
    assert average_of(optimizer).tolist() == [0.0, 2.0, -math.inf, 3.0]
    param.data[0] = 4.0
    take_steps(optimizer, [2])
    assert average_of(optimizer).tolist() == [1.0, 2.0, -math.inf, 3.0]


@pytest.mark.parametrize(("saved_as", "loaded_as"), [("fp32", "offset"), ("offset", "fp32")])
def test_each_loads_as_the_other_even_before_the_weights(saved_as, loaded_as, backend):
    source, loader = build(backend, saved_as), build(backend, loaded_as)
    take_steps(source, [1, 2, 3])
    loader.load_state_dict(source.state_dict())
    params_of(loader)[0].data.copy_(params_of(source)[0])
    for seed in 4, 5:
        torch.testing.assert_close(average_of(loader), average_of(source), rtol=0, atol=1e-4)
        take_steps(source, [seed]), take_steps(loader, [seed])
    (state,) = loader.state.values()
    assert state["ema_offset"].dtype == (torch.float32 if loaded_as == "fp32" else torch.float16)


def test_groups_of_one_rule_may_differ_in_their_averages(backend):
    settings = [{"ema_decay": None}, {"ema_storage": "offset"}, {}]
    groups = [{"params": [backend.param(torch.zeros(3))], **options} for options in settings]
    optimizer = halfstep.SGD(groups, lr=1.0, ema_decay=0.75, ema_warmup=False, backend=backend.option)
    take_steps(optimizer, [1])
    for param in params_of(optimizer)[1:]:
        torch.testing.assert_close(optimizer.full_precision(param, averaged=True), param / 4, rtol=2e-3, atol=0)
