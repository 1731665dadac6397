"""Factored moments, Adafactor and four low bits on uneven and empty shards, against one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gloo_ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import halfstep
from reference import noise

pytestmark = pytest.mark.integration
# On three ranks: uneven shards, an empty one, stacked experts, a convolution and a vector.
SHAPES = [(37, 131), (2, 2100), (4, 40, 36), (31, 16, 3, 3), (7,)]
FACTORED = {"lr": 0.01, "second_moment": "factored"}
THREE_BYTES = {**FACTORED, "moments": "int4", "weights": "split4"}


class Weights(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weights = nn.ParameterList(noise(shape, seed, dtype) for seed, shape in enumerate(SHAPES))

    def forward(self, step):
        """Rows differ in size, so that a sum over one shard would show. The mean of three such gradients is exact."""
        grads = [noise(w.shape, 10 * step + i).mul(4).round() * 3 for i, w in enumerate(self.weights)]
        sizes = [2.0 ** (torch.arange(len(w)) * 4 // len(w)).view(-1, *[1] * (w.dim() - 1)) for w in self.weights]
        return sum((w.float() * grad * size).sum() for w, grad, size in zip(self.weights, grads, sizes, strict=True))


def build(name, options, dtype, sharded):
    model = Weights(dtype)
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = getattr(halfstep, name)(model.parameters(), **{"backend": "fused", **options})
    if not sharded:
        optimizer.sum_norm_over(None)
    return model, optimizer


def train(model, optimizer, steps):
    for step in steps:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()


def contents(model, optimizer):
    states = optimizer.export_state_dict()["state"]
    found = [{"weight": optimizer.full_precision(p), **states[index]} for index, p in enumerate(model.parameters())]
    return [{key: t.full_tensor() if isinstance(t, DTensor) else t for key, t in state.items()} for state in found]


@on_ranks(3)
def test_three_shards_match_one_process_and_reshard(tmp_path):
    for name, options, tolerance in [
        ("AdamW", FACTORED, 1e-5),
        ("AdamW", {**FACTORED, "max_grad_norm": 1.0, "backend": "portable"}, 1e-5),
        ("AdamW", {**FACTORED, "max_grad_norm": 1.0, "gradients": "release"}, 1e-5),
        ("AdamW", {**FACTORED, "max_grad_norm": 1.0, "gradients": "int8"}, 2e-2),
        ("Adafactor", {"clip_threshold": 0.5, "max_grad_norm": 1.0, "gradients": "release"}, 1e-5),
        ("Adafactor", {"beta1": 0.9, "backend": "portable"}, 1e-5),
    ]:
        alone, sharded = (build(name, options, torch.float32, cut) for cut in (False, True))
        train(*alone, [1, 2]), train(*sharded, [1, 2])
        for ours, expected in zip(contents(*sharded), contents(*alone), strict=True):
            for key in expected.keys() - {"step"}:
                assert (ours[key] - expected[key]).norm() <= tolerance * expected[key].norm(), (name, options, key)

    saver = build("AdamW", THREE_BYTES, torch.bfloat16, sharded=True)
    train(*saver, [1, 2])
    dcp.save(dict(enumerate(get_state_dict(*saver))), checkpoint_id=tmp_path)
    for cut in False, True:
        loader = build("AdamW", THREE_BYTES, torch.bfloat16, cut)
        state = dict(enumerate(get_state_dict(*loader)))
        dcp.load(state, checkpoint_id=tmp_path)
        set_state_dict(*loader, model_state_dict=state[0], optim_state_dict=state[1])
        torch.testing.assert_close(contents(*loader), contents(*saver), rtol=0, atol=0)

    full = build("AdamW", {}, torch.float32, sharded=False)
    train(*full, [1, 2])
    converted = [build("AdamW", FACTORED, torch.float32, cut) for cut in (False, True)]
    for _, optimizer in converted:
        optimizer.load_state_dict(full[1].state_dict())
    torch.testing.assert_close(*(contents(*run) for run in converted))
