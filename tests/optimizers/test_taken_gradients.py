"""What users do around an optimizer that takes gradients during backward, and rules of their own in each mode."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import halfstep
from halfstep.optimizers.gradients import hooks
from reference import noise, params_of

taking_modes = pytest.mark.parametrize("mode", ["release", "int8"])
SOURCE = """
struct HeavyBall {
  float lr, decay;
  HS_INLINE HeavyBall(const Hyper& h, i64) : lr(h.lr), decay(h.weight_decay) {}
  HS_INLINE Real delta(Real weight, Real grad, Real* moments) const {
    moments[0] = 0.5f * moments[0] + grad;
    return -lr * (moments[0] + decay * weight);
  }
};
"""


def heavy_ball(h, step, weight, grad, moments):
    moments[0] = 0.5 * moments[0] + grad
    return -h.lr * (moments[0] + h.weight_decay * weight)


class HeavyBall(halfstep.FusedOptimizer):
    def __init__(self, params, lr=0.1, weight_decay=0.0, source=SOURCE, **options):
        self._rule = halfstep.Rule((halfstep.Moment("velocity"),), ("weight_decay",), heavy_ball, source, "HeavyBall")
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay}, **options)

    def rule(self, group):
        return self._rule


@pytest.mark.parametrize("mode", ["native", "fp32", "int8", "release"])
def test_a_downstream_rule_works_in_every_mode(mode, backend):
    if mode == "fp32" and not hasattr(torch.Tensor, "grad_dtype"):
        pytest.skip("needs torch 2.10")
    param, scaler = backend.param(noise((9, 131), 0), torch.bfloat16), halfstep.build_scaler("static")
    optimizer = HeavyBall([param], weight_decay=0.2, max_grad_norm=3.0, gradients=mode, backend=backend.option)
    exact, velocity = param.detach().cpu().double(), 0.0
    for step in 1, 2, 3:
        grad = step * noise(param.shape, step).sign()  # which 8 bits hold exactly
        scaler.scale((param.float() * grad.to(param.device)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        velocity = 0.5 * velocity + 3 * grad.double() / grad.double().norm()
        exact -= 0.1 * (velocity + 0.2 * exact)
    torch.testing.assert_close(optimizer.full_precision(param).cpu().double(), exact, rtol=0, atol=2e-6)
    assert optimizer.backend == backend.name


def test_the_self_check_finds_a_wrong_term_that_the_first_group_does_not_use(kernels):
    params = [kernels.param(torch.ones(8)) for _ in range(2)]
    groups = [{"params": params[:1]}, {"params": params[1:], "weight_decay": 0.1}]
    optimizer = HeavyBall(groups, source=SOURCE.replace("+ decay", "- decay"), backend="fused")
    sum(param.sum() for param in params).backward()
    with pytest.raises(halfstep.KernelError, match="self-check"):
        optimizer.step()
    assert all((param == 1).all() for param in params)


class HostReads(TorchDispatchMode):
    """The operators after which Python holds a value, or a shape that depends on values."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            self.seen.append(func)
        return func(*args, **(kwargs or {}))


@taking_modes
def test_a_steady_step_reads_nothing_on_the_host(mode, backend, monkeypatch):
    monkeypatch.setattr(hooks, "_SMALLEST_BUCKET", 1)
    params = [backend.param(noise(shape, 0), torch.bfloat16) for shape in [(33, 131), (5,), (3,)]]
    options = {"moments": "int4", "weights": "split8", "max_grad_norm": 1.0, "gradients": mode}
    optimizer, scaler = halfstep.AdamW(params, backend=backend.option, **options), halfstep.build_scaler("dynamic")
    for _ in range(2):
        with HostReads() as reads:
            scaler.scale(sum(param.float().square().sum() for param in params[:2])).backward()
            scaler.step(optimizer)
        scaler.update()
    assert not reads.seen and optimizer.state[params[0]]["step"] == 2


@taking_modes
@pytest.mark.parametrize("bucket", [1, 1000])
@pytest.mark.parametrize("edit", ["reversed", "first removed", "first replaced"])
def test_gradients_follow_their_parameters_when_a_group_is_edited(mode, bucket, edit, monkeypatch):
    monkeypatch.setattr(hooks, "_SMALLEST_BUCKET", bucket)
    params = [torch.zeros(4, requires_grad=True) for _ in range(4)]
    optimizer = HeavyBall(params[:3], lr=1.0, gradients=mode, backend="fused")
    members = {"reversed": params[2::-1], "first removed": params[1:3], "first replaced": [params[3], *params[1:3]]}
    optimizer.param_groups[0]["params"][:] = members[edit]
    sum(size * param.sum() for size, param in enumerate(params, start=1)).backward()
    optimizer.step()
    for size, param in enumerate(params, start=1):
        trained = any(param is member for member in members[edit])
        assert param.tolist() == pytest.approx([-size * trained] * 4) and (param.grad is None) == trained


def test_release_refuses_parameters_that_join_in_the_middle_of_a_step():
    first, second = (torch.zeros(4, requires_grad=True) for _ in range(2))
    optimizer = HeavyBall([first], max_grad_norm=1.0, gradients="release")
    (first.sum() + second.sum()).backward()
    optimizer.param_groups[0]["params"].append(second)
    with pytest.raises(RuntimeError, match=r"between backward\(\) and step\(\)"):
        optimizer.step()
    assert not second.any()


@taking_modes
def test_a_refused_gradient_waits_until_it_is_dropped(mode):
    model = nn.Sequential(nn.Embedding(4, 3, sparse=True), nn.Linear(3, 1))
    optimizer = halfstep.AdamW(model.parameters(), gradients=mode)
    model(torch.arange(2)).sum().backward()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="sparse gradient"):
            optimizer.step()
    optimizer.abandon_step()
    optimizer.step()
    assert all(param.grad is None for param in model.parameters()) and not optimizer.state.get(model[0].weight)


@taking_modes
def test_another_optimizer_of_the_same_parameters_is_told_that_it_gets_no_gradients(mode):
    param, other = (torch.zeros(4, requires_grad=True) for _ in range(2))
    ours = halfstep.AdamW([param], gradients=mode)
    (param.sum() + other.sum()).backward()
    torch.optim.SGD([other], lr=1.0).step()
    for theirs in torch.optim.SGD([param]), halfstep.MasterWeights([param], torch.optim.SGD):
        with pytest.raises(halfstep.ConfigError, match=f"With gradients='{mode}', backward has taken the gradient"):
            theirs.step()

    class Lookahead(torch.optim.Optimizer):
        def step(self):
            ours.step()

    Lookahead(ours.param_groups, {}).step()
    assert ours.state[param]["step"] == 1 and (other == -1).all()


@taking_modes
def test_two_optimizers_share_one_scaler_and_float64_works(mode):
    params = [torch.zeros(4, dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.float64)]
    optimizers = [HeavyBall([param], lr=1.0, gradients=mode, backend="portable") for param in params]
    scaler = halfstep.build_scaler("dynamic")
    scaler.scale(sum(3 * param.sum() for param in params)).backward()
    for optimizer in optimizers:
        scaler.step(optimizer)
        assert params_of(optimizer)[0].tolist() == pytest.approx([-3] * 4)
