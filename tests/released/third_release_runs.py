"""Small training runs with what the third release (75a3fb4) added, so that it and this one can run them."""

import second_release_runs as second
import torch
from second_release_runs import AVERAGED, CLIPPED, Setting, pattern

import halfstep

THREE_BYTES = {"moments": "int4", "second_moment": "factored", "weights": "split4", "gradients": "release"}
SETTINGS = {
    "relative": Setting("AdamW", {"moments": "int8", "weights": "split8", "seed": 3}, width=128, tolerance=3e-3),
    "factored": Setting("AdamW", {"second_moment": "factored", **CLIPPED}, width=128),
    "three_bytes": Setting("AdamW", {**THREE_BYTES, **CLIPPED, "offload": True}, width=128, tolerance=3e-2),
    "adafactor": Setting("Adafactor", {"relative_step": False, "beta1": 0.9}, torch.float16, "dynamic"),
    "average": Setting("AdamW", AVERAGED),
    "offset_average": Setting("AdamW", {**AVERAGED, "ema_storage": "offset"}),
    "muon": Setting("Muon", {"matmul_dtype": "fp32", **AVERAGED}),
    "unstepped": Setting("AdamW"),
    "unstepped_fp16": Setting("AdamW", {}, torch.float16),
}
SAVES = [
    *((name, layout) for name in SETTINGS for layout in ("state_dict", "pickle")),
    *((name, "named") for name in SETTINGS if name != "factored"),
    *((name, "direct") for name in ("three_bytes", "average")),
    *((name, "flattened") for name in ("three_bytes", "offset_average")),
]
SHARDED = ["three_bytes", "adafactor"]  # saved as "named" by two ranks


class Run(second.Run):
    settings = SETTINGS


def offloaded_optimizer(device):
    """Of one weight that is large enough for its state to leave a GPU."""
    weight = pattern((256, 128), 1).to(device, torch.bfloat16).requires_grad_()
    return halfstep.AdamW([weight], lr=0.01, offload=True, **THREE_BYTES)


def train_offloaded(optimizer, steps):
    (weight,) = optimizer.param_groups[0]["params"]
    for step in steps:
        weight.backward((pattern(weight.shape, 1) + pattern(weight.shape, 20 * step)).to(weight))
        optimizer.step()
        optimizer.zero_grad()
    return optimizer.full_precision(weight).cpu()
