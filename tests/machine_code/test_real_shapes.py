"""The GPU's main loop takes the shapes of real models, and gives the bits of the loop that takes anything."""

import pytest
import torch

import halfstep
from reference import noise, snapshot

THREE_BYTES = {"moments": "int4", "weights": "split4", "second_moment": "factored"}
# Rows that end in a short block, over two work items; short rows; experts in one work item; convolutions.
SHAPES = [(53, 264), (130, 40), (3, 40, 72), (16, 40, 3, 3), (16, 40, 3, 3)]
SETTINGS = [
    ("AdamW", {"moments": "int8", "weights": "split8"}),
    ("AdamW", THREE_BYTES),
    ("AdamW", {**THREE_BYTES, "gradients": "int8"}),
    ("LAMB", {"moments": "int8", "weights": "split8", "max_grad_norm": None}),
    ("Adafactor", {"weights": "split4"}),
]


def stepped(name, options, device, aligned):
    """The last weight is channels_last, if it is aligned. An odd address keeps a weight from the main loop."""
    params = []
    for seed, shape in enumerate(SHAPES):
        values = noise(shape, seed, torch.bfloat16)
        memory = torch.zeros(values.numel() + 1, dtype=values.dtype, device=device)
        params.append(values.to(device) if aligned else memory[1:].view(shape).copy_(values))
    if aligned:
        params[-1] = params[-1].contiguous(memory_format=torch.channels_last)
    optimizer = getattr(halfstep, name)([param.requires_grad_() for param in params], backend="fused", **options)
    for step in range(2):
        grads = [noise(shape, step) * noise(shape[1:], 5).exp() for shape in SHAPES]
        torch.autograd.backward(params, [grad.to(device, torch.bfloat16) for grad in grads])
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.backend == "cuda"
    return snapshot(optimizer)


@pytest.mark.parametrize(
    ("name", "options"), SETTINGS, ids=lambda value: "+".join(value) if isinstance(value, dict) else value
)
def test_both_loops_give_the_same_bits(name, options, gpu):
    main, other = (stepped(name, options, gpu, aligned) for aligned in (True, False))
    assert [key for key in main if main[key] != other[key]] == []
