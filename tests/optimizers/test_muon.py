"""Muon's arithmetic, batches and state, in one process."""

import itertools
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import halfstep
from halfstep.optimizers.muon import batches, matrices, newton_schulz
from halfstep.training.model.precision import WidenedMatmuls
from reference import Reference, assert_matches, noise, orthogonalised, params_of, snapshot, take_steps

MATRICES = ((40, 131), (131, 40), (40, 131), (32, 32))
SHAPES = (*MATRICES, (3, 12, 20), (8, 3, 3, 3), (0, 4), (7,), ())
EXACT = {"lr": 0.02, "matmul_dtype": "fp32"}


def weights(shapes=SHAPES):
    return [noise(shape, seed).requires_grad_() for seed, shape in enumerate(shapes)]


def flat(params):
    return torch.cat([param.detach().cpu().flatten() for param in params])


def share_of_distance(ours, theirs, start):
    return (flat(ours) - flat(theirs)).norm() / (flat(theirs) - flat(start)).norm()


@pytest.mark.parametrize(
    "options",
    [
        {"adjust_lr_fn": "original", "max_grad_norm": 1.0},
        {"adjust_lr_fn": "match_rms_adamw", "nesterov": False, "momentum": 0.8, "ns_steps": 4, "betas": (0.8, 0.9)},
        {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 0, "weight_decay": 0},
    ],
)
def test_it_matches_float64(options, backend):
    ours = halfstep.Muon(list(map(backend.param, weights())), backend=backend.option, **EXACT, **options)
    reference = Reference("Muon", weights(), lr=0.02, **options)
    take_steps(ours, range(3), reference, scale=4.0)
    assert_matches(ours, reference)
    assert ours.backend == backend.name


@pytest.mark.parametrize("dtype", ["fp32", torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_it_is_within_two_percent_of_torchs(options, dtype):
    ours = halfstep.Muon(weights(MATRICES), lr=0.02, matmul_dtype=dtype, backend="fused", **options)
    theirs = torch.optim.Muon(weights(MATRICES), lr=0.02, **options)
    for optimizer in ours, theirs:
        take_steps(optimizer, range(10))
    assert share_of_distance(params_of(ours), params_of(theirs), weights(MATRICES)) < 0.02


def test_a_group_of_adamw_is_adamw_to_the_bit():
    options = {"lr": 0.02, "weight_decay": 0.2, "betas": (0.8, 0.9)}
    for group, eps in ({}, 1e-3), ({"eps": 0.1}, 0.1):
        ours = halfstep.Muon([{"params": weights(), "algorithm": "adamw", **group}], adam_eps=1e-3, **options)
        theirs = halfstep.AdamW(weights(), eps=eps, **options)
        for optimizer in ours, theirs:
            take_steps(optimizer, range(2))
        assert snapshot(ours) == snapshot(theirs)


@pytest.mark.parametrize(
    ("shape", "options", "seen", "sizes", "dim"),
    [
        ((48, 20), {"split": 3}, (1, 48, 20), 16, 0),
        ((48, 20), {"split": [32, 8, 8]}, (1, 48, 20), (32, 8, 8), 0),
        ((20, 48), {"split": 3, "split_dim": 1}, (1, 20, 48), 16, 1),
        ((3, 20, 8), {"split": 2}, (3, 20, 8), 10, 0),
        ((3, 8, 20), {"split": (12, 8), "split_dim": 1}, (3, 8, 20), (12, 8), 1),
        ((12, 5, 3), {"flatten": True}, (1, 12, 15), 12, 0),
    ],
)
def test_each_matrix_in_a_weight_is_orthogonalised_and_scaled_alone(shape, options, seen, sizes, dim):
    params = [torch.zeros(shape) for _ in range(2)]
    take_steps(halfstep.Muon([{"params": params, **options}], lr=1.0, matmul_dtype="fp32"), (1,))
    for param in params:
        expected = [torch.cat(list(map(orthogonalised, m.split(sizes, dim))), dim) for m in param.grad.view(seen)]
        torch.testing.assert_close(-param.view(seen).double(), torch.stack(expected), rtol=0, atol=1e-5)


SPECTRA = {"flat": torch.ones(48), "falling": torch.logspace(0, -3, 48), "rank 2": (torch.arange(48) < 2).float()}


def matrix_with(spectrum):
    left, right = (torch.linalg.qr(noise((size, 48), size))[0] for size in (48, 192))
    return (left * spectrum @ right.T).bfloat16()


def iteration_error(matrix, dtype, steps=5):
    """Against the ordinary iteration in float64, as a share of its result."""
    exact = matrix.double() / matrix.double().norm()
    for _ in range(steps):
        gram = exact @ exact.T
        exact = 3.4445 * exact + (-4.775 * gram + 2.0315 * gram @ gram) @ exact
    batch = torch.stack([matrix, matrix]).to(dtype)
    with WidenedMatmuls(torch.bfloat16):  # which rounds alike on every processor
        newton_schulz.orthogonalise(batch, (3.4445, -4.775, 2.0315), steps, 1e-7, 2.0)
    return (batch[1] / 2 - exact).norm() / exact.norm()


@pytest.fixture(params=[False, True], ids=["whole products", "mirrored products"])
def mirroring(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(newton_schulz, "_SMALLEST_MIRRORED", 2)


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_steps_on_the_gram_matrix_are_the_ordinary_iteration(spectrum, mirroring):
    wide = matrix_with(SPECTRA[spectrum])
    for steps, matrix in itertools.product(range(10), [wide, wide.T, wide[:, :45]]):
        assert iteration_error(matrix, torch.float64, steps) < 1e-11
        assert iteration_error(matrix, torch.float32, steps) < 2e-4


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_in_bf16_they_are_about_as_accurate_as_ordinary_steps(spectrum, mirroring, monkeypatch):
    wide = matrix_with(SPECTRA[spectrum])
    cases = list(itertools.product([wide, wide.T, wide[:3]], (5, 6, 8, 12)))
    errors = [iteration_error(matrix, torch.bfloat16, steps) for matrix, steps in cases]
    monkeypatch.setattr(newton_schulz, "_GRAM_RATIO", math.inf)
    ordinary = [iteration_error(matrix, torch.bfloat16, steps) for matrix, steps in cases]
    assert sum(errors) < 1.5 * sum(ordinary)


def test_a_matrix_of_four_to_one_takes_two_thirds_of_the_arithmetic():
    with FlopCounterMode(display=False) as counter:
        newton_schulz.orthogonalise(noise((1, 8, 32), 0), (3.4445, -4.775, 2.0315), 5, 1e-7, 1.0)
    ordinary = 5 * 2 * (4 + 1 + 4) * 8**3
    assert 3 * counter.get_total_flops() == 2 * ordinary


def test_the_two_stages_round_with_independent_noise(backend):
    param = backend.param(torch.full((128, 128), 1.5), torch.bfloat16)
    formats = {"moments": "bf16", "weights": "native", "matmul_dtype": "fp32", "backend": backend.option}
    optimizer = halfstep.Muon([param], lr=0.5, weight_decay=0, momentum=0.15, ns_steps=0, **formats)
    param.grad = torch.ones_like(param)
    optimizer.step()
    # All elements are alike, so only the noise decides which of two neighbours each is rounded to.
    rounded = torch.stack([param.detach(), optimizer.state[param]["momentum_buffer"]]).flatten(1).cpu().double()
    assert [len(row.unique()) for row in rounded] == [2, 2]
    assert torch.corrcoef(rounded)[0, 1].abs() < 0.05


def test_batches_are_bounded_and_change_nothing(monkeypatch):
    shapes, sizes = [(16, 32)] * 5 + [(5, 16, 32), (40, 131)], []
    whole, bounded = (halfstep.Muon(weights(shapes), **EXACT) for _ in range(2))
    take_steps(whole, (1,))
    real = matrices.orthogonalise
    monkeypatch.setattr(batches, "CPU_BATCH", 1100)
    monkeypatch.setattr(matrices, "orthogonalise", lambda batch, *rest: (sizes.append(len(batch)), real(batch, *rest)))
    take_steps(bounded, (1,))
    assert sizes == [2, 2, 1, 2, 2, 1, 1]
    torch.testing.assert_close(params_of(bounded), params_of(whole), rtol=0, atol=1e-6)


@pytest.mark.parametrize("shapes", [[(16, 64)] * 3 + [(32, 32)], [(32, 32)] * 3, [(9, 16, 64)]])
def test_scratch_bytes_is_what_the_products_allocate(shapes, monkeypatch):
    monkeypatch.setattr(batches, "CPU_BATCH", 2100)
    optimizer = halfstep.Muon(weights(shapes), backend="fused", **EXACT)
    take_steps(optimizer, (1,))
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(itertools.accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))
    assert optimizer.scratch_bytes() == pytest.approx(peak, rel=0.03)


def test_a_channels_last_convolution_is_flattened_in_its_logical_order(backend):
    start = noise((8, 6, 3, 3), 0)
    param = start.to(backend.device, memory_format=torch.channels_last)
    optimizer, reference = halfstep.Muon([param], backend=backend.option, **EXACT), Reference("Muon", [start], lr=0.02)
    for seed in 1, 2:
        param.grad = noise(start.shape, seed).to(backend.device, memory_format=torch.channels_last)
        optimizer.step()
        reference.step([param.grad])
    assert_matches(optimizer, reference)


def test_a_zero_gradient_only_decays_and_one_bad_element_spoils_no_other(backend):
    params = [backend.param(torch.ones(8, 8)) for _ in range(3)]
    optimizer = halfstep.Muon(params, eps=0, backend=backend.option, **EXACT)
    grads = torch.stack([torch.zeros(8, 8), noise((8, 8), 1), noise((8, 8), 1)])
    grads[1, 0, :2], grads[2, 0, :2] = torch.tensor([math.inf, math.nan]), 0
    for param, grad in zip(params, grads, strict=True):
        param.grad = backend.tensor(grad)
    optimizer.step()
    torch.testing.assert_close(params[0].cpu(), torch.full((8, 8), 1 - 0.02 * 0.1))
    torch.testing.assert_close(params[1], params[2])


def test_the_smallest_setting_takes_4_1_bytes():
    params = [torch.zeros(768, 768, dtype=torch.bfloat16, requires_grad=True)]
    assert halfstep.Muon(params, moments="int8", weights="split8", gradients="release").bytes_per_param() < 4.1


def test_state_goes_to_torchs_muon_and_back():
    first, unbroken = (torch.optim.Muon(weights(MATRICES), lr=0.02, momentum=0.9) for _ in range(2))
    second, third = halfstep.Muon(params_of(first)), torch.optim.Muon(params_of(first))
    take_steps(first, (1, 2))
    second.load_state_dict(first.state_dict())
    take_steps(second, (3, 4))
    third.load_state_dict(second.export_state_dict())
    take_steps(third, (5, 6))
    take_steps(unbroken, range(1, 7))
    torch.testing.assert_close(third.state_dict()["state"], unbroken.state_dict()["state"])
    assert share_of_distance(params_of(third), params_of(unbroken), weights(MATRICES)) < 0.02


def test_state_goes_to_a_pair_of_torchs_optimizers_and_back():
    params = weights([(7,), (12, 20), (30, 4), (20, 12)])
    groups = [{"params": [p], "algorithm": name} for p, name in zip(params, ["adamw", "muon"] * 2, strict=True)]
    ours, again = (halfstep.Muon([dict(group) for group in groups], lr=lr) for lr in (0.02, 0.5))
    take_steps(ours, (1, 2))
    muon, adamw = (
        torch.optim.Muon({"params": p} for p in params[1::2]),
        torch.optim.AdamW([{"params": p} for p in params[::2]]),
    )
    muon.load_state_dict(ours.export_state_dict("muon"))
    adamw.load_state_dict(ours.export_state_dict("adamw"))
    for optimizer in muon, adamw, ours:
        optimizer.step()
    again.load_torch_states(muon.state_dict(), adamw.state_dict())
    torch.testing.assert_close(again.export_state_dict()["state"], ours.export_state_dict()["state"])
    assert [(group["lr"], group["eps"]) for group in again.param_groups] == [(0.02, 1e-8), (0.02, 1e-7)] * 2
    with pytest.raises(ValueError, match="another optimizer"):
        again.load_torch_states(
            adamw.state_dict() | {"param_groups": muon.state_dict()["param_groups"]}, adamw.state_dict()
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"momentum": 1.5}, "momentum must be"),
        ({"ns_steps": 2.5}, "ns_steps must be"),
        ({"ns_coefficients": (1, 2)}, "ns_coefficients must be"),
        ({"adjust_lr_fn": "match_rms"}, "match_rms_adamw"),
        ({"matmul_dtype": torch.float16}, "matmul_dtype"),
        ({"split": 0}, "split must be"),
        ({"split": 3}, "has 40 rows, which do not fit split=3"),
        ({"split": (8, 8)}, "has 40 rows"),
    ],
)
def test_bad_options_are_refused_in_any_group(options, message):
    for params, given in (weights(MATRICES), options), ([{"params": weights(MATRICES), **options}], {}):
        with pytest.raises(halfstep.ConfigError, match=message):
            halfstep.Muon(params, **given)


@pytest.mark.parametrize("edit", [{"ns_steps": -1}, {"algorithm": "adam"}, {"split": 3}])
def test_a_bad_edit_is_refused_before_anything_moves(edit):
    optimizer = halfstep.Muon(weights())
    take_steps(optimizer, (1,))
    before = snapshot(optimizer)
    optimizer.param_groups[0].update(edit)
    with pytest.raises(halfstep.ConfigError, match=next(iter(edit))):
        take_steps(optimizer, (2,))
    assert snapshot(optimizer) == before
