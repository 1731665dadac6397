"""What happens round the tracer: its messages, its fallback, and what a change of a number costs."""

import copy
import functools
import gc
import inspect
import math
import re
import weakref
from types import SimpleNamespace

import pytest
import torch
from plugin_rules import ADEMAMIX, ROW_SCALED, WithRule

import halfstep
from halfstep import check
from halfstep.ops import errors
from halfstep.ops.runtimes import sources
from halfstep.ops.tracing.rules import source_of
from reference import noise, snapshot, take_steps

OUTSIDE = torch.ones(131)
UNTRACEABLE = [
    (lambda h, step, weight, grad, moments: grad - grad.mean(), "`mean` is not among"),
    (lambda h, step, weight, grad, moments: torch.sin(grad), "`sin` is not among"),
    (lambda h, step, weight, grad, moments: grad / grad.max(), "`max` with these arguments"),
    (lambda h, step, weight, grad, moments: grad.div(2, rounding_mode="floor"), "`div` with rounding_mode"),
    (lambda h, step, weight, grad, moments: grad if grad > 0 else weight, "use torch.where"),
    (lambda h, step, weight, grad, moments: grad * float(grad), "`float()`"),
    (lambda h, step, weight, grad, moments: grad * (step % 2), "`remainder`"),
    (lambda h, step, weight, grad, moments: grad * (h.lr in {2, 3}), "a set or a dict"),
    (lambda h, step, weight, grad, moments: grad[0], "indexing"),
    (lambda h, step, weight, grad, moments: grad.to(torch.bfloat16), "`to(torch.bfloat16)`"),
    (lambda h, step, weight, grad, moments: OUTSIDE * grad, "a tensor that is not among"),
    (lambda h, step, weight, grad, moments: h.eps * grad, "no attribute 'eps'"),
    (lambda h, step, weight, grad, moments: None, "None is neither"),
    (lambda h, step, weight, grad, moments: sum(grad for n in range(99) if step > n), "more than 8 choices"),
]


def params():
    return [noise((40, 131), 0).requires_grad_()]


@pytest.mark.parametrize(("delta", "problem"), UNTRACEABLE, ids=[problem for _, problem in UNTRACEABLE])
def test_the_message_names_the_file_the_line_and_the_operation(delta, problem):
    place = f"{__file__}, line {inspect.getsourcelines(delta)[1]}"
    with pytest.raises(halfstep.KernelError, match=f"{re.escape(place)}.*{re.escape(problem)}"):
        take_steps(WithRule(params(), halfstep.Rule((), (), delta), backend="fused"), [1])


SPELLINGS = [
    (lambda h, t, x: torch.add(x, x, alpha=h.eps), lambda h, t, x: x + h.eps * x),
    (lambda h, t, x: torch.addcmul(x, x, x, value=h.eps), lambda h, t, x: x + h.eps * x * x),
    (lambda h, t, x: torch.clamp(x, -h.eps, h.eps), lambda h, t, x: x.clamp_min(-h.eps).clamp_max(h.eps)),
    (lambda h, t, x: torch.max(x, torch.tensor(0.5)), lambda h, t, x: x.maximum(torch.full_like(x, 0.5))),
    (lambda h, t, x: x * torch.tensor(h.eps, device=x.device).log(), lambda h, t, x: x * math.log(h.eps)),
    (lambda h, t, x: x * h.eps ** float(t), lambda h, t, x: x * torch.pow(h.eps, t.item())),
    (lambda h, t, x: x * (2 if t > 3 else h.eps), lambda h, t, x: x * torch.where(t > 3, 2, h.eps)),
    (lambda h, t, x: torch.tensor(2.0) * torch.neg(x, out=x.clone()), lambda h, t, x: 2 * -x),
]


@pytest.mark.parametrize("formulas", SPELLINGS)
def test_each_spelling_of_a_formula_gives_the_same_source(formulas):
    def source(formula):
        return source_of(halfstep.Rule((), ("eps",), lambda h, step, weight, grad, moments: formula(h, step, grad)))

    assert source(formulas[0]) == source(formulas[1])


def test_auto_warns_and_runs_such_a_rule_in_torch_ops(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    (param,), rule = params(), halfstep.Rule((), (), lambda h, step, weight, grad, moments: -h.lr * grad.sin())
    optimizer = WithRule([param], rule)
    with pytest.warns(RuntimeWarning, match="portable backend.*test_tracing.py, line .*`sin`"):
        take_steps(optimizer, [1])
    assert optimizer.backend == "portable"
    torch.testing.assert_close(param, params()[0] - 0.1 * param.grad.sin())


def test_more_coefficients_than_a_kernel_has_room_for_are_refused():
    rule = halfstep.Rule((), (), lambda h, step, weight, grad, moments: sum(grad * (h.lr + n) for n in range(31)))
    with pytest.raises(halfstep.KernelError, match="31 different numbers"):
        source_of(rule)


def test_changing_numbers_and_flags_compiles_nothing(monkeypatch):
    optimizer = halfstep.SGD(params(), momentum=0.9, backend="fused")
    take_steps(optimizer, [1])
    monkeypatch.setattr(sources, "source_of", None)  # which any new program would call
    optimizer.param_groups[0].update(lr=0.5, momentum=0.3, nesterov=True, maximize=True)
    take_steps(optimizer, [2])
    assert optimizer.backend == "cpu" and optimizer.state[optimizer.param_groups[0]["params"][0]]["step"] == 2


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_rule_that_cannot_be_traced_sees_each_tensor_whole_and_in_its_shape(layout):
    def centred(h, step, weight, grad, moments):
        moments[0] = grad.mean(1, keepdim=True)
        return grad - grad.mean() + moments[0]

    weight = torch.zeros(300, 128, 3, 3).contiguous(memory_format=layout).requires_grad_()
    grad = weight.grad = (noise(weight.shape, 1) + torch.arange(300.0).view(-1, 1, 1, 1)).contiguous(
        memory_format=layout
    )
    WithRule([weight], halfstep.Rule((halfstep.Moment("mean"),), (), centred), backend="portable").step()
    torch.testing.assert_close(weight.detach(), grad - grad.mean() + grad.mean(1, keepdim=True), atol=1e-3, rtol=0)


def test_a_rule_may_change_its_rate_and_its_count_in_place(backend):
    def halving(h, step, weight, grad, moments):
        rate = h.lr
        step += 1
        rate /= step
        return -rate * grad

    weights = [backend.param(torch.zeros(size)) for size in (4, 4, 300_000)]
    lr = torch.tensor(0.5, dtype=torch.float64)
    optimizer = WithRule(weights, halfstep.Rule((), (), halving), backend=backend.option)
    optimizer.param_groups[0]["lr"] = lr
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert torch.cat(weights).unique().tolist() == [-0.25] and lr == 0.5


@pytest.mark.parametrize("backend", ["portable", "fused"])
def test_an_optimizer_whose_method_is_its_rule_can_be_copied_and_freed(backend):
    class Own(halfstep.FusedOptimizer):
        def __init__(self, weights):
            self.own_rule = halfstep.Rule((halfstep.Moment("sum"),), (), self.delta)
            super().__init__(weights, {"lr": 0.1}, backend=backend)

        def delta(self, h, step, weight, grad, moments):
            moments[0] = moments[0] + grad
            return -self.rate(h) * moments[0]

        def rate(self, h):
            return math.sqrt(h.lr)

        def rule(self, group):
            return self.own_rule

    optimizer = Own(params())
    take_steps(optimizer, [1])
    assert snapshot(copy.deepcopy(optimizer)) == snapshot(optimizer)
    weight = weakref.ref(optimizer.param_groups[0]["params"][0])
    del optimizer
    gc.collect()
    assert weight() is None


def test_a_rule_that_works_in_place_leaves_the_gradient_and_a_skipped_step_alone():
    def delta(h, step, weight, grad, moments):
        return ADEMAMIX.delta(h, step, weight, grad.neg_(), moments)

    rule = halfstep.Rule(ADEMAMIX.moments, ADEMAMIX.hyperparameters, delta)
    (param,) = params()
    optimizer = WithRule([param], rule, numbers={"alpha": 5.0, "warmup": 3.0}, backend="portable")
    take_steps(optimizer, [1])
    assert torch.equal(param.grad, noise(param.shape, 1000))
    before = snapshot(optimizer)
    param.grad[0, 0] = math.inf
    optimizer.step(scale=2.0)
    assert optimizer.last_step.skipped and snapshot(optimizer) == before


@pytest.mark.parametrize("backend", ["portable", pytest.param("fused", marks=pytest.mark.integration)])
def test_a_rule_with_four_moments_keeps_the_contract_in_four_bits(backend):
    def delta(h, step, weight, grad, moments):
        moments[3] = moments[3].lerp(grad, 0.5)
        first_three = moments[:3]
        change = ADEMAMIX.delta(h, step, weight, grad, first_three)
        moments[:3] = first_three
        return change - h.lr * moments[3]

    rule = halfstep.Rule((*ADEMAMIX.moments, halfstep.Moment("recent")), ADEMAMIX.hyperparameters, delta)
    make = functools.partial(WithRule, rule=rule, numbers={"alpha": 5.0, "warmup": 3.0})
    halfstep.check_optimizer(make, backend=backend, moments="int4", weights="split4")


def test_a_moment_may_take_over_anothers_old_values():
    def delta(h, step, weight, grad, moments):
        moments[0], moments[1] = grad, moments[0]
        return -h.lr * grad

    (param,), rule = params(), halfstep.Rule((halfstep.Moment("last"), halfstep.Moment("before")), (), delta)
    for backend in "portable", "fused":
        optimizer = WithRule([param], rule, backend=backend)
        take_steps(optimizer, [1, 2])
        assert torch.equal(optimizer.get_moment(param, "before"), noise(param.shape, 1000))


SIZE = 2.0


def _reads_a_global(h, step, weight, grad, moments):
    return -h.lr * SIZE * grad


def _reads_an_object(settings, h, step, weight, grad, moments):
    return -h.lr * settings.size * grad


@pytest.mark.parametrize("kind", ["global", "object"])
def test_a_number_that_changes_outside_the_kernel_is_refused(kind, monkeypatch):
    settings = SimpleNamespace(size=2.0)
    delta = _reads_a_global if kind == "global" else functools.partial(_reads_an_object, settings)
    optimizer = WithRule(params(), halfstep.Rule((), (), delta), backend="fused")
    take_steps(optimizer, [1, 2])
    before = snapshot(optimizer)
    monkeypatch.setitem(globals(), "SIZE", 3.0)
    settings.size = 3.0
    with pytest.raises(halfstep.ConfigError, match="has changed since its kernel was compiled"):
        take_steps(optimizer, [3])
    assert snapshot(optimizer) == before


def _rmsprop(h, step, weight, grad, moments):
    if not h.factored:
        moments[0] = h.beta2 * moments[0] + (1 - h.beta2) * grad * grad
    return -h.lr * grad / ((moments[0] if h.factored else moments[0].sqrt()) + h.eps)


SQUARES = (halfstep.Moment("squares", squared=True),)
FACTORING = halfstep.Factoring("squares", lambda h, step: (1 - h.beta2, 0.0))
FACTORABLE = halfstep.Rule(SQUARES, ("beta2", "eps"), _rmsprop, factoring=FACTORING)


@pytest.mark.parametrize("backend", ["portable", "fused"])
def test_a_rule_with_a_factoring_takes_second_moment(backend):
    (param,) = params()
    optimizer = WithRule([param], FACTORABLE, second_moment="factored", backend=backend)
    take_steps(optimizer, [1])
    squares = 0.01 * param.grad.double().square()
    rows, columns = squares.mean(1, keepdim=True), squares.mean(0, keepdim=True)
    estimate = torch.maximum(rows * columns / columns.mean(), torch.minimum(rows, columns) / 2)
    torch.testing.assert_close(param, (params()[0] - 0.1 * param.grad / estimate.sqrt()).float())
    assert optimizer.state[param].keys() == {"step", "squares_row", "squares_col"}
    whole = WithRule([param], FACTORABLE, backend="portable")
    take_steps(whole, [1])
    assert whole.state[param].keys() == {"step", "squares"}


def test_factoring_is_refused_where_the_rule_does_not_provide_for_it():
    with pytest.raises(halfstep.ConfigError, match=r"declare a halfstep\.Factoring"):
        halfstep.Lion(params(), second_moment="factored")
    with pytest.raises(halfstep.ConfigError, match="needs a squared moment"):
        halfstep.Rule((halfstep.Moment("squares"),), (), _rmsprop, factoring=FACTORING)

    def unaware(h, step, weight, grad, moments):
        moments[0] = moments[0].lerp(grad * grad, 1 - h.beta2)
        return -h.lr * grad / moments[0].sqrt()

    rule = halfstep.Rule(SQUARES, ("beta2",), unaware, factoring=FACTORING)
    for backend in "auto", "portable":
        with pytest.raises(halfstep.ConfigError, match=r"changes 'squares' although `h\.factored` is true"):
            take_steps(WithRule(params(), rule, second_moment="factored", backend=backend), [1])


@pytest.mark.parametrize("backend", ["portable", "fused"])
def test_a_two_stage_rule_keeps_its_rows_through_a_skip_and_a_load(backend):
    (param,) = params()
    optimizer = WithRule([param], ROW_SCALED, backend=backend)
    expected, velocity, sums = param.detach().double(), 0, 0
    for seed in 1, 2:
        take_steps(optimizer, [seed])
        velocity = 0.9 * velocity + param.grad.double()
        sums = sums + velocity.square().mean(1, keepdim=True)
        expected = expected - 0.1 * velocity / sums.sqrt() / velocity.abs().max()

        before = snapshot(optimizer)
        param.grad[0, 0] = math.nan
        optimizer.step(scale=2.0)
        saved, optimizer = optimizer.state_dict(), WithRule([param], ROW_SCALED, backend=backend)
        optimizer.load_state_dict(saved)
        assert snapshot(optimizer) == before
    torch.testing.assert_close(param, expected.float())


def test_the_printed_source_serves_as_a_rules_own(capsys):
    assert check.main(["--print-source", "muon", "cautious_decay=true"]) == 0
    assert capsys.readouterr().out.count("struct Rule {") == 3
    assert check.main(["--print-source", "lion"]) == 0
    ours = halfstep.Lion(params(), lr=0.1, weight_decay=0.1, backend="fused")
    rule = ours.rule(ours.param_groups[0])
    by_hand = halfstep.Rule(rule.moments, rule.hyperparameters, rule.delta, capsys.readouterr().out)
    theirs = WithRule(params(), by_hand, backend="fused")
    for optimizer in ours, theirs:
        take_steps(optimizer, [1, 2])
    assert snapshot(ours) == snapshot(theirs)


@pytest.mark.parametrize("words", [["adamx"], ["adamw", "amsgrad"], ["adamw", "amsgard=true"], ["sgd", "momentum=x"]])
def test_a_bad_request_for_source_ends_in_one_line(words, capsys):
    assert check.main(["--print-source", *words]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
