"""The `gpu` fixture runs a test on a virtual sm_90, a virtual sm_80, and a real GPU if there is one."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import virtual_gpu
from marks import ON_GPU

VIRTUAL = [pytest.param(number, id=f"sm_{number}", marks=pytest.mark.virtual_gpu) for number in (90, 80)]


@pytest.fixture
def virtual_gpus(request):
    """Both of them. They stay for the life of the process, so they start only if no other tests are selected."""
    if request.config.option.markexpr == "virtual_gpu":
        virtual_gpu.install()
    if virtual_gpu.architectures != [90, 80]:
        pytest.skip("run it with: pytest -m virtual_gpu")
    for index in 0, 1:
        torch.cuda.synchronize(index)  # so that no test inherits unfinished work
    return [torch.device("cuda", 0), torch.device("cuda", 1)]


@pytest.fixture(params=VIRTUAL)
def virtual(request, virtual_gpus):
    """One virtual GPU of each architecture, and never a real one."""
    return virtual_gpus[virtual_gpu.architectures.index(request.param)]


@pytest.fixture(params=[*VIRTUAL, ON_GPU])
def gpu(request):
    if request.param == "cuda":
        return torch.device("cuda", 0)
    return request.getfixturevalue("virtual_gpus")[virtual_gpu.architectures.index(request.param)]


@pytest.fixture(params=[VIRTUAL[0], ON_GPU])
def first_gpu(request):
    """For libraries that choose the device themselves."""
    if request.param != "cuda":
        request.getfixturevalue("virtual_gpus")
    return torch.device("cuda", 0)


@pytest.fixture
def fake_ranks():
    """Makes a mesh of this shape, as its first rank. The others are made up: gathering repeats this rank's values."""

    def start(*shape):
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=math.prod(shape))
        return init_device_mesh("cuda", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])

    yield start
    if dist.is_initialized():
        dist.destroy_process_group()
