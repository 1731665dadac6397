"""Each way to hold gradients runs clean under the race check, wherever backward calls its hooks."""

import signal
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import halfstep
import virtual_gpu
from halfstep.ops.step import phases
from halfstep.optimizers.gradients import hooks
from halfstep.scalers.dynamic import DynamicScaler
from reference import noise, snapshot

pytestmark = [
    pytest.mark.virtual_gpu,
    pytest.mark.usefixtures("virtual_gpus"),
    pytest.mark.filterwarnings("ignore:Under HSDP"),
]

WIDTH = 192  # four such matrices fill a bucket, so buckets are passed on during backward and after it
# With so large an eps, a step is in proportion to its gradient, and a lost or doubled one shows.
OPTIONS = {"lr": 1.0, "eps": 10.0, "weight_decay": 0.0}


class Branches(nn.Module):
    """The layers of the two branches take turns, and so their gradients arrive in turns."""

    def __init__(self, streams=(None, None)):
        super().__init__()
        torch.manual_seed(0)
        self.streams = streams
        self.branches = nn.ModuleList(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3))) for _ in streams)
        self.to("cuda", torch.bfloat16)

    def forward(self, batch):
        values, main = [batch, batch], torch.cuda.current_stream()
        for stream in filter(None, self.streams):
            stream.wait_stream(main)
            batch.record_stream(stream)
        for layers in zip(*self.branches, strict=True):
            for number, (layer, stream) in enumerate(zip(layers, self.streams, strict=True)):
                with torch.cuda.stream(stream):
                    values[number] = layer(values[number])
        for stream, value in zip(self.streams, values, strict=True):
            if stream:
                main.wait_stream(stream)
                value.record_stream(main)
        return values[0] + values[1]


def sharded(mesh, roots=1, **options):
    model = Branches()
    for branch in model.branches:
        for layer in branch:
            fully_shard(layer, mesh=mesh, **options)
        if roots == 2:
            fully_shard(branch, mesh=mesh, **options)
    if roots == 2:
        model.forward = lambda batch: sum(branch(batch) for branch in model.branches)
        return model
    return fully_shard(model, mesh=mesh, **options)


LAYOUTS = {
    "two side streams": ((), lambda _: Branches([torch.cuda.Stream(), torch.cuda.Stream()])),
    "a side stream": ((), lambda _: Branches([None, torch.cuda.Stream()])),
    "FSDP2": ((2,), sharded),
    "two roots": ((2,), lambda mesh: sharded(mesh, roots=2)),
    "HSDP": ((2, 2), sharded),
    "CPU offload": ((2,), lambda mesh: sharded(mesh, offload_policy=CPUOffloadPolicy())),
}


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor).detach().cpu().double()


def train(model, optimizer, batches):
    """How far three steps move each weight."""
    starts = [local(param) for param in model.parameters()]
    with virtual_gpu.counting() as counts:
        for step in range(3):
            for number in range(batches):
                batch = noise((4, WIDTH), 10 * step + number, torch.bfloat16).cuda(non_blocking=True)
                model(batch).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert counts.races == 0
    return [local(optimizer.full_precision(p)) - start for p, start in zip(model.parameters(), starts, strict=True)]


@pytest.mark.parametrize(
    ("gradients", "batches", "options", "bound"),
    [
        ("release", 1, {}, 0),
        ("release", 1, {"max_grad_norm": 1e3}, 0),
        ("int8", 2, {"max_grad_norm": 0.01}, 0.03),
        ("fp32", 2, {"max_grad_norm": 0.01}, 0.01),  # the ordinary step rounds the sum of the batches to bf16
    ],
    ids=["release", "release measured", "int8", "fp32"],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mode_takes_the_ordinary_step_without_a_race(layout, gradients, batches, options, bound, fake_ranks):
    if gradients == "fp32" and not hasattr(torch.Tensor, "grad_dtype"):
        pytest.skip("this torch has no grad_dtype")
    shape, build = LAYOUTS[layout]
    mesh, moves = fake_ranks(*shape) if shape else None, []
    for mode in "native", gradients:
        model = build(mesh)
        optimizer = halfstep.AdamW(model.parameters(), gradients=mode, backend="fused", **OPTIONS, **options)
        moves.append(train(model, optimizer, batches))
        assert optimizer.backend == ("cpu" if layout == "CPU offload" else "cuda")
    for expected, moved in zip(*moves, strict=True):
        assert expected.norm() > 0 and (moved - expected).norm() <= bound * expected.norm()


@pytest.mark.parametrize("gradients", ["release", "int8"])
@pytest.mark.parametrize("name", ["AdamW", "LAMB", "Muon"])
def test_streams_change_no_bit_of_a_run_that_scales_clips_averages_fails_and_reloads(name, gradients):
    def run(streams):
        model, lr = Branches(streams), torch.tensor(0.01, device="cuda")
        options = {"lr": lr, "gradients": gradients, "max_grad_norm": 0.01, "ema_decay": 0.9, "backend": "fused"}
        optimizer = getattr(halfstep, name)(model if name == "Muon" else model.parameters(), **options)
        scaler = DynamicScaler(init_scale=4.0, scale_factor=2.0, scale_window=1, min_scale=1.0)
        for step in range(4):
            batch = noise((4, WIDTH), step, torch.bfloat16).cuda(non_blocking=True)
            loss = model(batch).float().square().mean()
            lr.mul_(0.9)
            if step == 1:
                with model.branches[0][0].weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
                    scaler.scale(loss).backward()
                torch.cuda.synchronize()  # torch joins the streams only at the end of a pass that succeeds
                optimizer.abandon_step()
                optimizer.load_state_dict(optimizer.state_dict())
                continue
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return snapshot(optimizer)

    assert run([torch.cuda.Stream(), torch.cuda.Stream()]) == run([None, None])


@pytest.mark.parametrize("gradients", ["release", "int8"])
def test_an_error_on_the_workers_thread_surfaces_in_step_and_ctrl_c_does_not_wait_for_it(gradients, fake_ranks):
    model = sharded(fake_ranks(1), offload_policy=CPUOffloadPolicy())
    optimizer = halfstep.AdamW(model.parameters(), gradients=gradients, backend="fused", **OPTIONS)
    may_fail = threading.Event()

    def fail(*_):
        may_fail.wait(60)
        raise MemoryError("on the worker")

    with mock.patch.object(phases, "update", fail), mock.patch.object(hooks, "WORKER_BACKLOG", 1):
        optimizer.gradients = gradients
        model(noise((4, WIDTH), 0, torch.bfloat16).cuda()).sum().backward()
        threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        may_fail.set()
        with pytest.raises(MemoryError, match="on the worker"):
            optimizer.step()
    with pytest.raises(RuntimeError, match="abandon_step"):
        optimizer.step()
    optimizer.abandon_step()
    assert all(moved.norm() > 0 for moved in train(model, optimizer, 1))
