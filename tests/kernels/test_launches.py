"""What a CUDA step asks of the device: few launches, no reads, and nothing that a graph cannot replay."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import halfstep
from marks import EMULATED, ON_GPU, needs_gpu
from reference import Reference, assert_matches, noise, snapshot, take_steps


def on_gpu(test):
    return pytest.mark.cuda(needs_gpu(test))


on_cuda = pytest.mark.parametrize("kernels", [EMULATED, ON_GPU], indirect=True)


@contextlib.contextmanager
def capture(kernels):
    """Yields a list that afterwards holds the function which replays the graph."""
    replays = []
    if kernels.emulator:
        kernels.emulator.begin_capture()
        try:
            yield replays
        finally:
            replays.append(kernels.emulator.end_capture())
    else:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield replays
        replays.append(graph.replay)


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*arguments, **(keywords or {}))


@pytest.mark.cuda_emulated
@pytest.mark.parametrize(("moments", "launches"), [("fp32", 5), ("int8", 6)])
def test_a_clipped_step_over_148_tensors_takes_at_most_6_launches(moments, launches, emulated):
    params = [noise((32, 128) if index % 3 == 0 else 96, index, torch.bfloat16) for index in range(148)]
    groups = [{"params": params[0::3]}, {"params": params[1::3] + params[2::3], "weight_decay": 0}]
    optimizer = halfstep.AdamW(groups, moments=moments, max_grad_norm=1.0, backend="fused")
    take_steps(optimizer, (1,))
    for expected in launches, launches - 1:  # with new gradient addresses, then with the same
        emulated.emulator.launches.clear()
        optimizer.step() if expected < launches else take_steps(optimizer, (2,))
        assert len(emulated.emulator.launches) == expected


@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
def test_a_step_runs_no_torch_arithmetic_and_reads_no_value(name, kernels):
    param, scale = kernels.param(noise(300, 0), torch.bfloat16), kernels.tensor(8.0)
    optimizer = getattr(halfstep, name)([param], max_grad_norm=1.0, backend="fused")
    with OperatorLog() as log:
        take_steps(optimizer, (1,))
        log.names.clear()
        optimizer.step(scale=scale)
    allocation = {"empty", "record_stream", "full", "slice", "view", "detach", "_record_function_enter_new"}
    assert log.names <= {*allocation, "_record_function_exit"} and optimizer.state[param]["step"] == 2


@on_cuda
@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
def test_a_captured_step_replays_between_eager_ones(name, kernels):
    params = [kernels.param(noise(size, 0)) for size in (5000, 3)]
    lr, scale = kernels.tensor(0.01), kernels.tensor(1.0)
    optimizer = getattr(halfstep, name)(params, lr=lr, max_grad_norm=1.0, backend="fused")
    reference = Reference(name, params, lr=0.01, max_grad_norm=1.0)
    take_steps(optimizer, (1,), reference)
    static = [kernels.tensor(torch.zeros(param.shape)) for param in params]
    for param, grad in zip(params, static, strict=True):
        param.grad = grad
    with capture(kernels) as replays:
        optimizer.step(scale=scale)
    result = optimizer.last_step
    for step, new_scale in enumerate([2.0, float("nan"), 64.0], start=2):
        reference.options["lr"] = lr.fill_(0.01 * step).item()
        scale.fill_(new_scale)
        for grad in static:
            grad.copy_(noise(grad.shape, step))
        replays[0]()
        reference.step(static, new_scale)
        assert bool(result.skipped) == (step == 3)
        take_steps(optimizer, (step,), reference)
    assert_matches(optimizer, reference)


@on_cuda
def test_capturing_before_a_warm_up_step_is_refused(kernels):
    param = kernels.param([1.0])
    param.grad = kernels.tensor([1.0])
    optimizer = halfstep.AdamW([param], backend="fused")
    with pytest.raises(RuntimeError, match="warm-up step"), capture(kernels):
        optimizer.step()


def test_a_step_runs_from_any_thread(kernels):
    param = kernels.param(noise(300, 0))
    optimizer, reference = halfstep.AdamW([param], backend="fused"), Reference("AdamW", [param])
    for seed in 1, 2:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(take_steps, optimizer, (seed,), reference).result()
    assert_matches(optimizer, reference)


@pytest.mark.cuda_emulated
def test_results_do_not_depend_on_the_order_of_threads(emulated):
    results = []
    for emulated.emulator.order in range(4):
        optimizer = halfstep.LAMB([noise((150, 300), 0, torch.bfloat16)], moments="int8", weights="split8")
        take_steps(optimizer, (1, 2))
        results.append(snapshot(optimizer))
    assert optimizer.backend == "cuda" and all(result == results[0] for result in results)


@on_gpu
@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
def test_a_step_never_synchronises(name):
    param, lr = noise(5000, 0, torch.bfloat16).cuda(), torch.tensor(0.01, device="cuda")
    optimizer = getattr(halfstep, name)([param], lr=lr, max_grad_norm=1.0, backend="fused")
    take_steps(optimizer, (1,))
    torch.cuda.synchronize()
    torch.cuda._sleep(2**31)  # about a second
    busy = torch.cuda.Event()
    busy.record()
    param.grad = torch.ones_like(param)
    optimizer.step(scale=lr)
    assert not busy.query()


@on_gpu
def test_a_step_runs_on_the_current_stream():
    param = noise(5000, 0).cuda()
    optimizer, reference = halfstep.AdamW([param], backend="fused"), Reference("AdamW", [param])
    take_steps(optimizer, (1,), reference)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2**28)
        param.grad.fill_(-5)
        optimizer.step()
    torch.cuda.synchronize()
    reference.step([param.grad])
    assert_matches(optimizer, reference)


@on_gpu
def test_parameters_may_be_on_several_devices():
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    params = [noise(5000, seed).to(device) for seed, device in enumerate(reversed(devices))]
    optimizer, reference = halfstep.LAMB(params, backend="fused"), Reference("LAMB", params)
    take_steps(optimizer, (1, 2), reference)
    assert_matches(optimizer, reference)
    assert torch.cuda.current_device() == 0 and optimizer.backend == "cpu+cuda"
