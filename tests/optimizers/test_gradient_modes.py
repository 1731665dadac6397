"""`gradients="release"`, `"int8"` and `"fp32"` in one process."""

import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep.optimizers.contract import FORMATS
from halfstep.optimizers.gradients import hooks
from halfstep.optimizers.gradients.placeholder import Placeholder
from reference import Reference, assert_matches, noise, params_of, snapshot

SHAPES = ((40, 131), (3, 5), (0, 4), (32, 128), ())
INT4 = (torch.bfloat16, {"moments": "int4", "weights": "split8"})
needs_grad_dtype = pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs torch 2.10")


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(hooks, "_SMALLEST_BUCKET", 1)


def build(backend, dtype=torch.float32, name="AdamW", **options):
    params = [backend.param(noise(shape, seed), dtype) for seed, shape in enumerate(SHAPES)]
    return getattr(halfstep, name)(params, lr=0.02, backend=backend.option, **options)


def gradients(optimizer, seed, size=1.0):
    return [(size * noise(p.shape, 100 * seed + i)).to(p.device, p.dtype) for i, p in enumerate(params_of(optimizer))]


def backward(optimizer, grads):
    torch.autograd.backward([param * 1 for param in params_of(optimizer)], grads)


def train(optimizer, seeds):
    for seed in seeds:
        backward(optimizer, gradients(optimizer, seed))
        optimizer.step()
        optimizer.zero_grad()


def scaled_loss(scaler, optimizer, grads):
    return scaler.scale(sum((p * g).float().sum() for p, g in zip(params_of(optimizer), grads, strict=True)))


class ShareReference(Reference):
    """Clipping by shares, and skipping each tensor alone."""

    history = None

    def step(self, grads, limit):
        grads = [grad.cpu().double() for grad in grads]
        squares = torch.stack([grad.square().sum() for grad in grads])
        even = torch.full_like(squares, 1 / len(grads))
        shares = even if self.history is None else 0.95 * self.history + 0.05 * even
        factors = (limit * (shares / squares).sqrt()).clamp(max=1)
        clipped = [g * f if s.isfinite() else None for g, f, s in zip(grads, factors, squares, strict=True)]
        assert super().step(clipped) <= limit * (1 + 1e-9)
        if squares.sum().isfinite():
            seen = squares / squares.sum()
            self.history = seen if self.history is None else 0.9 * self.history + 0.1 * seen
        return squares.sum().sqrt().item()


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [*(("AdamW", *case) for case in FORMATS), ("LAMB", *FORMATS[2])],
    ids=lambda value: "-".join(value.values()) if isinstance(value, dict) else str(value),
)
def test_release_without_clipping_equals_the_ordinary_step(name, dtype, options, backend):
    ordinary, released = (
        build(backend, dtype, name, gradients=mode, max_grad_norm=None, **options) for mode in ("native", "release")
    )
    for optimizer in ordinary, released:
        train(optimizer, (1, 2))
    assert snapshot(ordinary) == snapshot(released) and released.backend == backend.name


def test_release_updates_and_frees_during_backward(backend):
    optimizer = build(backend, gradients="release")
    first = params_of(optimizer)[0]
    before, seen = first.detach().clone(), []
    first.register_hook(lambda grad: seen.append(weakref.ref(grad.untyped_storage())))
    backward(optimizer, gradients(optimizer, 1))
    gc.collect()
    assert all(isinstance(param.grad, Placeholder) for param in params_of(optimizer)) and seen[0]() is None
    assert not torch.equal(first, before)


def test_release_clips_by_shares_and_skips_each_bad_tensor_alone(backend):
    optimizer = build(backend, gradients="release", max_grad_norm=2.0, eps=0.01)
    reference = ShareReference("AdamW", params_of(optimizer), lr=0.02, eps=0.01)
    for step, size in enumerate([1, 0.01, 300, 1, 1]):
        grads = gradients(optimizer, step, size)
        if step == 3:
            grads[3][0, :1] = math.inf
        backward(optimizer, grads)
        optimizer.step()
        result = optimizer.last_step
        assert result.grad_norm.item() == pytest.approx(reference.step(grads, 2.0), rel=1e-6)
        assert (bool(result.skipped), int(result.first_bad)) == ((True, 3) if step == 3 else (False, -1))
    assert_matches(optimizer, reference)
    assert [int(optimizer.state[param]["step"]) for param in params_of(optimizer)] == [5, 5, 5, 4, 5]


@pytest.mark.parametrize("mode", ["release", "int8"])
def test_a_scaler_unscales_skips_and_adapts(mode, backend):
    ours, plain = (build(backend, gradients=mode, eps=0.5) for _ in range(2))
    scaler = halfstep.build_scaler("dynamic", init_scale=1024.0)
    for step in range(3):
        grads = gradients(ours, step)
        before = snapshot(ours)
        scaled_loss(scaler, ours, [grad * math.nan for grad in grads] if step == 1 else grads).backward()
        scaler.step(ours)
        scaler.update()
        if step == 1:
            # Under release each tensor is skipped alone, and the empty one has nothing that is not finite.
            assert {key for key, value in snapshot(ours).items() if value != before[key]} <= {(2, "step")}
            assert scaler.last_step.skipped
        else:
            train(plain, (step,))
    assert scaler.get_scale() == 512 and all(map(torch.equal, params_of(ours), params_of(plain)))


@pytest.mark.parametrize("mode", ["release", "int8"])
@pytest.mark.parametrize("how", ["state_dict", "deepcopy"])
def test_a_run_resumes_exactly(mode, how, backend):
    options = {"gradients": mode, "max_grad_norm": 1.0, **INT4[1]}
    unbroken = build(backend, torch.bfloat16, **options)
    train(unbroken, (1, 2))
    if how == "deepcopy":
        resumed = copy.deepcopy(unbroken)
    else:
        params = [param.detach().clone().requires_grad_() for param in params_of(unbroken)]
        resumed = halfstep.AdamW(params, backend=backend.option, **options)
        resumed.load_state_dict(unbroken.state_dict())
    for optimizer in unbroken, resumed:
        train(optimizer, (3, 4))
    assert snapshot(unbroken) == snapshot(resumed) and resumed.gradients == mode


class Tied(nn.Module):
    def __init__(self, reentrant=None, shared_blocks=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.reentrant = nn.Embedding(20, 16), reentrant
        first = nn.Linear(16, 16)
        self.blocks = nn.ModuleList([first, first if shared_blocks else nn.Linear(16, 16)])

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = (block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)).tanh()
        return nn.functional.cross_entropy(x @ self.embedding.weight.T, tokens.roll(1))


@pytest.mark.parametrize("kind", ["plain", "checkpointed", "reentrant", "shared", "compiled"])
def test_release_trains_a_tied_model_as_the_ordinary_step_does(kind):
    results = []
    for mode in "native", "release":
        model = Tied({"checkpointed": False, "reentrant": True, "shared": False}.get(kind), kind == "shared")
        optimizer = halfstep.AdamW(model.parameters(), lr=0.05, gradients=mode, backend="fused")
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        run = torch.compile(model, backend="aot_eager") if kind == "compiled" else model
        for _ in range(3):
            optimizer.zero_grad()
            run(torch.arange(20)).backward()
            optimizer.step()
            schedule.step()
        results.append(snapshot(optimizer))
    assert results[0] == results[1]


def test_release_refuses_a_second_gradient_and_names_the_alternatives():
    model = Tied(reentrant=True, shared_blocks=True)
    optimizer = halfstep.AdamW(model.named_parameters(), gradients="release")
    with pytest.raises(RuntimeError, match=r"'blocks.0.*second gradient.*'int8'.*use_reentrant=False"):
        model(torch.arange(20)).backward()
    with pytest.raises(RuntimeError, match=r"Call step\(\) before"):
        optimizer.gradients = "native"


@pytest.mark.parametrize("mode", ["release", "int8"])
@pytest.mark.parametrize(
    "use",
    [
        lambda model, optimizer: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        lambda model, optimizer: nn.utils.clip_grad_value_(model.parameters(), 1.0),
        lambda model, optimizer: model.embedding.weight.grad.mul_(2),
        lambda model, optimizer: model.embedding.weight.grad.data.norm(),
        lambda model, optimizer: model.embedding.weight.grad[0].zero_(),
        lambda model, optimizer: model.embedding.weight.grad.data_ptr(),
        lambda model, optimizer: torch.ones(20, 16).add_(model.embedding.weight.grad),
        lambda model, optimizer: halfstep.GradReducer(model.parameters()).reduce(batches=2),
        lambda model, optimizer: copy.copy(optimizer).step(),
    ],
)
def test_what_needs_dot_grad_is_refused(mode, use):
    model = Tied()
    optimizer = halfstep.AdamW(model.named_parameters(), gradients=mode)
    model(torch.arange(20)).backward()
    with pytest.raises(halfstep.ConfigError, match=rf"'{mode}'.*'embedding.weight'.*max_grad_norm.*gradients='native'"):
        use(model, optimizer)
    optimizer.step()
    assert optimizer.state[model.embedding.weight]["step"] == 1


@pytest.mark.parametrize("mode", ["release", "int8"])
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_unscaling_in_dot_grad_is_refused(mode, max_grad_norm):
    model = Tied()
    optimizer = halfstep.AdamW(model.parameters(), gradients=mode, max_grad_norm=max_grad_norm)
    theirs = torch.amp.GradScaler("cpu")
    theirs.scale(model(torch.arange(20))).backward()
    with pytest.raises(halfstep.ConfigError, match=r"build_scaler.*GradScaler"):
        theirs.step(optimizer)
    with pytest.raises(halfstep.ConfigError, match="max_grad_norm"):
        halfstep.build_scaler("static").unscale_(optimizer)


def test_release_refuses_what_step_learns_too_late():
    model, scaler = Tied(), halfstep.build_scaler("static")
    optimizer = halfstep.AdamW(model.parameters(), gradients="release")
    model(torch.arange(20)).backward()
    with pytest.raises(RuntimeError, match=r"only step\(\) knew the loss scale"):
        optimizer.step(scale=4.0)
    scaler.scale(model(torch.arange(20))).backward()
    with pytest.raises(halfstep.ConfigError, match="one batch"):
        scaler.step(optimizer, batches=2)
    with pytest.raises(RuntimeError, match="only backward knew the loss scale"):
        optimizer.step()
    model(torch.arange(20)).backward()
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(RuntimeError, match=r"learning rate.*Set it before backward"):
        optimizer.step()


@pytest.mark.parametrize(("key", "value"), [("lr", None), ("betas", (0.5, 0.9)), ("max_grad_norm", 1.0)])
def test_release_refuses_any_option_that_changes_after_backward(key, value):
    model, lr = Tied(), torch.tensor(0.1)
    optimizer = halfstep.AdamW(model.parameters(), lr=lr, gradients="release")
    model(torch.arange(20)).backward()
    optimizer.param_groups[0][key] = value or lr.fill_(0.2)
    with pytest.raises(RuntimeError, match="Set it before backward"):
        optimizer.step()
    model(torch.arange(20)).backward()
    optimizer.step()
    assert optimizer.state[model.embedding.weight]["step"] == 2


@pytest.mark.parametrize("mode", ["release", "int8"])
@pytest.mark.parametrize("end", ["switched off", "dropped", "replaced"])
def test_gradients_come_back(mode, end):
    model = Tied()
    optimizer = halfstep.AdamW(model.parameters(), gradients=mode)
    model(torch.arange(20)).backward()
    optimizer.step()
    if end == "switched off":
        optimizer.gradients = "native"
    elif end == "dropped":
        del optimizer
    else:
        halfstep.LAMB(model.parameters())
        with pytest.raises(RuntimeError, match="newer optimizer"):
            optimizer.step()
    before = model.embedding.weight.detach().clone()
    model(torch.arange(20)).backward()
    assert all(param.grad is not None for param in model.parameters()) and torch.equal(model.embedding.weight, before)


@pytest.mark.parametrize("mode", ["release", "int8"])
def test_parameters_that_join_later_are_trained(mode):
    model, lazy = Tied(), nn.LazyLinear(1)
    model.embedding.requires_grad_(False)
    optimizer = halfstep.AdamW([*model.embedding.parameters(), *lazy.parameters()], gradients=mode, max_grad_norm=1.0)
    optimizer.add_param_group({"params": model.blocks.parameters()})
    for step in range(3):
        (model(torch.arange(20)) + lazy(torch.ones(3)).sum()).backward()
        optimizer.step()
        model.embedding.requires_grad_(step >= 0)
    assert [int(optimizer.state[param]["step"]) for param in params_of(optimizer)] == [2, 3, 3, 3, 3, 3, 3]


def test_a_cast_models_low_bits_arrive_before_the_first_released_update():
    model = Tied()
    exact = copy.deepcopy(model.state_dict())
    optimizer = halfstep.AdamW(halfstep.cast_model(model).parameters(), lr=0.0, gradients="release")
    model(torch.arange(20)).backward()
    optimizer.step()
    torch.testing.assert_close(halfstep.full_precision_state_dict(model, optimizer), exact, rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "options"), [FORMATS[0], INT4], ids=["fp32", "int4"])
def test_int8_accumulates_without_bias_and_clips_by_the_norm_of_the_sum(dtype, options, backend):
    optimizer = build(backend, dtype, gradients="int8", max_grad_norm=1.0, betas=(0.0, 0.9), **options)
    batches = [[grad + 0.5 for grad in gradients(optimizer, seed)] for seed in range(8)]
    for grads in batches:
        backward(optimizer, grads)
        assert all(isinstance(param.grad, Placeholder) for param in params_of(optimizer))
    optimizer.step()
    assert all(param.grad is None for param in params_of(optimizer))
    exact = torch.cat([sum(grad.cpu().double() for grad in grads).flatten() for grads in zip(*batches, strict=True)])
    # With beta1 = 0 the first moment is the clipped gradient.
    held = torch.cat([state["exp_avg"].cpu().flatten() for state in optimizer.export_state_dict()["state"].values()])
    assert optimizer.last_step.grad_norm.item() == pytest.approx(exact.norm().item(), rel=2e-3)
    assert abs(held.mean() * exact.norm() / exact.mean() - 1) < 5e-3 and optimizer.backend == backend.name
    if dtype == torch.float32:
        assert held.norm().item() == pytest.approx(1, rel=1e-5) and (held - exact / exact.norm()).norm() < 0.03


def test_int8_forgets_an_overflow_and_a_dropped_batch(backend):
    disturbed, undisturbed = (build(backend, gradients="int8", max_grad_norm=1.0) for _ in range(2))
    bad = gradients(disturbed, 9)
    bad[1][2, 4:] = math.inf
    for grads in bad, gradients(disturbed, 8):
        backward(disturbed, grads)
    disturbed.step()
    assert disturbed.last_step.skipped and disturbed.last_step.first_bad == 1
    backward(disturbed, bad)
    disturbed.zero_grad()
    for optimizer in disturbed, undisturbed:
        train(optimizer, (1, 2))
        optimizer.step()  # the last one has consumed the buffers
    assert snapshot(disturbed) == snapshot(undisturbed) and disturbed.state[params_of(disturbed)[0]]["step"] == 2


def test_int8_without_clipping_loses_only_the_infinite_element(backend):
    optimizer = build(backend, gradients="int8")
    grads = gradients(optimizer, 1)
    grads[0][3, 7:8] = -math.inf
    backward(optimizer, grads)
    optimizer.step()
    assert params_of(optimizer)[0].isfinite().logical_not().nonzero().tolist() == [[3, 7]]


@needs_grad_dtype
def test_fp32_sums_512_gradients_exactly(backend):
    param = backend.param(torch.ones(5), torch.bfloat16)
    optimizer = halfstep.AdamW([param], gradients="fp32", backend=backend.option)
    for _ in range(512):
        (param * 0.7).sum().backward()
    optimizer.step(scale=512.0)
    assert optimizer.last_step.grad_norm.item() == pytest.approx(0.69921875 * math.sqrt(5), rel=1e-6)
    optimizer.gradients = "native"
    assert param.grad.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("native", 6.06), pytest.param("fp32", 8.06, marks=needs_grad_dtype), ("int8", 5.09), ("release", 4.06)],
)
def test_bytes_per_param_counts_the_gradients(mode, expected):
    param = torch.zeros(256, 256, dtype=torch.bfloat16, requires_grad=True)
    assert halfstep.AdamW([param], gradients=mode, **INT4[1]).bytes_per_param() == pytest.approx(expected, abs=0.005)


def test_an_unknown_mode_is_refused():
    with pytest.raises(halfstep.ConfigError, match="Did you mean 'release'"):
        halfstep.AdamW([torch.zeros(1, requires_grad=True)], gradients="released")


def test_int8_sums_many_equal_gradients_without_drift(backend):
    param = backend.param(torch.ones(128))
    optimizer = halfstep.AdamW([param], gradients="int8", backend=backend.option)
    for _ in range(100):
        (param * 0.7).sum().backward()
    optimizer.step(scale=100.0)
    assert optimizer.last_step.grad_norm.item() == pytest.approx(0.7 * math.sqrt(128), rel=1e-3)


@needs_grad_dtype
@pytest.mark.parametrize("end", ["switched off", "dropped", "replaced"])
def test_fp32_leaves_no_trace(end):
    model = nn.Linear(4, 4).bfloat16()
    optimizer = halfstep.AdamW(model.parameters(), gradients="fp32")
    if end == "switched off":
        optimizer.gradients = "native"
    elif end == "dropped":
        del optimizer
        gc.collect()
    else:
        halfstep.AdamW(model.parameters())
    for dtype in torch.bfloat16, torch.float32, torch.float16:
        (model.to(dtype).weight * torch.ones(4)).sum().backward()
        assert model.weight.grad.dtype == dtype
        model.zero_grad()


@needs_grad_dtype
def test_fp32_outlasts_the_optimizer_that_had_it_before():
    param = torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
    for _ in range(2):
        optimizer = halfstep.AdamW([param], gradients="fp32")
    gc.collect()
    param.sum().backward()
    assert param.grad.dtype == torch.float32 and optimizer.gradients == "fp32"


@needs_grad_dtype
def test_a_new_optimizer_with_fp32_gradients_resumes_through_torchs_state_dict_helpers():
    models = [nn.Linear(16, 16).bfloat16() for _ in range(2)]
    trained, fresh = (halfstep.AdamW(model.parameters(), gradients="fp32") for model in models)
    models[0](torch.ones(16).bfloat16()).sum().backward()
    trained.step()
    weights, state = copy.deepcopy(get_state_dict(models[0], trained))
    get_state_dict(models[1], fresh)
    set_state_dict(models[1], fresh, model_state_dict=weights, optim_state_dict=state)
    assert snapshot(fresh) == snapshot(trained)
    sum((models[1].bias * 0.7).float().sum() for _ in range(512)).backward()  # one weight in many places
    assert models[1].bias.grad.tolist() == [512 * 0.69921875] * 16


def test_a_step_that_only_asks_for_the_state_does_not_count_whoever_makes_it():
    param = torch.ones(4, requires_grad=True)
    for grad, count in (torch.zeros(4), 0), (torch.ones(4), 1):
        optimizer, param.grad = halfstep.AdamW([param], lr=0.0), grad
        optimizer.step()
        assert optimizer.state[param]["step"] == count
