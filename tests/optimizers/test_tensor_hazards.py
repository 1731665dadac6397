"""Awkward tensors, and tensors that change between steps."""

import gc
import math
import weakref

import pytest
import torch

import halfstep
from reference import Reference, assert_matches, noise, snapshot, take_steps

LOW_BITS = ["master", "split16", "split8", "kahan"]


def pair(params, backend, name="AdamW", **options):
    optimizer = getattr(halfstep, name)(params, lr=0.02, backend=backend.option, **options)
    return optimizer, Reference(name, params, lr=0.02, **options)


def test_a_gradient_that_is_half_of_a_matrix(backend):
    param = backend.param(noise((8, 8), 0))
    optimizer, reference = pair([param], backend, max_grad_norm=1.0)
    param.grad = backend.tensor(noise((8, 16), 1)).chunk(2, 1)[0]
    optimizer.step()
    reference.step([param.grad])
    assert_matches(optimizer, reference)


@pytest.mark.parametrize("moments", ["fp32", "int8"])
def test_a_channels_last_weight_equals_a_contiguous_one(moments, backend):
    values = backend.tensor(noise((24, 33, 10, 10), 0), torch.bfloat16)
    optimizers = [
        halfstep.AdamW([weight.requires_grad_()], moments=moments, weights="split8", backend=backend.option)
        for weight in (values.clone(), values.to(memory_format=torch.channels_last))
    ]
    for optimizer in optimizers:
        take_steps(optimizer, (1, 2))
    assert snapshot(optimizers[0]) == snapshot(optimizers[1])


def test_nothing_is_written_between_a_strided_weights_elements(backend):
    whole = backend.tensor(noise((20, 30), 0))
    before = whole.clone()
    params = [whole[1:, 1:10:2].requires_grad_(), whole[1:, 10:20].requires_grad_()]
    optimizer, reference = pair(params, backend)
    take_steps(optimizer, (1, 2), reference)
    assert_matches(optimizer, reference)
    before[1:, 1:10:2], before[1:, 10:20] = (param.detach() for param in params)
    assert torch.equal(whole, before)


def test_an_expanded_gradient(backend):
    param = backend.param(noise((4, 5), 0))
    optimizer, reference = pair([param], backend, max_grad_norm=1.0, eps=0.1)
    param.grad = backend.tensor([0.5]).expand(4, 5)
    optimizer.step()
    reference.step([param.grad])
    assert_matches(optimizer, reference)


@pytest.mark.filterwarnings("ignore:halfstep is using its slower portable backend")
def test_a_lazily_negated_gradient_keeps_its_sign():
    param = noise(1, 0)
    optimizer, reference = halfstep.AdamW([param]), Reference("AdamW", [param])
    take_steps(optimizer, (1,), reference)
    param.grad = torch.complex(*noise((2, 1), 2)).conj().imag
    optimizer.step()
    reference.step([param.grad])
    assert_matches(optimizer, reference)


@pytest.mark.parametrize("sizes", [[1, 1, 0, 1, 0], [0], [0, 0, 3], [3] * 600 + [0], [127, 128, 129, 70001]], ids=len)
@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
def test_every_element_is_updated_once(sizes, name, backend):
    # Views that start one element in, so that no address is aligned.
    params = [backend.tensor(noise(size + 1, size))[1:].requires_grad_() for size in sizes]
    optimizer, reference = pair(params, backend, name, max_grad_norm=1.0)
    take_steps(optimizer, (1, 2), reference)
    assert_matches(optimizer, reference, atol=5e-6)


def test_each_parameter_counts_its_own_steps(backend):
    params = [backend.param(noise(7, seed)) for seed in range(3)]
    optimizer, _ = pair(params[:2], backend, max_grad_norm=2.0)
    reference = Reference("AdamW", params, lr=0.02, max_grad_norm=2.0)
    for step, active in enumerate([{0, 1}, {0}, set(), {1, 2}, {0, 1, 2}]):
        if step == 3:
            optimizer.add_param_group({"params": params[2]})
        for index, param in enumerate(params):
            param.grad = backend.tensor(noise(7, 10 * step + index)) if index in active else None
        optimizer.step()
        reference.step([param.grad for param in params])
    assert_matches(optimizer, reference)
    assert [int(optimizer.state[param]["step"]) for param in params] == [3, 3, 2]


def test_more_groups_than_one_launch_holds(backend):
    params = [backend.param(noise(3, seed)) for seed in range(150)]
    groups = [{"params": [param], "lr": 1e-3 * index} for index, param in enumerate(params)]
    references = [Reference("AdamW", group["params"], lr=group["lr"]) for group in groups]
    take_steps(halfstep.AdamW(groups, backend=backend.option), (1,))
    for param, reference in zip(params, references, strict=True):
        reference.step([param.grad])
        torch.testing.assert_close(param.detach().cpu().double(), reference.weights[0], rtol=0, atol=1e-6)


def test_groups_may_mix_dtypes_and_backends(backend):
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.bfloat16]
    params = [backend.param(noise(300, 0), dtype) for dtype in dtypes]
    groups = [{"params": params[:3]}, {"params": params[3:], "backend": "portable", "weights": "master"}]
    optimizer = halfstep.LAMB(groups, lr=0.02, backend=backend.option)
    reference = Reference("LAMB", params, lr=0.02)
    take_steps(optimizer, (1, 2, 3), reference, scale=4.0)
    assert_matches(optimizer, reference)
    assert set(optimizer.backend.split("+")) == {backend.name, "portable"}


@pytest.mark.parametrize("weights", LOW_BITS)
@pytest.mark.parametrize("edit", ["copy", "replace", "zero"])
def test_edited_weights_are_the_ones_trained(weights, edit, backend):
    param = backend.param(noise(300, 0), torch.bfloat16)
    optimizer = halfstep.AdamW([param], lr=1e-3, weight_decay=0, weights=weights, backend=backend.option)
    take_steps(optimizer, (1, 2))
    new = backend.tensor(torch.zeros(300) if edit == "zero" else noise(300, 9) / 100, torch.bfloat16)
    if edit == "replace":
        param.data = new.clone()
    else:
        param.data.copy_(new)
    take_steps(optimizer, (3,))
    moved = (optimizer.full_precision(param) - new).abs()
    assert moved.max() < 1.2e-3 and moved.mean() > 2e-4


def test_a_model_that_changes_dtype_keeps_its_moments(backend):
    param = backend.param(noise(300, 0), torch.bfloat16)
    optimizer, reference = pair([param], backend)
    take_steps(optimizer, (1, 2), reference)
    param.data, param.grad = optimizer.full_precision(param), None
    take_steps(optimizer, (3, 4), reference)
    assert_matches(optimizer, reference)


@pytest.mark.parametrize("change", ["transposed", "in place", "float64", "new dict"])
def test_state_may_be_replaced_between_steps(change, backend):
    param = backend.param(noise((20, 20), 0))
    optimizer, reference = pair([param], backend)
    take_steps(optimizer, (1, 2), reference)
    state = optimizer.state[param]
    if change == "transposed":
        state["exp_avg"] = state["exp_avg"].t().contiguous().t()
    elif change == "in place":
        state["exp_avg"].data = state["exp_avg"].clone()
    elif change == "float64":
        state["exp_avg_sq"], state["step"] = state["exp_avg_sq"].double(), 2
    else:
        optimizer.state[param] = {key: value.clone() for key, value in state.items()}
    take_steps(optimizer, (3, 4), reference)
    assert_matches(optimizer, reference)


def test_a_step_count_shared_by_hand_counts_once(backend):
    params = [backend.param(noise(5, seed)) for seed in (0, 1)]
    optimizer, reference = pair(params, backend)
    take_steps(optimizer, (1,), reference)
    optimizer.state[params[1]]["step"] = optimizer.state[params[0]]["step"]
    take_steps(optimizer, (2, 3), reference)
    assert_matches(optimizer, reference)


def test_offloaded_state_and_dropped_gradients_are_freed(backend):
    param = backend.param(noise(300, 0))
    optimizer, _ = pair([param], backend, max_grad_norm=1.0)
    take_steps(optimizer, (1,))
    watched = [weakref.ref(optimizer.state[param].pop("exp_avg")), weakref.ref(param.grad)]
    optimizer.zero_grad()
    gc.collect()
    assert [reference() for reference in watched] == [None, None]


@pytest.mark.parametrize("victim", ["weight", "gradient", "state"])
def test_released_storage_is_refused(victim, backend):
    param = noise(300, 0).to(backend.device).requires_grad_()
    optimizer, _ = pair([param], backend)
    take_steps(optimizer, (1,))
    tensor = {"weight": param, "gradient": param.grad, "state": optimizer.state[param]["exp_avg"]}[victim]
    tensor.untyped_storage().resize_(0)
    try:
        with pytest.raises((RuntimeError, ValueError), match=r"released|holds no data"):
            optimizer.step()
    finally:
        tensor.untyped_storage().resize_(1200)  # or printing it would crash


def test_backward_after_a_step_is_autograds_error(backend):
    param = backend.param(noise(5, 0))
    optimizer, _ = pair([param], backend)
    param.grad = torch.ones_like(param)
    loss = (param * param).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_closure_runs_with_gradients_enabled(backend):
    param = backend.param([3.0])
    optimizer, _ = pair([param], backend, weight_decay=0)

    def closure():
        loss = param.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == 9
    assert param.item() == pytest.approx(2.98)


def test_float64_is_updated_in_float64():
    param = noise(300, 0, torch.float64).requires_grad_()
    optimizer = halfstep.AdamW([param], lr=0.02, max_grad_norm=1.0, backend="portable")
    reference = Reference("AdamW", [param], lr=0.02, max_grad_norm=1.0)
    take_steps(optimizer, (1, 2, 3), reference)
    assert_matches(optimizer, reference, atol=1e-14)
    with pytest.raises(halfstep.KernelError, match="float64"):
        halfstep.AdamW([param], backend="fused").step()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (None, "listed twice"),
        (torch.zeros(3, dtype=torch.complex64), "complex64"),
        (torch.zeros(3, dtype=torch.int32), "int32"),
        (torch.zeros(1).expand(3), "share memory"),
        (torch.zeros(3).to_sparse(), "sparse"),
    ],
    ids=["twice", "complex", "integer", "expanded", "sparse"],
)
def test_a_bad_parameter_is_refused_by_name(bad, cause):
    good = torch.zeros(3)
    bad = good if bad is None else bad.detach()
    good.grad, bad.grad = torch.ones(3), torch.zeros_like(bad)
    with pytest.raises(halfstep.ConfigError, match=f"'head.weight'.*{cause}"):
        halfstep.AdamW([("body.weight", good), ("head.weight", bad)])


def test_a_sparse_gradient_is_refused_before_anything_changes(backend):
    params = [backend.param(noise((4, 3), seed)) for seed in (0, 1)]
    optimizer = halfstep.AdamW(zip(["dense", "embedding"], params, strict=True), backend=backend.option)
    take_steps(optimizer, (1,))
    before = snapshot(optimizer)
    params[1].grad = params[1].grad.to_sparse()
    with pytest.raises(RuntimeError, match=r"'embedding'.*sparse gradient"):
        optimizer.step()
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("stride", [1, 2])
def test_two_parameters_on_the_same_memory_are_refused(stride, backend):
    whole = backend.tensor(noise(10, 0))
    optimizer, _ = pair([whole[:6].requires_grad_(), whole[4::stride].requires_grad_()], backend)
    with pytest.raises(halfstep.ConfigError, match="shares memory with parameter 0"):
        take_steps(optimizer, (1,))


def test_default_dtype_autocast_and_the_global_generator_play_no_part(backend):
    results = []
    for dtype in torch.float32, torch.bfloat16:
        param = backend.param(noise((32, 256), 0), torch.bfloat16)
        param.grad = backend.tensor(noise((32, 256), 1), torch.bfloat16)
        generator = torch.get_rng_state()
        torch.set_default_dtype(dtype)
        try:
            with torch.autocast(backend.device.type, enabled=dtype == torch.bfloat16):
                optimizer = halfstep.LAMB([param], moments="int8", weights="split8", backend=backend.option)
                optimizer.step(scale=math.pi)
        finally:
            torch.set_default_dtype(torch.float32)
        assert torch.equal(generator, torch.get_rng_state())
        results.append(snapshot(optimizer))
    assert results[0] == results[1]


@pytest.mark.huge
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def test_a_tensor_above_2_to_the_31_is_updated_to_its_last_element(device):
    size = 2**31 + 1001
    param = torch.ones(size, dtype=torch.bfloat16, device=device)
    param.grad = torch.ones_like(param)
    options = {"moments": "int8", "weights": "native", "rounding": "nearest", "backend": "fused"}
    optimizer = halfstep.AdamW([param], lr=0.25, weight_decay=0, max_grad_norm=1e9, **options)
    optimizer.step()
    assert optimizer.last_step.grad_norm.item() == pytest.approx(math.sqrt(size), rel=1e-6)
    assert all(bool((piece == 0.75).all()) for piece in param.split(2**26))
