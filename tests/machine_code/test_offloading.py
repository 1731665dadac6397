"""`offload=True` on a GPU. The virtual one also raises at every race, and counts bytes and waits."""

import copy
import gc
import inspect
import io
import math
import re
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import fully_shard

import halfstep
import virtual_gpu
from halfstep.ops.offload import host_memory, staging
from halfstep.optimizers.gradients import hooks
from marks import ON_GPU
from reference import noise, params_of

# Lines that end in a short block and in half a byte; one long line; too small to be offloaded; a convolution.
SHAPES = ((259, 131), (288, 128), (7,), (64, 60, 3, 3))
INT8 = {"moments": "int8", "weights": "split8"}
THREE_BYTES = {"moments": "int4", "weights": "split4", "second_moment": "factored"}
SMALL_BUFFER = {"offload": True, "offload_buffer_mb": 0.3}  # a bay holds one work item of INT8, and no tensor


@pytest.fixture(params=[pytest.param(90, id="sm_90", marks=pytest.mark.virtual_gpu), ON_GPU])
def gpu(request):
    return torch.device("cuda", 0) if request.param == "cuda" else request.getfixturevalue("virtual_gpus")[0]


@pytest.fixture
def virtual(virtual_gpus):
    return virtual_gpus[0]


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(hooks, "_SMALLEST_BUCKET", 1)


def build(device, name="AdamW", shapes=SHAPES, **options):
    params = [noise(shape, seed).to(device, torch.bfloat16) for seed, shape in enumerate(shapes)]
    params = [nn.Parameter(p.to(memory_format=torch.channels_last) if p.dim() == 4 else p) for p in params]
    return getattr(halfstep, name)(params, **{"lr": 0.02, "max_grad_norm": 1.0, "backend": "fused", **options})


def backward(optimizer, seed, scaler=None, size=1.0):
    grads = [(size * noise(p.shape, 10 * seed + i)).to(p) for i, p in enumerate(params_of(optimizer))]
    loss = sum((param * grad).float().sum() for param, grad in zip(params_of(optimizer), grads, strict=True))
    (loss if scaler is None else scaler.scale(loss)).backward()


def train(optimizer, seeds):
    for seed in seeds:
        for batch in range(1 + (optimizer.gradients == "int8")):
            backward(optimizer, 2 * seed + batch)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def everything(optimizer):
    entries = [{"weight": param, **optimizer.state[param]} for param in params_of(optimizer)]
    return [{key: value.detach().cpu().clone() for key, value in entry.items()} for entry in entries]


def assert_same(ours, theirs):
    torch.testing.assert_close(everything(ours), everything(theirs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options", "buffer_mb"),
    [
        ("AdamW", {**INT8, "gradients": "release"}, 0.3),
        ("AdamW", {**INT8, "gradients": "int8"}, 0.3),
        ("AdamW", {**THREE_BYTES, "gradients": "int8"}, 0.3),
        ("AdamW", {**THREE_BYTES, "gradients": "release", "ema_decay": 0.9}, 0.5),
        ("AdamW", {**INT8, "gradients": "int8", "backend": "portable"}, 0.3),
        ("LAMB", {}, 0.7),
        ("Muon", {**INT8, "ema_decay": 0.9}, 0.5),
        ("Adafactor", {"weights": "split4", "relative_step": False, "gradients": "release"}, 256),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else str(value),
)
def test_the_result_is_that_without_offloading(name, options, buffer_mb, gpu):
    ours = train(build(gpu, name, offload=True, offload_buffer_mb=buffer_mb, **options), (1, 2))
    theirs = train(build(gpu, name, **options), (1, 2))
    assert_same(ours, theirs)
    assert ours.gradient_norms() == theirs.gradient_norms() and ours.backend == theirs.backend
    for param in params_of(ours):
        on_host = [tensor for tensor in ours.state[param].values() if tensor.is_cpu]
        assert bool(on_host) == (param.dim() > 1) and all(tensor.is_pinned() for tensor in on_host)
    assert ours.bytes_per_param() == theirs.bytes_per_param() and ours.memory_use().host > theirs.memory_use().host == 0


def test_each_group_chooses_for_itself_and_may_change_its_mind(gpu):
    runs = []
    for offload in True, False:
        first, *others = params_of(build(gpu))
        groups = [{"params": [first], "offload": offload}, {"params": others}]
        runs.append(train(halfstep.AdamW(groups, max_grad_norm=1.0, gradients="int8", **INT8), [1]))
    ours, theirs = runs
    assert [ours.state[param]["exp_avg"].is_cpu for param in params_of(ours)] == [True, False, False, False]
    for group, offload in zip(ours.param_groups, (False, True), strict=True):
        group["offload"] = offload
    assert_same(train(ours, [2]), train(theirs, [2]))
    assert [ours.state[param]["exp_avg"].is_cpu for param in params_of(ours)] == [False, True, False, True]


@pytest.mark.parametrize("mode", ["release", "int8"])
def test_a_scaler_skips_and_a_scheduler_steps_as_ever(mode, gpu):
    runs = [build(gpu, shapes=SHAPES[:1], gradients=mode, **INT8, **options) for options in (SMALL_BUFFER, {})]
    for optimizer in runs:
        scaler, schedule = halfstep.build_scaler("dynamic"), torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for size in 1.0, math.inf, 1.0:
            backward(optimizer, 1, scaler, size)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
        assert optimizer.state[params_of(optimizer)[0]]["step"] == 2
    assert_same(*runs)


@pytest.mark.parametrize(("saver", "loader"), [(SMALL_BUFFER, SMALL_BUFFER), (SMALL_BUFFER, {}), ({}, SMALL_BUFFER)])
def test_a_checkpoint_loads_with_either_setting(saver, loader, gpu):
    unbroken = train(build(gpu, shapes=SHAPES[:1], gradients="release", **INT8, **saver), [1])
    torch.save((params_of(unbroken)[0].detach(), unbroken.state_dict()), file := io.BytesIO())
    weight, state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    resumed = build(gpu, shapes=SHAPES[:1], gradients="release", **INT8, **loader)
    params_of(resumed)[0].data.copy_(weight)
    resumed.load_state_dict(state)
    assert resumed.state[params_of(resumed)[0]]["exp_avg"].is_cpu == bool(loader)
    copied = copy.deepcopy(unbroken)
    for optimizer in resumed, copied, unbroken:
        train(optimizer, [2])
    assert_same(resumed, unbroken)
    assert_same(copied, unbroken)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("saver", "loader"), [(SMALL_BUFFER, {}), ({}, SMALL_BUFFER)])
def test_so_does_a_distributed_checkpoint(saver, loader, gpu, tmp_path):
    unbroken = train(build(gpu, shapes=SHAPES[:1], **INT8, **saver), [1])
    resumed = build(gpu, shapes=SHAPES[:1], **INT8, **loader)
    resumed.prepare()
    dcp.save({"weights": params_of(unbroken), "optimizer": unbroken}, checkpoint_id=tmp_path)
    with torch.no_grad():
        dcp.load({"weights": params_of(resumed), "optimizer": resumed}, checkpoint_id=tmp_path)
    assert resumed.state[params_of(resumed)[0]]["exp_avg"].is_cpu == bool(loader)
    assert_same(train(resumed, [2]), train(unbroken, [2]))


def test_values_are_read_and_written_as_ever(gpu):
    results = []
    for options in {**SMALL_BUFFER, "offload_buffer_mb": 0.5}, {}:
        optimizer = build(gpu, shapes=SHAPES[:1], gradients="release", ema_decay=0.9, **THREE_BYTES, **options)
        (param,) = params_of(train(optimizer, [1]))
        optimizer.set_moment(param, "exp_avg", optimizer.get_moment(param, "exp_avg") / 2)
        optimizer.set_full_precision(param, train(optimizer, [2]).full_precision(param) / 3)
        with train(optimizer, [3]).averaged_weights():
            average = param.detach().clone()
        exported = optimizer.export_state_dict()["state"][0]
        assert exported["exp_avg_sq"].is_cpu == bool(options)
        results.append([t.cpu() for t in (average, optimizer.full_precision(param), *exported.values())])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["native", "int8"])
def test_after_ctrl_c_between_two_pieces_only_a_checkpoint_goes_on(mode, gpu, monkeypatch):
    ours, theirs = (train(build(gpu, gradients=mode, **INT8, **options), [1]) for options in (SMALL_BUFFER, {}))
    backward(ours, 5)
    run, calls = staging.Staging.run, iter(range(100))

    def run_and_press(self, transfers, launch):
        run(self, transfers, launch)
        if len(transfers) > 2 and next(calls) == 1:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(staging.Staging, "run", run_and_press)
    with pytest.raises(KeyboardInterrupt):
        ours.step()
    with pytest.raises(RuntimeError, match="failed while it was writing"):
        ours.step()
    for param, saved in zip(params_of(ours), params_of(theirs), strict=True):
        param.data.copy_(saved)
    ours.load_state_dict(theirs.state_dict())
    ours.zero_grad()
    assert_same(train(ours, [3]), train(theirs, [3]))


@pytest.mark.virtual_gpu
@pytest.mark.parametrize("mode", ["release", "int8", "fp32"])
def test_under_fsdp2_the_result_is_the_same(mode, virtual, fake_ranks):
    mesh, weights = fake_ranks(2), []
    for options in SMALL_BUFFER, {}:
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(2))).to(virtual)
        for module in *halfstep.cast_model(model), model:
            fully_shard(module, mesh=mesh)
        optimizer = halfstep.AdamW(model.parameters(), max_grad_norm=1.0, gradients=mode, **INT8, **options)
        for seed in 1, 2:
            model(noise((2, 256), seed).to(virtual, torch.bfloat16)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert optimizer.state[model[0].weight]["exp_avg"].to_local().is_cpu == bool(options)
        weights.append(halfstep.full_precision_state_dict(model, optimizer, device="cpu", gather=True))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.virtual_gpu
@pytest.mark.parametrize("mode", ["release", "int8"])
def test_a_steady_step_never_waits(mode, virtual):
    optimizer = train(build(virtual, gradients=mode, **INT8, **SMALL_BUFFER), [1])
    grads = [torch.ones_like(param) for param in params_of(optimizer)]
    with virtual_gpu.counting() as counts:
        torch.autograd.backward([param * 1 for param in params_of(optimizer)], grads)
        optimizer.step()
        optimizer.zero_grad()
    assert (counts.syncs, counts.unpinned) == (0, 0)
    if mode == "release":
        assert counts.to_device == counts.to_host == optimizer.memory_use().host


@pytest.mark.virtual_gpu
def test_the_state_never_comes_to_the_device(virtual):
    source = train(build(virtual, shapes=SHAPES[:2], **INT8, **SMALL_BUFFER), [1])
    with virtual_gpu.counting() as counts:
        before = torch.cuda.memory_allocated()
        optimizer = halfstep.AdamW(params_of(source), offload=True, backend="portable")
        optimizer.prepare()
        optimizer.load_state_dict(source.state_dict())
        optimizer.export_state_dict(), copy.deepcopy(optimizer.state_dict())
    assert counts.peak - before < 10_000 and counts.to_device < 1000


@pytest.mark.virtual_gpu
def test_pinned_memory_is_exact_and_is_given_back(virtual):
    gc.collect()
    before = virtual_gpu.pinned_bytes()
    optimizer = train(build(virtual, gradients="int8", max_grad_norm=None, **INT8, **SMALL_BUFFER), [1])
    assert virtual_gpu.pinned_bytes() - before == optimizer.memory_use().host
    del optimizer
    gc.collect()
    assert virtual_gpu.pinned_bytes() == before


@pytest.mark.virtual_gpu
def test_a_lack_of_host_memory_is_explained_and_loses_nothing(virtual, monkeypatch):
    ours, theirs = (build(virtual, **INT8, **options) for options in (SMALL_BUFFER, {}))
    backward(ours, 1), backward(theirs, 1)
    with monkeypatch.context() as patch:
        patch.setattr(host_memory, "available_host_bytes", lambda: 310_000)  # enough for any one weight's state
        patch.setattr(host_memory, "total_host_bytes", lambda: 310_000)
        with pytest.raises(MemoryError, match=r"needs 0.000\d+ GB.*available.*'int4'"):
            ours.step()
        assert not any(ours.state.values())
    ours.step(), theirs.step()
    assert_same(ours, theirs)


@pytest.mark.virtual_gpu
@pytest.mark.filterwarnings("ignore:The system pins no more")
def test_beyond_what_the_system_pins_the_state_is_pageable_and_stays_in_place(virtual):
    gc.collect()
    with virtual_gpu.pinning_limit(virtual_gpu.pinned_bytes() + 150_000):
        ours = train(build(virtual, **INT8, **SMALL_BUFFER), [1])
        on_host = [t for entry in ours.state.values() for t in entry.values() if t.is_cpu]
        assert {tensor.is_pinned() for tensor in on_host} == {True, False}
        train(ours, [2]).prepare()
    assert {id(t) for entry in ours.state.values() for t in entry.values()} >= set(map(id, on_host))
    assert_same(ours, train(build(virtual, **INT8), [1, 2]))


def host_tensors(optimizer):
    return [tensor for entry in optimizer.state.values() for tensor in entry.values() if tensor.is_cpu]


@pytest.mark.virtual_gpu
def test_loading_fills_the_pinned_state_in_place_even_from_its_own_tensors(virtual):
    ours, theirs = (train(build(virtual, shapes=SHAPES[1:2] * 2, **INT8, **SMALL_BUFFER), [seed]) for seed in (1, 2))
    before = host_tensors(ours)
    ours.load_state_dict(theirs.state_dict())
    assert list(map(id, host_tensors(ours))) == list(map(id, before))
    swapped = ours.state_dict()
    swapped["param_groups"][0]["params"].reverse()
    ours.load_state_dict(swapped)
    torch.testing.assert_close(host_tensors(ours)[:5], host_tensors(theirs)[5:], rtol=0, atol=0)
    torch.testing.assert_close(host_tensors(ours)[5:], host_tensors(theirs)[:5], rtol=0, atol=0)


@pytest.mark.virtual_gpu
@pytest.mark.parametrize("library", ["lightning", "accelerate"])
def test_a_framework_that_moves_the_state_brings_one_weights_at_a_time(library, virtual):
    ours, theirs = (train(build(virtual, shapes=SHAPES[1:2] * 6, **INT8, **SMALL_BUFFER), [1]) for _ in range(2))
    with virtual_gpu.counting() as counts:
        before = torch.cuda.memory_allocated()
        if library == "lightning":
            pytest.importorskip("lightning.fabric.utilities.optimizer")._optimizer_to_device(ours, virtual)
        else:
            ours.load_state_dict(pytest.importorskip("accelerate.optimizer").move_to_device(ours.state_dict(), virtual))
    assert counts.peak - before < ours.memory_use().host / 4
    assert_same(train(ours, [2]), train(theirs, [2]))
    assert all(tensor.is_pinned() for tensor in host_tensors(ours))


@pytest.mark.virtual_gpu
def test_a_full_state_dict_resumes_on_the_host(virtual, fake_ranks):
    model = fully_shard(nn.Linear(256, 256).to(virtual, torch.bfloat16), mesh=fake_ranks(1))
    saver, loader = (halfstep.AdamW(model.parameters(), **INT8, **SMALL_BUFFER) for _ in range(2))
    model(noise((2, 256), 0).to(virtual, torch.bfloat16)).sum().backward()
    saver.step(), saver.zero_grad()
    saved = get_optimizer_state_dict(model, saver, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_optimizer_state_dict(model, loader, saved, options=options)
    codes = [each.state[model.weight]["exp_avg"].to_local() for each in (saver, loader)]
    assert torch.equal(*codes) and codes[1].is_pinned()


@pytest.mark.virtual_gpu
def test_optimizers_share_one_staging_area(virtual):
    first = train(build(virtual, shapes=SHAPES[1:2], **INT8, **SMALL_BUFFER), [1])
    second = build(virtual, shapes=SHAPES[1:2], **INT8, **SMALL_BUFFER)
    before = torch.cuda.memory_allocated()
    train(second, [1])
    assert torch.cuda.memory_allocated() - before < first.memory_use().staging / 10
    assert_same(train(first, [2]), train(second, [2]))


@pytest.mark.virtual_gpu
@pytest.mark.parametrize("wraps", [False, True], ids=["fused", "MasterWeights"])
def test_the_low_bits_outlive_their_optimizer_on_the_host(wraps, virtual):
    model = nn.Linear(256, 256, bias=False).to(virtual, torch.bfloat16)
    gc.collect()
    before = torch.cuda.memory_allocated()
    optimizer = halfstep.SGD(model.parameters(), lr=1e-5, backend="portable")
    optimizer = halfstep.MasterWeights(optimizer) if wraps else optimizer
    backward(optimizer, 1)
    optimizer.step(), optimizer.zero_grad()
    learnt = optimizer.full_precision(model.weight).cpu()
    del optimizer
    gc.collect()
    assert torch.cuda.memory_allocated() - before < 10_000
    assert torch.equal(halfstep.full_precision_state_dict(model, device="cpu")["weight"], learnt)


def test_the_hosts_memory_is_that_of_the_tightest_container(monkeypatch):
    files = {
        "/proc/meminfo": "MemTotal: 64000000 kB\nMemAvailable: 60000000 kB\n",
        "/proc/self/cgroup": "0::/job/step\n",
        "/sys/fs/cgroup/job/step/memory.max": "max\n",
        "/sys/fs/cgroup/job/memory.max": "20000000000\n",
        "/sys/fs/cgroup/job/memory.current": "9000000000\n",
        "/sys/fs/cgroup/job/memory.stat": "anon 5000000000\ninactive_file 3000000000\nactive_file 1000000000\n",
    }
    monkeypatch.setattr(host_memory, "_text", lambda file: files.get(file.as_posix(), ""))
    assert (host_memory.total_host_bytes(), host_memory.available_host_bytes()) == (20e9, 15e9)
    host_memory.require_host_memory(14e9)
    with pytest.raises(MemoryError, match="only 14 GB"):
        host_memory.require_host_memory(14.1e9)


def test_a_buffer_that_is_too_small_says_what_would_do(gpu):
    with pytest.raises(halfstep.ConfigError, match=r"offload_buffer_mb.*at least 0\.2\d"):
        train(build(gpu, shapes=SHAPES[1:2], offload=True, offload_buffer_mb=0.01, **INT8), [1])


WAITS = re.findall(r"^ +(\S+\.(?:wait_event|wait_stream|synchronize)\(.*?\))", inspect.getsource(staging), re.MULTILINE)


@pytest.mark.virtual_gpu
@pytest.mark.parametrize("wait", WAITS)
def test_without_any_one_wait_there_is_a_race(wait, virtual, monkeypatch):
    assert len(WAITS) == 6
    broken = dict(vars(staging))
    exec(inspect.getsource(staging.Staging).replace(wait, "pass"), broken)
    for name in "run", "wait", "_run", "_empty", "_next_bay":
        monkeypatch.setattr(staging.Staging, name, getattr(broken["Staging"], name))
    with pytest.raises(RuntimeError, match=r"^Race"):
        for shapes in SHAPES[:2], SHAPES[1:2]:  # more pieces than bays, and fewer
            optimizer = build(virtual, shapes=shapes, **INT8, **SMALL_BUFFER)
            backward(optimizer, 1)
            optimizer.prepare()
            torch.ones(10, device=virtual)  # whose memory the staging area may get
            optimizer.step(), optimizer.step()
            everything(optimizer)
    torch.cuda.synchronize()
