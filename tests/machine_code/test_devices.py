"""No kernel gets an address from another device. The virtual GPU stops at one."""

import copy
from array import array

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import halfstep
import virtual_gpu
from halfstep.ops.runtimes.cpu import CpuRuntime
from reference import Reference, assert_matches, noise, take_steps
from virtual_gpu.device import owner_of

pytestmark = [pytest.mark.virtual_gpu, pytest.mark.usefixtures("virtual_gpus")]

DEVICES = ["cpu", "cuda:0", "cuda:1"]
STRANGERS = [(home, away) for home in DEVICES for away in DEVICES if home != away]


@pytest.fixture(autouse=True)
def watch_cpu_kernels(monkeypatch):
    """The virtual GPU's memory is the host's, so a CPU kernel would not crash on it. This looks at what it is given."""

    def watch(method):
        original = getattr(CpuRuntime, method)

        def watched(runtime, first, payload, *rest):
            words = array("Q", bytes(payload))
            assert all(owner_of(word) is None for word in words), "a CPU kernel got an address of a GPU"
            return original(runtime, first, payload, *rest)

        monkeypatch.setattr(CpuRuntime, method, watched)

    watch("launch")
    watch("upload")


@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
@pytest.mark.parametrize(("home", "away"), STRANGERS)
def test_the_lr_and_the_scale_may_be_on_another_device(home, away, name):
    param, lr, scale = noise(300, 0).to(home), torch.tensor(0.01, device=away), torch.tensor(4.0, device=away)
    optimizer = getattr(halfstep, name)([param], lr=lr, max_grad_norm=1.0, backend="fused")
    reference = Reference(name, [param], max_grad_norm=1.0)
    for step in 1, 2:
        reference.options["lr"] = lr.fill_(0.01 * step).item()
        param.grad = noise(300, step).to(home)
        optimizer.step(scale=scale.fill_(4 * step))
        reference.step([param.grad], 4 * step)
    assert_matches(optimizer, reference)


@pytest.mark.parametrize(("home", "away"), STRANGERS)
def test_torchs_grad_scaler_may_keep_its_flag_on_another_device(home, away):
    param = noise(300, 0).to(home)
    optimizer = halfstep.AdamW([param], max_grad_norm=1.0, backend="fused")
    reference = Reference("AdamW", [param], max_grad_norm=1.0)
    param.grad = noise(300, 1).to(home)
    for found_inf in 1.0, 0.0:
        optimizer.grad_scale, optimizer.found_inf = (torch.tensor(value, device=away) for value in (8.0, found_inf))
        optimizer.step()
    reference.step([param.grad], 8.0)
    assert_matches(optimizer, reference)


@pytest.mark.parametrize(("home", "away"), STRANGERS)
def test_a_copys_factor_may_be_on_another_device_but_not_its_destination(home, away):
    source = torch.ones(300, device=home)
    assert not halfstep.scale_tensors([source], torch.tensor(3.0, device=away), backend="fused")
    assert (source == 3).all()
    with pytest.raises(halfstep.KernelError, match="across devices"):
        halfstep.scale_tensors([source], 2.0, [torch.zeros(300, device=away)], backend="fused")


@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
@pytest.mark.parametrize("devices", [DEVICES, DEVICES[::-1]], ids=["cpu first", "gpu first"])
def test_one_optimizer_clips_across_three_devices(devices, name):
    params = [noise(5000, seed).to(device) for seed, device in enumerate(devices)]
    optimizer = getattr(halfstep, name)(params, max_grad_norm=1.0, backend="fused")
    reference = Reference(name, params, max_grad_norm=1.0)
    with virtual_gpu.recording() as launches:
        take_steps(optimizer, (1, 2), reference, scale=2.0)
    assert_matches(optimizer, reference)
    assert {launch.device for launch in launches} == {0, 1} and torch.cuda.current_device() == 0


@pytest.mark.parametrize("how", ["moved", "loaded"])
@pytest.mark.parametrize(("home", "away"), STRANGERS)
def test_state_follows_its_parameter_to_another_device(home, away, how):
    param = noise(5000, 0, torch.bfloat16).to(home)
    optimizer, reference = halfstep.AdamW([param], backend="fused"), Reference("AdamW", [param])
    take_steps(optimizer, (1,), reference)
    if how == "moved":
        param.grad, param.data = None, param.data.to(away)
    else:
        param, saved = param.to(away), optimizer.state_dict()
        optimizer = halfstep.AdamW([param], backend="fused")
        optimizer.load_state_dict(saved)
    take_steps(optimizer, (2,), reference)
    assert_matches(optimizer, reference)
    assert {str(tensor.device) for tensor in optimizer.state[param].values()} == {away}


@pytest.mark.parametrize("offloaded", [False, True], ids=["on the GPU", "offloaded"])
def test_fsdp2_steps_its_shards_where_they_are(offloaded, fake_ranks):
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 80)
    twin = copy.deepcopy(model)
    fully_shard(model, mesh=fake_ranks(1), **{"offload_policy": CPUOffloadPolicy()} if offloaded else {})
    optimizer = halfstep.AdamW(model.parameters(), max_grad_norm=1.0, backend="fused")
    twins_optimizer = torch.optim.AdamW(twin.double().parameters())
    for seed in 1, 2:
        batch = noise((4, 64), seed)
        model(batch.cuda()).square().sum().backward()
        optimizer.step()
        twin(batch.double()).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        twins_optimizer.step()
        for each in optimizer, twins_optimizer:
            each.zero_grad()
    assert optimizer.backend == ("cpu" if offloaded else "cuda")
    for param, expected in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(param.to_local().cpu().double(), expected, rtol=0, atol=1e-5)
