"""The `gpu` fixture runs a test on a virtual sm_90, a virtual sm_80, and a real GPU if there is one."""

import pytest
import torch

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
