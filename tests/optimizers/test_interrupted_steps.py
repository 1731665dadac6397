"""Steps that are interrupted, fail or are abandoned, and backward passes that a released step must refuse."""

import contextlib
import copy
import itertools
import sys
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep.optimizers.gradients import hooks
from reference import noise, params_of, snapshot

each_mode = pytest.mark.parametrize("mode", ["native", "int8", "release"])


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(hooks, "_SMALLEST_BUCKET", 1)


def descent(mode, **options):
    """Each step lowers each weight by 1. Two dtypes make two kernels."""
    params = nn.ParameterList(torch.zeros(4, dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    return params, halfstep.SGD(params, lr=1.0, gradients=mode, **options)


def total(params):
    return sum(param.sum() for param in params)


def failing(tensor):
    """Its backward pass runs out of memory, after those of later operations."""

    def fail(_):
        raise torch.OutOfMemoryError

    (result := tensor * 1).register_hook(fail)
    return result


@contextlib.contextmanager
def at_call(number, action):
    """Acts when halfstep calls its function of this number. Yields a list that then has an item."""
    calls, reached = itertools.count(), []

    def trace(frame, *_):
        is_ours = frame.f_globals.get("__name__", "").startswith("halfstep") and frame.f_code.co_name[0] not in "<_"
        if is_ours and next(calls) == number:
            reached.append(True)
            action()

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt, torch.OutOfMemoryError):
            yield reached
    finally:
        sys.settrace(None)


def run_out_of_memory():
    raise torch.OutOfMemoryError


@each_mode
@pytest.mark.parametrize("backend", ["fused", "portable"])
def test_after_a_failure_anywhere_step_finishes_or_refuses_and_moves_no_weight_twice(mode, backend):
    params, optimizer = descent(mode, backend=backend, max_grad_norm=100.0)
    total(params).backward()
    optimizer.step()
    refusals = 0
    for number in itertools.count():
        optimizer.abandon_step()
        for param in params:
            optimizer.set_full_precision(param, torch.zeros(4))
        counts, last = [int(optimizer.state[param]["step"]) for param in params], optimizer.last_step
        with at_call(number, run_out_of_memory) as reached:
            total(params).backward()
            optimizer.step()
        if not reached:
            break
        try:
            if optimizer.last_step is last:
                optimizer.step()
        except RuntimeError as error:
            assert "abandon_step()" in str(error), number
            refusals += 1
        for param, count in zip(params, counts, strict=True):
            moved = -optimizer.full_precision(param)[0].item()
            assert moved in (0, 1) and int(optimizer.state[param]["step"]) - count <= 1, number
    assert number > 30 and 0 < refusals < number


@each_mode
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("remedy", ["abandon", "load"])
def test_after_a_step_that_failed_half_way_stepping_and_saving_are_refused(mode, error, remedy):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8), nn.Linear(8, 3))
    optimizer = halfstep.Muon(model, max_grad_norm=0.1, gradients=mode, backend="fused")
    saved = copy.deepcopy(optimizer.state_dict())

    def train():
        model(torch.arange(4)).square().sum().backward()
        optimizer.step()

    with mock.patch.object(halfstep.Muon, "transform_directions", side_effect=error), pytest.raises(error):
        train()
    model.zero_grad()
    for call in optimizer.step, optimizer.state_dict, optimizer.export_state_dict, lambda: copy.deepcopy(optimizer):
        with pytest.raises(RuntimeError, match=r"failed while it was writing.*checkpoint.*abandon_step"):
            call()
    optimizer.abandon_step() if remedy == "abandon" else optimizer.load_state_dict(saved)
    before = model[1].weight.detach().clone()
    train()
    assert not torch.equal(model[1].weight, before) and optimizer.state_dict()["state"]


@pytest.mark.parametrize("mode", ["int8", "release"])
@pytest.mark.parametrize("remedy", ["model.zero_grad", "optimizer.zero_grad", "optimizer.abandon_step", None])
def test_a_failed_batch_never_joins_the_next_in_silence(mode, remedy, monkeypatch):
    monkeypatch.setattr(hooks, "_SMALLEST_BUCKET", 100)
    model, optimizer = descent(mode)
    with pytest.raises(torch.OutOfMemoryError):
        (failing(model[0]).sum() + 5 * model[1].sum()).backward()
    if remedy is None:
        with pytest.raises(RuntimeError, match=r"failed.*step\(\)"):
            total(model).backward()
        return
    owner, method = remedy.split(".")
    getattr({"model": model, "optimizer": optimizer}[owner], method)()
    total(model).backward()
    optimizer.step()
    assert [param.tolist() for param in model] == [[-1] * 4] * 2


ZEROINGS = {
    "module": lambda param: nn.ParameterList([param]).zero_grad(),
    "module, keeping": lambda param: nn.ParameterList([param]).zero_grad(set_to_none=False),
    "foreach": lambda param: torch.optim.SGD([param], foreach=True).zero_grad(set_to_none=False),
    "None": lambda param: setattr(param, "grad", None),
    "zeros": lambda param: setattr(param, "grad", torch.zeros_like(param)),
    "data": lambda param: param.grad.data.zero_(),
}


@pytest.mark.parametrize("bucket", [1, 100])
@pytest.mark.parametrize("zero", ZEROINGS.values(), ids=ZEROINGS)
@pytest.mark.parametrize("batches_after", [0, 1])
def test_every_way_of_zeroing_drops_that_8_bit_gradient_and_no_other(bucket, zero, batches_after, monkeypatch):
    monkeypatch.setattr(hooks, "_SMALLEST_BUCKET", bucket)
    params, optimizer = descent("int8")
    total(params).backward()
    params[1].sum().backward()
    zero(params[0])
    for _ in range(batches_after):
        total(params).backward()
    optimizer.step()
    assert [param.tolist() for param in params] == [pytest.approx([-size - batches_after] * 4) for size in (0, 2)]


def test_what_is_added_to_dot_grad_joins_an_8_bit_gradient():
    params, optimizer = descent("int8")
    total(params).backward()
    params[0].grad.add_(torch.ones(()), alpha=2)
    params[1].grad.zero_().add_(torch.full((4,), 5))
    kept = params[0].grad
    optimizer.step()
    kept.zero_()  # which is no longer anyone's gradient
    total(params).backward()
    optimizer.step()
    assert [param.tolist() for param in params] == [pytest.approx([-size] * 4) for size in (4, 6)]


@pytest.mark.parametrize("zero", ZEROINGS.values(), ids=ZEROINGS)
def test_zeroing_cannot_take_back_a_released_batch(zero):
    params, optimizer = descent("release")
    total(params).backward()
    zero(params[0])
    with pytest.raises(RuntimeError, match="second gradient"):
        total(params).backward()
    with pytest.raises(RuntimeError, match=r"cleared before step\(\).*int8"):
        optimizer.step()
    assert [param.tolist() for param in params] == [[-1] * 4] * 2


def test_release_refuses_a_second_pass_and_what_is_added_by_hand():
    params, optimizer = descent("release")
    params[0].sum().backward()
    with pytest.raises(RuntimeError, match=r"second backward\(\)"):
        params[1].sum().backward()
    params[0].grad += 1
    with pytest.raises(RuntimeError, match="second gradient"):
        optimizer.step()


def test_the_scale_of_a_failed_backward_pass_is_withdrawn():
    params, optimizer = descent("release")
    with pytest.raises(torch.OutOfMemoryError):
        halfstep.build_scaler("static").scale(total(map(failing, params))).backward()
    total(params).backward()
    optimizer.step()
    assert params[0].tolist() == [-1] * 4


def test_threads_keep_their_own_scales():
    runs, inside = [descent("release") for _ in range(3)], threading.Barrier(3, timeout=60)

    def meet():
        inside.wait()

    def train(params, optimizer, scale):
        loss, scaler = total(params), halfstep.build_scaler("static", init_scale=scale or 1)
        loss.register_hook(lambda _: meet())  # so that the passes overlap
        params[0].register_post_accumulate_grad_hook(lambda _: meet())
        (scaler.scale(loss) if scale else loss).backward()
        scaler.step(optimizer) if scale else optimizer.step()

    threads = [threading.Thread(target=train, args=(*run, s)) for run, s in zip(runs, (64.0, 4.0, None), strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [param.tolist() for params, _ in runs for param in params] == [[-1] * 4] * 6


def test_a_reentrant_checkpoint_has_the_scale_of_the_outer_pass():
    (params, optimizer), scaler = descent("release"), halfstep.build_scaler("static")
    loss = checkpoint(lambda x: x * total(params), torch.ones((), requires_grad=True), use_reentrant=True)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert params[0].tolist() == [-1] * 4


def test_a_pass_has_one_scaler():
    (params, _optimizer), scalers = descent("release"), [halfstep.build_scaler("static") for _ in range(2)]
    losses = [param.sum() for param in params]
    with pytest.raises(halfstep.ConfigError, match="Two loss scalers"):
        (scalers[0].scale(losses[0]) + scalers[1].scale(losses[1])).backward()
    assert not any(map(torch.any, params))


def read_without_a_gradient(first, second, x, reentrant):
    def block(x):
        with torch.no_grad():
            gate = nn.functional.linear(x, second.weight).sigmoid()
        return first(x) * gate

    second(checkpoint(block, x, use_reentrant=reentrant)).square().sum().backward()


def two_passes(first, second, x, reentrant):
    loss = checkpoint(lambda x: second(first(x).tanh()), x, use_reentrant=reentrant).square().sum()
    loss.backward(inputs=list(second.parameters()), retain_graph=True)
    loss.backward(inputs=list(first.parameters()))


class Tagged(nn.Parameter):
    pass


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", [nn.Parameter, Tagged])
def test_recomputing_with_an_updated_weight_is_refused(reentrant, kind):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    for param in model.parameters():
        param.__class__ = kind
    optimizer, before = halfstep.SGD(model.named_parameters(), gradients="release"), model[0].weight.detach().clone()
    with pytest.raises(RuntimeError, match=r"checkpointed block reads the parameter '1.weight'"):
        read_without_a_gradient(*model, noise((2, 4), 0).requires_grad_(), reentrant)
    assert {type(param) for param in params_of(optimizer)} == {kind}
    optimizer.step()
    assert torch.equal(model[0].weight, before)
    model(torch.ones(4)).sum().backward()
    assert {type(param) for param in params_of(optimizer)} == {kind}


def test_a_second_pass_cannot_apply_what_it_recomputed_with_an_updated_weight():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer, before = halfstep.SGD(model.parameters(), gradients="release"), model[0].weight.detach().clone()
    with pytest.raises(RuntimeError, match=r"second backward\(\)"):
        two_passes(*model, noise((2, 4), 0), reentrant=False)
    optimizer.step()
    assert torch.equal(model[0].weight, before)


def test_a_weight_that_the_recomputation_does_not_reach_is_no_cause():
    results = []
    for mode in "native", "release":
        inner, offset = (nn.Parameter(noise((4, 4), seed)) for seed in range(2))
        optimizer = halfstep.SGD([inner, offset], lr=0.1, gradients=mode, backend="fused")
        checkpoint(
            lambda x, a=inner, b=offset: (x @ a).tanh() + b, noise((4, 4), 2), use_reentrant=False
        ).sum().backward()
        optimizer.step()
        results.append(snapshot(optimizer))
    assert results[0] == results[1]
