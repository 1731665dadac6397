"""Cautious decay, Polar Express and NorMuon."""

import copy
import math

import pytest
import torch

import halfstep
from halfstep.optimizers.muon.newton_schulz import orthogonalise
from halfstep.training.model.precision import WidenedMatmuls
from reference import Reference, assert_matches, noise, orthogonalised, params_of, snapshot, take_steps

SHAPES = ((40, 131), (131, 40), (40, 131), (32, 32), (3, 12, 20), (8, 3, 3, 3), (0, 4), (7,))
MODERN = {"cautious_decay": True, "ns_coefficients": "polar_express", "row_beta": 0.9}
MUON = {"lr": 0.02, "adjust_lr_fn": "match_rms_adamw"}


def weights(shapes=SHAPES, dtype=torch.float32):
    return [noise(shape, seed, dtype).requires_grad_() for seed, shape in enumerate(shapes)]


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def assert_decays_cautiously(name, options, params, **arguments):
    options = {"lr": 0.02, "weight_decay": 0.5, "cautious_decay": True, **options}
    optimizer, reference = getattr(halfstep, name)(params, **options, **arguments), Reference(name, params, **options)
    take_steps(optimizer, range(3), reference)
    assert_matches(optimizer, reference)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"maximize": True, "amsgrad": True}),
        ("AdamW", {"second_moment": "factored"}),
        ("AnyPrecisionAdamW", {"moments": "fp32"}),
        ("FairseqAdam", {}),
        ("JukeboxAdam", {}),
        ("Lion", {}),
    ],
)
@pytest.mark.parametrize("backend", ["portable", pytest.param("fused", marks=pytest.mark.integration)])
def test_cautious_decay_matches_float64(name, options, backend):
    assert_decays_cautiously(name, options, weights(SHAPES[:1]), backend=backend)


def test_all_three_match_float64_on_every_backend(backend):
    params = list(map(backend.param, weights()))
    assert_decays_cautiously("Muon", {**MUON, **MODERN}, params, matmul_dtype="fp32", backend=backend.option)


@pytest.mark.parametrize("option", MODERN)
def test_each_works_alone_and_only_then_adds_keys(option):
    options = {**MUON, option: MODERN[option]}
    plain = halfstep.Muon(weights(), backend="portable", **MUON)
    optimizer = halfstep.Muon(weights(), backend="portable", matmul_dtype="fp32", **options)
    reference = Reference("Muon", weights(), **options)
    take_steps(optimizer, range(3), reference)
    take_steps(plain, [0])
    assert_matches(optimizer, reference)
    assert optimizer.param_groups[0].keys() - plain.param_groups[0].keys() == {option} - {"ns_coefficients"}
    new_state = {key for _, key in snapshot(optimizer).keys() - snapshot(plain).keys()}
    assert new_state == ({"row_avg_sq"} if option == "row_beta" else set())


@pytest.mark.parametrize("split", [2, (4, 8)])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("shape", [(12, 12), (2, 12, 12)])
def test_each_part_of_a_fused_weight_has_its_own_rows(shape, dim, split):
    options = {"matmul_dtype": "fp32", "backend": "portable", **MUON, **MODERN}
    (fused,) = weights([shape])
    sizes, axis = split if isinstance(split, tuple) else 6, dim - 2
    parts = [part.detach().clone().requires_grad_() for part in fused.split(sizes, axis)]
    optimizers = halfstep.Muon([{"params": [fused], "split": split, "split_dim": dim}], **options)
    optimizers = optimizers, halfstep.Muon(parts, **options)
    for seed in range(3):
        fused.grad = noise(shape, seed + 1)
        for part, grad in zip(parts, fused.grad.split(sizes, axis), strict=True):
            part.grad = grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(fused, torch.cat(parts, axis))


@pytest.mark.parametrize("shape", [(48, 192), (64, 64)])
def test_polar_express_holds_in_bf16_on_ill_conditioned_matrices(shape):
    rows, columns = shape
    matrices = []
    for seed in range(60):
        left, right = torch.linalg.qr(noise((rows, rows), seed)).Q, torch.linalg.qr(noise((columns, rows), -seed)).Q
        matrices.append(left * torch.logspace(0, -(1 + seed), rows) @ right.T)
    batch = torch.stack(matrices).bfloat16()
    expected = torch.stack([orthogonalised(matrix, ns_coefficients="polar_express") for matrix in batch])
    with WidenedMatmuls(torch.bfloat16):
        orthogonalise(batch, "polar_express", 5, 1e-7, 1.0)
    assert torch.linalg.matrix_norm(batch.float(), 2).max() < 1.1 * torch.linalg.matrix_norm(expected, 2).max()


# The formats, and the error that they may leave, as a share of the distance travelled.
MODES = {
    "native": ({"moments": "int4", "weights": "split4"}, 0.3),
    "fp32": ({}, 1e-4),
    "int8": ({"moments": "fp16", "weights": "master"}, 0.05),
    "release": ({"moments": "int8", "weights": "split8", "ema_decay": 0.5}, 0.05),
}


@pytest.mark.parametrize("gradients", MODES)
@pytest.mark.parametrize("backend", ["portable", pytest.param("fused", marks=pytest.mark.integration)])
def test_they_follow_float64_skip_and_resume_in_every_mode(gradients, backend):
    formats, allowed = MODES[gradients]

    def build(params):
        return halfstep.Muon(
            params, gradients=gradients, matmul_dtype="fp32", backend=backend, **MUON, **MODERN, **formats
        )

    def step(optimizer, seed, size=1.0):
        scaler, params = halfstep.build_scaler("static", init_scale=8.0), params_of(optimizer)
        grads = [size * noise(p.shape, 100 * seed + i, p.dtype) for i, p in enumerate(params)]
        scaler.scale(sum((p.float() * g).sum() for p, g in zip(params, grads, strict=True))).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return grads

    params = weights((*SHAPES[:3], (9,)), torch.bfloat16)
    optimizer, reference, start = build(params), Reference("Muon", params, **MUON, **MODERN), flat(params)
    for seed in 1, 2, 3:
        reference.step(step(optimizer, seed))
    error = flat(map(optimizer.full_precision, params)) - flat(reference.weights)
    assert error.abs().sum() < allowed * (flat(reference.weights) - start).abs().sum()

    before = snapshot(optimizer)
    step(optimizer, 4, size=math.inf)
    assert optimizer.last_step.skipped and snapshot(optimizer) == before

    resumed = build([param.detach().clone().requires_grad_() for param in params])
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for each in optimizer, resumed:
        step(each, 5)
    assert snapshot(resumed) == snapshot(optimizer) != before
    optimizer.reset_moments()
    assert not optimizer.state[params[0]]["row_avg_sq"].any()


def test_a_plain_run_may_go_on_with_rows_and_a_zero_gradient_moves_nothing():
    plain = halfstep.Muon(weights(SHAPES[:1]), backend="portable", weight_decay=0)
    optimizer = halfstep.Muon(weights(SHAPES[:1]), backend="portable", weight_decay=0, **MODERN)
    (param,) = params_of(optimizer)
    param.grad = torch.zeros_like(param)
    optimizer.step()
    assert torch.equal(param, weights(SHAPES[:1])[0])
    take_steps(plain, [1])
    optimizer.load_state_dict(plain.state_dict())
    take_steps(optimizer, [2])
    assert param.isfinite().all() and optimizer.state[param]["row_avg_sq"].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ns_coefficients": "polar"}, "three finite numbers or 'polar_express'"),
        ({"ns_coefficients": "polar_express", "ns_steps": 3}, "is made for ns_steps=5"),
        ({"row_beta": 1.0}, "row_beta must be at least 0 and below 1"),
        ({"cautious_decay": "no"}, "cautious_decay must be True or False"),
    ],
)
def test_bad_values_are_refused(options, message):
    with pytest.raises(halfstep.ConfigError, match=message):
        halfstep.Muon(weights(), **options)
