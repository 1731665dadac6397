"""Tensors for every way in which a kernel walks memory, and checks of steps and copies over them."""

import math

import torch

import halfstep
from reference import Reference, noise

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = [FP32, BF16, FP16]


def whole(tensor):
    return tensor


def channels_last(tensor):
    return tensor.permute(0, 3, 1, 2)


def as_convolution(tensor):
    return tensor.view(9, 64, 3, 3)


# For a weight and for its gradient: the shape that is allocated, and the view of it that the kernel gets.
LAYOUTS = {
    "several chunks of whole packs": 2 * [((70, 512), whole)],
    "rows that end in a short block": 2 * [((53, 264), whole)],
    "rows that end in a tail": 2 * [((33, 131), whole)],
    "a tail alone": 2 * [((5,), whole)],
    "no dimensions": 2 * [((), whole)],
    "no elements": 2 * [((0, 4), whole)],
    "odd addresses": 2 * [((4226,), lambda tensor: tensor[1:])],
    "a gradient in a bucket": [((33, 128), whole), ((4226,), lambda tensor: tensor[2:].view(33, 128))],
    "channels_last": 2 * [((9, 3, 3, 64), channels_last)],
    "a channels_last weight": [((9, 3, 3, 64), channels_last), ((9, 576), as_convolution)],
    "a channels_last gradient": [((9, 576), as_convolution), ((9, 3, 3, 64), channels_last)],
    "transposed": 2 * [((131, 33), torch.t)],
    "every other element": 2 * [((33, 262), lambda tensor: tensor[:, 1::2])],
    "half of each row": 2 * [((33, 272), lambda tensor: tensor[:, 136:])],
}
WEIGHT, GRADIENT = 0, 1


def placed(layout, side, seed, dtype, device):
    """The allocation and its view. All values are between 1/2 and 3/2 in size, so that each one counts."""
    shape, view = LAYOUTS[layout][side]
    values = noise(shape, seed)
    allocation = (values.sign() + values.frac() / 2).to(device, dtype)
    return allocation, view(allocation)


def views(side, seed, dtype, device):
    return [placed(layout, side, seed, dtype, device)[1] for layout in LAYOUTS]


def assert_only_the_view_changed(layout, side, allocation, before):
    outside = torch.ones(allocation.shape, dtype=torch.bool)
    LAYOUTS[layout][side][1](outside).fill_(False)
    assert torch.equal(allocation.cpu()[outside], before.cpu()[outside]), f"{layout}: a neighbour was overwritten"


# What storing the moments may add to one element's error in one step, as a share of the step's full size.
MOMENT_ERRORS = {"fp32": 2e-6, "fp16": 1e-3, "bf16": 1e-2, "int8": 2e-2, "int4": 0.25}
LOW_BITS = {"native": 0, "kahan": 7, "split4": 4, "split8": 8, "split16": 16, "master": 16}
STEPS, LR, SCALE = 3, 0.125, 4.0


def assert_steps_match_float64(device, name, dtype, moments, weights, **options):
    """Clipped and scaled steps over all layouts at once. Each element is checked."""
    own = {"SGD": {}, "Lion": {"betas": (0.8, 0.9)}}.get(name, {"betas": (0.8, 0.9), "eps": 1e-4})
    options = {"lr": LR, "weight_decay": 0.1, "max_grad_norm": 50.0, **own, **options}
    allocations, params = zip(*(placed(layout, WEIGHT, 0, dtype, device) for layout in LAYOUTS), strict=True)
    optimizer = getattr(halfstep, name)(params, moments=moments, weights=weights, backend="fused", **options)
    reference = Reference(name, params, **options)
    for step in range(1, STEPS + 1):
        for layout, param in zip(LAYOUTS, params, strict=True):
            param.grad = placed(layout, GRADIENT, step, dtype, device)[1]
        norm = reference.step([param.grad for param in params], SCALE)
        optimizer.step(scale=SCALE)
        assert abs(float(optimizer.last_step.grad_norm) / norm - 1) < 1e-6, "the gradient norm is wrong"
    assert optimizer.backend == "cuda" and norm > options["max_grad_norm"]

    resolution = max(torch.finfo(dtype).eps / 2 ** LOW_BITS[weights], torch.finfo(FP32).eps)
    bound = STEPS * (LR * MOMENT_ERRORS[moments] + 2 * resolution)
    for layout, allocation, param, expected in zip(LAYOUTS, allocations, params, reference.weights, strict=True):
        errors = (optimizer.full_precision(param).cpu() - expected).abs()
        assert (errors <= bound).all(), f"{layout}: a weight is off by {errors.max():.2e}, and may be by {bound:.2e}"
        assert errors.numel() < 100 or errors.mean() <= bound / 5, f"{layout}: the mean error is {errors.mean():.2e}"
        assert_only_the_view_changed(layout, WEIGHT, allocation, placed(layout, WEIGHT, 0, dtype, "cpu")[0])


def assert_copies_are_exact(device, source_dtype, dtype):
    """From each gradient's layout into its weight's. A copy must also flag what is not finite."""
    sources = views(GRADIENT, 1, source_dtype, device)
    allocations, copies = zip(*(placed(layout, WEIGHT, 0, dtype, device) for layout in LAYOUTS), strict=True)
    for factor in 0.3, torch.tensor(3.0, device=device):
        assert not halfstep.scale_tensors(sources, factor, copies, backend="fused")
        for layout, source, copy in zip(LAYOUTS, sources, copies, strict=True):
            assert torch.equal(copy, (source.float() * factor).to(dtype)), f"{layout}: the copy is wrong"
    for layout, allocation, source, copy in zip(LAYOUTS, allocations, sources, copies, strict=True):
        assert_only_the_view_changed(layout, WEIGHT, allocation, placed(layout, WEIGHT, 0, dtype, "cpu")[0])
        if source.numel():
            source[(-1,) * source.dim()] = math.inf
            assert halfstep.scale_tensors([source], 0.5, [copy], backend="fused"), layout
