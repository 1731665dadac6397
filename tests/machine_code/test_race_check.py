"""Each kind of race is planted, and caught. With its wait put back, the same program runs clean."""

import io
from operator import methodcaller

import pytest
import torch
import torch.distributed as dist
from small_kernels import launch

import virtual_gpu

pytestmark = [pytest.mark.virtual_gpu, pytest.mark.usefixtures("virtual_gpus")]

SOURCE = 'extern "C" __global__ void shift(float* x) { x[64 + threadIdx.x] = x[threadIdx.x]; }'


def shift(tensor):
    """Reads elements 0 to 31, and writes 64 to 95."""
    launch(SOURCE, "shift", tensor.device, tensor.data_ptr())


def ready(size=128):
    tensor = torch.ones(size, device="cuda")
    torch.cuda.synchronize()
    return tensor


def race(detail=""):
    return pytest.raises(RuntimeError, match=f"^Race: .*{detail}")


@pytest.fixture
def side():
    return torch.cuda.Stream()


@pytest.fixture
def pinned():
    tensor, runtime = torch.zeros(1000), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
    yield tensor
    torch.cuda.synchronize()
    torch.cuda.check_error(runtime.cudaHostUnregister(tensor.data_ptr()))


CONFLICTS = {
    "read after write": (torch.Tensor.zero_, torch.sum),
    "write after read": (torch.sum, torch.Tensor.zero_),
    "write after write": (torch.Tensor.zero_, torch.Tensor.zero_),
    "copy after write": (torch.Tensor.zero_, torch.clone),
    "item after write": (torch.Tensor.zero_, lambda tensor: tensor[0].item()),
    "kernel reads after write": (lambda tensor: tensor[31].zero_(), shift),
    "kernel writes after read": (lambda tensor: tensor[95].abs(), shift),
    "read after kernel": (shift, lambda tensor: tensor[64].abs()),
    "write after kernel": (shift, lambda tensor: tensor[0].zero_()),
    "kernel after kernel": (shift, shift),
}
WAITS = {
    "stream": lambda side: torch.cuda.current_stream().wait_stream(side),
    "event": lambda side: side.record_event().wait(),
    "host for stream": lambda side: side.synchronize(),
    "host for event": lambda side: side.record_event().synchronize(),
    "host for device": lambda side: torch.cuda.synchronize(),
    "query": lambda side: side.query(),
}


@pytest.mark.parametrize("conflict", CONFLICTS)
def test_conflicting_accesses_need_a_wait(conflict, side):
    def run(wait):
        (first, second), tensor = CONFLICTS[conflict], ready()
        with torch.cuda.stream(side):
            first(tensor)
        wait(side)
        second(tensor)

    with race("on the default stream of cuda:0 .* on stream"):
        run(lambda side: None)
    for wait in WAITS.values():
        run(wait)


def test_an_event_covers_only_earlier_work_and_passes_through_other_streams(side):
    early, late, between = ready(), ready(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        early.zero_()
        between.wait_event(side.record_event())
        late.zero_()
    torch.cuda.current_stream().wait_stream(between)
    early.sum()
    with race("aten::sum .* reads 512 bytes that aten::zero_"):
        late.sum()


def test_events_tell_the_time_between_them():
    first, second = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    first.record(), second.record()
    assert first.elapsed_time(second) == -second.elapsed_time(first) > 0


def test_reads_and_different_bytes_do_not_conflict(side):
    tensor, matrix = ready(), ready().view(8, 16)
    with torch.cuda.stream(side):
        shift(tensor)
        matrix[:, ::2].zero_()
    tensor[:64].sum(), tensor[32:64].zero_(), tensor[96:].zero_(), matrix[:, 1::2].zero_()
    with race():
        matrix[7, 14].abs()


@pytest.mark.parametrize("protection", [None, "record_stream", "wait"])
def test_a_block_is_not_reused_while_another_stream_uses_it(protection, side):
    tensor = ready()
    with torch.cuda.stream(side):
        tensor.sum()
    if protection == "record_stream":
        tensor[5:].record_stream(side)
    del tensor
    if protection == "wait":
        torch.cuda.current_stream().wait_stream(side)
    if protection:
        assert torch.ones(3, device="cuda").sum() == 3
    else:
        with race("freed while aten::sum"):
            torch.ones(3, device="cuda")


def test_a_new_block_may_still_be_in_use_on_the_stream_that_allocated_it(side):
    ready().sum()
    fresh = torch.empty(128, device="cuda")
    with torch.cuda.stream(side), race("freed"):
        fresh.zero_()


@pytest.mark.parametrize(
    "read",
    [
        torch.sum,
        torch.clone,
        methodcaller("tolist"),
        methodcaller("numpy"),
        lambda tensor: torch.save(tensor, io.BytesIO()),
    ],
    ids=["sum", "clone", "tolist", "numpy", "save"],
)
def test_the_host_reads_a_copy_only_after_waiting_for_it(read, pinned):
    for copy in lambda: ready().to("cpu", non_blocking=True), lambda: pinned[:128].copy_(ready(), non_blocking=True):
        arriving = copy()
        assert arriving.is_pinned() and arriving.view(2, 64)[1].shape == (64,)
        with race("on the host reads .* a copy to the host"):
            read(arriving)
        arriving = copy()
        torch.cuda.current_stream().synchronize()
        read(arriving)
        assert arriving.sum() == 128


def test_the_host_neither_changes_nor_unpins_what_a_copy_is_reading(pinned):
    pinned[:500].cuda(non_blocking=True)
    pinned.sum(), pinned[500:].zero_()
    with race("on the host writes .* a copy to the device"):
        pinned[499:].zero_()
    pinned.cuda(non_blocking=True)
    with race("cudaHostUnregister"):
        torch.cuda.cudart().cudaHostUnregister(pinned.data_ptr())


@pytest.mark.parametrize("dropped", [None, "copied in", "updated", "copied out", "all out"])
def test_a_pipeline_through_one_staging_tensor_needs_each_of_its_waits(dropped, pinned):
    def run():
        staging, inwards, outwards = ready(500).view(2, 250), torch.cuda.Stream(), torch.cuda.Stream()
        main, emptied = torch.cuda.current_stream(), [torch.cuda.Event(), torch.cuda.Event()]
        with virtual_gpu.counting() as counts:
            for number, piece in enumerate(pinned.split(250)):
                half = staging[number % 2]
                wait("copied out", inwards.wait_event, emptied[number % 2])
                with torch.cuda.stream(inwards):
                    half.copy_(piece, non_blocking=True)
                wait("copied in", main.wait_stream, inwards)
                half.add_(1)
                wait("updated", outwards.wait_stream, main)
                with torch.cuda.stream(outwards):
                    piece.copy_(half, non_blocking=True)
                emptied[number % 2].record(outwards)
        wait("all out", torch.cuda.Stream.synchronize, outwards)
        assert pinned.sum() == 1000
        assert (counts.to_device, counts.to_host, counts.unpinned, counts.syncs) == (4000, 4000, 0, 0)

    def wait(name, function, argument):
        if name != dropped:
            function(argument)

    if dropped:
        with race():
            run()
    else:
        run()


def test_whatever_makes_the_host_wait_is_counted():
    tensor, pageable = ready(), torch.zeros(128)
    waiting = [tensor.cpu, tensor[0].item, tensor.tolist, tensor.nonzero, pageable.cuda, lambda: tensor.equal(tensor)]
    for action in *waiting, lambda: pageable.copy_(tensor, non_blocking=True):
        with virtual_gpu.counting() as counts:
            action()
        assert counts.syncs == 1, action
    before = torch.cuda.memory_allocated()
    with virtual_gpu.counting() as counts:
        tensor.add(2).sum(), pageable.cuda(non_blocking=True)
    assert (counts.syncs, counts.to_device, counts.to_host, counts.unpinned) == (0, 512, 0, 512)
    assert counts.peak == before + 512 + 4


def test_pinning_takes_the_exact_size_and_can_fail(pinned):
    runtime, other, before = torch.cuda.cudart(), torch.zeros(300), virtual_gpu.pinned_bytes()
    with virtual_gpu.pinning_limit(1199), pytest.raises(torch.cuda.CudaError, match="out of memory"):
        torch.cuda.check_error(runtime.cudaHostRegister(other.data_ptr(), other.nbytes, 0))
    with pytest.raises(RuntimeError, match="an earlier call"):
        torch.ones(1, device="cuda")
    assert pinned.is_pinned() and not other.is_pinned() and virtual_gpu.pinned_bytes() == before
    rounded = other.pin_memory()
    assert rounded.is_pinned() and virtual_gpu.pinned_bytes() == before + 2048


def test_a_hook_runs_on_the_stream_of_its_forward_pass(side):
    params, seen = [ready().requires_grad_() for _ in range(2)], []
    for param in params:
        param.register_post_accumulate_grad_hook(lambda _: seen.append(torch.cuda.current_stream()))
    with torch.cuda.stream(side):
        branch = params[0].square().sum()
    torch.cuda.current_stream().wait_stream(side)
    (branch + params[1].square().sum()).backward()
    assert seen == [torch.cuda.default_stream(), side] and params[0].grad.sum() == 256


def test_a_collective_uses_its_tensors_on_the_current_stream(side, fake_ranks):
    fake_ranks(2)
    tensor = ready()
    with torch.cuda.stream(side):
        dist.all_reduce(tensor)
    with race("allreduce"):
        tensor.sum()
