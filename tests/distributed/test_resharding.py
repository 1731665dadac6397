"""torch.distributed.checkpoint carries every format exactly between different numbers of ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gloo_ranks import assert_same, on_ranks, run_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

import halfstep

pytestmark = pytest.mark.integration

FORMATS = {
    "fp32_split16": {"moments": "fp32", "weights": "split16"},
    "bf16_kahan": {"moments": "bf16", "weights": "kahan"},
    "fp16_master": {"moments": "fp16", "weights": "master"},
    "int8_split8": {"moments": "int8", "weights": "split8"},
    "int8_native": {"moments": "int8", "weights": "native"},
    "int4_averaged": {"moments": "int4", "weights": "split8", "ema_decay": 0.9},
    "masters": None,
}


def build(options, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(200, 37), nn.Linear(2100, 2)).bfloat16()
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    if options is None:
        return model, halfstep.MasterWeights(torch.optim.SGD(model.parameters(), lr=2**-10, momentum=0.5))
    return model, halfstep.AdamW(model.parameters(), backend="fused", **options)


def train(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for param in model.parameters():
            # Rows of different sizes, so that a scale on the wrong row would show.
            grad = (torch.randn(param.shape) * torch.logspace(-3, 1, len(param)).view(-1, *[1] * (param.dim() - 1))).to(
                param.dtype
            )
            sharded = isinstance(param, DTensor)
            param.grad = distribute_tensor(grad, param.device_mesh, param.placements) if sharded else grad
        optimizer.step()
        optimizer.zero_grad()


def everything(model, optimizer):
    states = optimizer.state_dict()["state"]
    tensors = [{"weight": param, **states[index]} for index, param in enumerate(model.parameters())]
    return [{key: t.full_tensor() if isinstance(t, DTensor) else t for key, t in state.items()} for state in tensors]


def checkpoint_of(model, optimizer, options=None):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options), strict=True))


def load(model, optimizer, folder, options=None):
    state = checkpoint_of(model, optimizer, options)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=options
    )


def save_every_format(folder):
    for name, options in FORMATS.items():
        model, optimizer = build(options)
        train(model, optimizer, range(3))
        dcp.save(checkpoint_of(model, optimizer), checkpoint_id=folder / name)
        train(model, optimizer, range(3, 5))
        torch.save(everything(model, optimizer), folder / f"{name}.{dist.get_rank()}.pt")


def resume_every_format(folder):
    for name, options in FORMATS.items():
        model, optimizer = build(options, seed=1)
        load(model, optimizer, folder / name)
        train(model, optimizer, range(3, 5))
        assert_same(everything(model, optimizer), torch.load(folder / f"{name}.0.pt"))


@pytest.fixture(scope="module")
def saved_by_two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    run_ranks(2, save_every_format, folder=folder)
    return folder


@pytest.mark.parametrize("ranks", [1, 3])
def test_other_ranks_continue_bit_for_bit(saved_by_two, ranks):
    run_ranks(ranks, resume_every_format, folder=saved_by_two)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_model_without_shards_continues_bit_for_bit(saved_by_two):
    resume_every_format(saved_by_two)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("int8_split8", {"moments": "fp32"}),
        ("int8_split8", {"moments": "fp16"}),
        ("fp16_master", {"moments": "int8"}),
        ("fp32_split16", {"weights": "native"}),
    ],
)
def test_a_load_that_would_cast_between_formats_is_refused(saved_by_two, name, change):
    with pytest.raises(ValueError, match="formats that it was saved in"):
        load(*build({**FORMATS[name], **change}), saved_by_two / name)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("name", "weights"), [("int8_split8", "split16"), ("fp32_split16", "split8")])
def test_torch_itself_refuses_low_bits_of_another_width(saved_by_two, name, weights):
    with pytest.raises(dcp.CheckpointException, match=r"Size mismatch.*low_bits"):
        load(*build({**FORMATS[name], "weights": weights}), saved_by_two / name)


@on_ranks(2)
def test_asking_for_the_state_is_not_a_step():
    asked, untouched = build(FORMATS["int8_split8"]), build(FORMATS["int8_split8"])
    state = get_optimizer_state_dict(*asked)["state"]
    assert [int(entry["step"]) for entry in state.values()] == [0] * 4
    for run in asked, untouched:
        train(*run, range(2))
    assert_same(everything(*asked), everything(*untouched))


@on_ranks(2)
def test_flattened_and_gathered_state_dicts_continue_bit_for_bit(tmp_path):
    for name in FORMATS:
        original, flattened, gathered = (build(FORMATS[name]) for _ in range(3))
        train(*original, range(2))
        options = StateDictOptions(flatten_optimizer_state_dict=True)
        dcp.save(checkpoint_of(*original, options), checkpoint_id=tmp_path / name)
        load(*flattened, tmp_path / name, options)
        state = get_optimizer_state_dict(*original, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        gathered[0].load_state_dict(original[0].state_dict())
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_optimizer_state_dict(*gathered, state, options=options)
        for run in original, flattened, gathered:
            train(*run, range(2, 4))
        assert_same(everything(*flattened), everything(*original))
        assert_same(everything(*gathered), everything(*original))
