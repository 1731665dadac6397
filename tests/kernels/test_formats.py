"""The formats' invariants, through the kernels. The rule `Assign` lets a test store any fp32 value."""

import pytest
import torch

import halfstep
from halfstep.ops import backends
from halfstep.ops.runtimes import cpu
from reference import noise, take_steps

# `Assign` divides by nothing.
pytestmark = pytest.mark.filterwarnings("ignore:.*relative_to")

SOURCE = """
struct Rule {
  HS_INLINE Rule(const Hyper&, i64) {}
  HS_INLINE Real delta(Real, Real grad, Real* moments) const { moments[0] = moments[1] = grad; return grad; }
};
"""


def assign(h, step, weight, grad, moments):
    moments[:] = grad, grad
    return grad


class Assign(halfstep.FusedOptimizer):
    """Adds the gradient to the weight, and stores it in both moments."""

    RULE = halfstep.Rule((halfstep.Moment("signed"), halfstep.Moment("squared", squared=True)), (), assign, SOURCE)

    def __init__(self, params, **options):
        super().__init__(params, {"lr": 1.0}, **options)

    def rule(self, group):
        return self.RULE


@pytest.fixture(params=[False, True], ids=["best", "plain"])
def path(request, backend, monkeypatch):
    if request.param and backend.name != "cpu":
        pytest.skip("only the CPU has paths")
    if request.param:
        monkeypatch.setattr(backends, "runtime_for", lambda device: backends._cpu_runtime(list(cpu.PATHS)[-1]))


def store(values, dtype, backend, **options):
    """The optimizer and parameter after adding fp32 `values` to zero."""
    param = backend.param(torch.zeros(values.shape), dtype)
    param.grad = torch.zeros_like(param)
    param.grad.data = backend.tensor(values)
    optimizer = Assign([param], backend=backend.option, **options)
    optimizer.step()
    return optimizer, param


def normal_floats():
    """Every sign, exponent and bf16 mantissa, each with the low bits at which rounding turns, and a random one."""
    high = torch.arange(2**16, dtype=torch.int32).unsqueeze(1) << 16
    random = torch.randint(2**16, (2**16, 1), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    edges = torch.tensor([0, 1, 0x7F, 0x80, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    values = torch.cat([high + edges, high + random], dim=1).view(torch.float32).flatten()
    return values[(values.abs() >= 2.0**-126) & (values.abs() <= torch.finfo(torch.bfloat16).max)]


def test_split16_is_exact_and_its_high_half_is_nearest(backend, path):
    values = normal_floats()
    optimizer, param = store(values, torch.bfloat16, backend, weights="split16")
    param.grad.data.zero_()
    optimizer.step()  # the kernel must also read what it wrote
    assert torch.equal(optimizer.full_precision(param).cpu(), values)
    error = (param.detach().cpu().double() - values).abs()
    assert torch.equal(error, (values.bfloat16().double() - values).abs())


@pytest.mark.parametrize(("weights", "error"), [("split8", 2**-16), ("split4", 2**-12)])
def test_fewer_low_bits_round_to_nearest(weights, error, backend, path):
    values = normal_floats()
    optimizer, param = store(values, torch.bfloat16, backend, weights=weights, rounding="nearest")
    held = optimizer.full_precision(param).cpu()
    assert ((held.double() / values - 1).abs() <= error).all()
    param.grad.data.zero_()
    optimizer.step()  # the kernel must also read what it wrote
    assert torch.equal(optimizer.full_precision(param).cpu(), held)


@pytest.mark.parametrize("other", ["split16", "split8", "master", "kahan"])
def test_four_low_bits_convert_to_and_from_the_other_formats(other):
    param = noise((33, 131), 0, torch.bfloat16).requires_grad_()
    optimizer = halfstep.SGD([param], weights="split4", backend="portable")
    take_steps(optimizer, [1])
    before = optimizer.full_precision(param)
    assert optimizer.state[param]["low_nibbles"].shape == (33, 66) and not torch.equal(before, param.float())
    for weights in other, "split4":
        optimizer.param_groups[0]["weights"] = weights
        torch.testing.assert_close(optimizer.full_precision(param), before, rtol=2**-23 * (other == "master"), atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_nearest_rounding_is_torchs(dtype, backend, path):
    values = torch.cat([normal_floats(), torch.tensor([0x1000, 0x3000]).int().add(0x3F800000).view(torch.float32)])
    _, param = store(values, dtype, backend, weights="native", rounding="nearest")
    assert torch.equal(param.detach().cpu(), values.to(dtype))


@pytest.mark.parametrize(
    ("dtype", "weights", "value", "gap"),
    [
        (torch.bfloat16, "native", 1.0, 2**-7),
        (torch.float16, "native", 1.0, 2**-10),
        (torch.float16, "native", 0.0, 2**-24),
        (torch.bfloat16, "split8", 1.0, 2**-15),
        (torch.bfloat16, "split4", 1.0, 2**-11),
        (torch.bfloat16, "kahan", 1 + 2**-9, 2**-16),
    ],
)
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype, weights, value, gap, backend, path):
    shares = torch.tensor([0, 1 / 64, 0.25, 0.5, 63 / 64]).unsqueeze(1)
    values = torch.cat([value + gap * shares, -value - gap * shares]).expand(-1, 2**14)
    optimizer, param = store(values, dtype, backend, weights=weights)
    rounded_up = (optimizer.full_precision(param).cpu().double() * values.sign() - value).clamp(min=0) / gap
    assert ((rounded_up == 0) | (rounded_up == 1)).all()
    shares = shares.repeat(2, 1).squeeze(1)
    assert ((rounded_up.mean(1) - shares).abs() <= 4.5 * (shares * (1 - shares) / 2**14).sqrt()).all()


def test_one_elements_noise_is_unbiased_over_steps(backend):
    optimizer, param = store(torch.full((16,), 1 + 2**-9), torch.bfloat16, backend, weights="native")
    rounded_up = torch.zeros(16)
    for _ in range(800):
        param.data.zero_()
        optimizer.step()
        rounded_up += param.detach().cpu() > 1
    assert ((rounded_up / 800 - 0.25).abs() < 4.5 * (0.25 * 0.75 / 800) ** 0.5).all()


def test_every_backend_draws_the_same_noise_and_seeds_differ(backend):
    values = noise(100_000, 0)
    ours, other_seed = (store(values, torch.bfloat16, backend, weights="native", seed=seed)[1] for seed in (5, 6))
    portable = type(backend)("portable", torch.device("cpu"), "portable")
    assert torch.equal(ours.cpu(), store(values, torch.bfloat16, portable, weights="native", seed=5)[1])
    assert 0.3 < (ours != other_seed).float().mean() < 0.37


@pytest.mark.parametrize(("moments", "weights"), [("bf16", "native"), ("int8", "split8"), ("int4", "split4")])
def test_each_element_is_stored_in_its_place_with_its_own_noise(moments, weights, backend):
    results = []
    for where in backend, type(backend)("portable", torch.device("cpu"), "portable"):
        param = where.param(noise((40, 333), 0), torch.bfloat16)
        param.grad = where.tensor(noise((40, 333), 1).abs() / 64, torch.bfloat16)
        optimizer = Assign([param], backend=where.option, moments=moments, weights=weights, seed=5)
        optimizer.step()
        state = optimizer.state[param]
        results.append(
            [tensor.cpu() for tensor in (optimizer.full_precision(param), state["signed"], state["squared"])]
        )
    (weight, *codes), (expected_weight, *expected_codes) = results
    assert torch.equal(weight, expected_weight)
    # A kernel's rough root now and then picks the next code. With other noise, a third would differ.
    for ours, expected in zip(codes, expected_codes, strict=True):
        assert (ours != expected).float().mean() < 0.02


@pytest.mark.parametrize("moments", ["fp16", "int8"])
@pytest.mark.parametrize("size", [1e-18, 1.0, 1e18])
def test_scaled_moments_are_unbiased_and_never_lose_a_positive_square(moments, size, backend, path):
    values = size * torch.tensor([1, 0.3, 1e-2, 1e-3, 1e-8, 1e-16, 0, 0.7]).repeat(2048, 16)
    optimizer, _ = store(values, torch.float32, backend, moments=moments)
    state = {key: value.cpu() for key, value in optimizer.export_state_dict()["state"][0].items()}
    assert torch.equal(state["squared"] > 0, values > 0)
    for key in "signed", "squared":
        means = state[key].double().view(-1, 8).mean(0)
        torch.testing.assert_close(means[:4], values[0, :4].double(), rtol=5e-3, atol=0)
