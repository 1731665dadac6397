"""For any shapes, strides, offsets and sequence of steps, every backend agrees with float64."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import halfstep
from halfstep.optimizers.contract import FORMATS
from reference import Reference, noise

# The mean error that one step may add, as a share of lr.
TOLERANCES = {"fp32": 2e-5, "fp16": 1e-3, "bf16": 5e-3, "int8": 2e-2, "int4": 0.15}
LR = 0.05

small_shapes = st.lists(st.integers(0, 7), max_size=4).map(tuple)
scaled_shapes = st.tuples(st.integers(33, 70), st.sampled_from([127, 128, 129, 255, 256, 300]))
layouts = st.tuples(st.integers(0, 9), st.sampled_from([1, 1, 2, 3]), st.integers(0, 3))
tensors = st.lists(st.tuples(small_shapes | scaled_shapes, layouts, layouts), min_size=1, max_size=4)
steps = st.lists(
    st.tuples(st.sampled_from([None, 0.25, 1024.0]), st.sets(st.integers(0, 3), max_size=2), st.booleans()),
    min_size=1,
    max_size=4,
)


def laid_out(values, layout, backend):
    """A view with an offset, gaps between its elements and rotated dimensions, in a buffer of NaN."""
    offset, gap, rotation = layout
    order = torch.arange(values.dim()).roll(rotation)
    buffer = backend.tensor(torch.full((offset + values.numel() * gap,), math.nan), values.dtype)
    view = buffer[offset::gap].view(values.permute(order.tolist()).shape).permute(order.argsort().tolist())
    return view.copy_(values), buffer


@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
@settings(max_examples=50, suppress_health_check=list(HealthCheck))
@given(formats=st.sampled_from(FORMATS), tensors=tensors, steps=steps, clip=st.sampled_from([None, 5.0]))
def test_any_run_agrees_with_float64(name, backend, formats, tensors, steps, clip):
    dtype, options = formats
    params, buffers = zip(
        *(laid_out(noise(shape, 0, dtype), layout, backend) for shape, layout, _ in tensors), strict=True
    )
    optimizer = getattr(halfstep, name)(params, lr=LR, max_grad_norm=clip, backend=backend.option, **options)
    reference = Reference(name, params, lr=LR, max_grad_norm=clip)
    for step, (scale, missing, overflow) in enumerate(steps, start=1):
        for index, (param, (shape, _, layout)) in enumerate(zip(params, tensors, strict=True)):
            grad = noise(shape, 10 * step + index, dtype)
            if overflow and (scale or clip) and index == 1:
                grad.view(-1)[-1:] = math.inf
            param.grad = None if index in missing else laid_out(grad, layout, backend)[0]
        optimizer.step(scale=scale)
        norm = reference.step([param.grad for param in params], scale)
        assert bool(optimizer.last_step.skipped) == math.isinf(norm)
        if scale or clip:
            assert optimizer.last_step.grad_norm.item() == pytest.approx(norm, rel=1e-6)

    tolerance = len(steps) * LR * TOLERANCES[options["moments"]]
    for param, buffer, expected in zip(params, buffers, reference.weights, strict=True):
        error = (optimizer.full_precision(param).cpu() - expected).abs()
        assert error.sum() <= tolerance * max(param.numel(), 4) and (error <= 50 * tolerance).all()
        assert buffer.isnan().sum() == buffer.numel() - param.numel()
