"""Ranks share Muon's matrix products, and get what one process gets."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gloo_ranks import assert_same, assert_same_on_all_ranks, from_all_ranks, on_ranks, run_ranks
from plugin_rules import ROW_SCALED, WithRule
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import halfstep
from halfstep.ops.tensors.sharding import placed_like, whole
from halfstep.optimizers.gradients import hooks
from halfstep.optimizers.muon import batches, matrices
from reference import noise

pytestmark = pytest.mark.integration
OPTIONS = {"lr": 0.02, "matmul_dtype": "fp32", "backend": "fused", "max_grad_norm": 1.0, "ema_decay": 0.9}
MATRICES = 4 + 1 + 3 + 1 + 4 + 1


class Net(nn.Module):
    """On three ranks nearly every shard is uneven, and `narrow` and `experts` leave the last rank nothing."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(11, 70)
        self.layers = nn.Sequential(*(nn.Linear(70, 70) for _ in range(4)))
        self.narrow, self.qkv, self.conv = nn.Linear(70, 2), nn.Linear(70, 20), nn.Conv2d(3, 5, 2)
        self.experts = nn.Parameter(torch.randn(4, 10, 6))
        self.wide, self.head = nn.Linear(70, 10), nn.Linear(70, 11)

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens)).tanh())


def build(mesh=None, dtype=torch.float32, **options):
    model = Net().to(dtype)
    if mesh is not None:
        for module in *model.layers, model:
            fully_shard(module, mesh=mesh)
    return model, halfstep.Muon(model, split={"qkv.weight": (10, 5, 5)}, **{**OPTIONS, **options})


def world():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def train(model, optimizer, steps):
    for step in steps:
        for index, param in enumerate(model.parameters()):
            param.grad = placed_like(noise(param.shape, 100 * step + index, param.dtype), param)
        optimizer.step()
        optimizer.zero_grad()


def values(model, optimizer):
    return [whole(optimizer.full_precision(p, averaged)) for p in model.parameters() for averaged in (False, True)]


def assert_like_one_process(ours, alone):
    for (got, expected), atol in zip(zip(values(*ours), values(*alone), strict=True), [2e-6, 1e-4] * 99, strict=False):
        torch.testing.assert_close(got, expected, rtol=0, atol=atol)  # the average's 16 bits round at random


def matrices_in_a_step(model, optimizer, step):
    """On each rank."""
    counts, real = [], matrices.orthogonalise
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrices, "orthogonalise", lambda batch, *rest: (counts.append(len(batch)), real(batch, *rest)))
        train(model, optimizer, (step,))
    return from_all_ranks(sum(counts))


def assert_shared(ours, alone):
    for limit, step in (batches.CPU_BATCH, 1), (1, 2):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(batches, "CPU_BATCH", limit)
            counts = matrices_in_a_step(*ours, step)
        assert sum(counts) == MATRICES and sum(map(bool, counts)) > 1
        train(*alone, (step,))
    assert_like_one_process(ours, alone)


def checkpoint_of(model, optimizer, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    return dict(
        zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer, options=options), strict=True)
    ), options


def resumed(folder, flatten, **options):
    model, optimizer = build(world(), **options)
    state, options = checkpoint_of(model, optimizer, flatten)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, **state, options=options)
    return model, optimizer


SMALL = {"dtype": torch.bfloat16, "moments": "int8", "weights": "split8", "matmul_dtype": "bf16"}


def shard_train_and_save(folder):
    ours = build(world())
    assert_shared(ours, build())
    dcp.save(checkpoint_of(*ours, flatten=True)[0], checkpoint_id=folder / "plain")
    small = build(world(), **SMALL)
    train(*small, (1, 2))
    dcp.save(checkpoint_of(*small, flatten=False)[0], checkpoint_id=folder / "small")
    momentum = whole(small[1].export_state_dict()["state"][1]["momentum_buffer"])
    torch.save((values(*small), momentum), folder / f"small{dist.get_rank()}.pt")


def resume_and_train(folder):
    ours, alone = resumed(folder / "plain", flatten=True), build()
    train(*ours, (3, 4))
    train(*alone, (1, 2, 3, 4))
    assert_like_one_process(ours, alone)
    small = resumed(folder / "small", flatten=False, **SMALL)
    momentum = whole(small[1].export_state_dict()["state"][1]["momentum_buffer"])
    assert_same((values(*small), momentum), torch.load(folder / "small0.pt"))


def test_fsdp2_on_three_ranks_matches_one_process_and_resumes_on_two(tmp_path):
    run_ranks(3, shard_train_and_save, folder=tmp_path)
    run_ranks(2, resume_and_train, folder=tmp_path)


MODERN = {"ns_coefficients": "polar_express", "row_beta": 0.9, "cautious_decay": True}


def train_and_save_rows(folder):
    ours = build(world(), **MODERN)
    assert_shared(ours, build(**MODERN))
    dcp.save(checkpoint_of(*ours, flatten=False)[0], checkpoint_id=folder)

    models = Net(), fully_shard(Net(), mesh=world())
    pairs = [(model, WithRule([model.narrow.weight, model.qkv.weight], ROW_SCALED)) for model in models]
    for pair in pairs:
        train(*pair, (1, 2))
    torch.testing.assert_close(*([whole(param) for param in model.parameters()] for model in models))


def resume_rows(folder):
    ours, alone = resumed(folder, flatten=False, **MODERN), build(**MODERN)
    train(*ours, (3,))
    train(*alone, (1, 2, 3))
    assert_like_one_process(ours, alone)

    by_columns = nn.ParameterList([distribute_tensor(noise((4, 6), 0), world(), [Shard(1)])])
    with pytest.raises(halfstep.ConfigError, match="sharded along their first dimension"):
        halfstep.Muon(by_columns, row_beta=0.9)


def test_state_for_each_row_is_sharded_and_resharded(tmp_path):
    run_ranks(3, train_and_save_rows, folder=tmp_path)
    run_ranks(2, resume_rows, folder=tmp_path)


@on_ranks(3)
def test_replicas_share_the_work_and_stay_equal():
    ours = build(replicas=dist.group.WORLD)
    assert_shared(ours, build())
    assert_same_on_all_ranks(values(*ours))


@on_ranks(2)
def test_gradients_may_be_released_during_fsdp2s_backward():
    hooks._SMALLEST_BUCKET = 1
    ours, alone = build(world(), gradients="release"), build(gradients="release")
    alone[1].sum_norm_over(None)
    for model, optimizer in ours, alone:
        for _ in range(2):
            model(torch.arange(11)).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(values(*ours), values(*alone), rtol=0, atol=2e-4)


@pytest.mark.integration
@on_ranks(4)
def test_meshes_of_two_dimensions():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    assert_shared(build(mesh), build())  # hybrid sharding
    assert_shared(build(mesh, **MODERN), build(**MODERN))

    model = Net()
    parallelize_module(model.layers, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    parallelize_module(model, mesh["tensor"], {"wide": ColwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    ours, alone = (model, halfstep.Muon(model, split={"qkv.weight": (10, 5, 5)}, **OPTIONS)), build()
    for pair in ours, alone:
        train(*pair, (1, 2))
    assert_like_one_process(ours, alone)

    for placements in (Shard(0), Shard(0)), (Shard(2), Shard(0)), (Shard(1), Replicate()), (Shard(2), Shard(1)):
        starts = [noise((3, 7, 9), seed) for seed in range(3)]
        models = (
            nn.ParameterList(distribute_tensor(start.clone(), mesh, placements) for start in starts),
            nn.ParameterList(starts),
        )
        ours, alone = ((model, halfstep.Muon(model, **OPTIONS)) for model in models)
        for pair in ours, alone:
            train(*pair, (1, 2))
        assert_like_one_process(ours, alone)
