"""`stream_weights` trains as resident weights do, runs clean under the race check, and saves in every way."""

import contextlib
import copy
import gc
import io
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.checkpoint import checkpoint

import halfstep
import virtual_gpu
from halfstep.ops.tensors.sharding import local_part

pytestmark = [pytest.mark.virtual_gpu, pytest.mark.usefixtures("virtual_gpus", "own_group")]

WIDTH, WORDS = 96, 50
# With so large an eps, a step is in proportion to its gradient, and a lost or doubled one shows.
OPTIONS = {"lr": 1.0, "eps": 10.0, "weight_decay": 0.0}
THREE_BYTES = {"moments": "int4", "second_moment": "factored", "weights": "split4"}


@pytest.fixture
def own_group():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


class Gain(nn.Module):
    """In place of a layer norm, which rounds differently on the CPU and on the GPU."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH))

    def forward(self, hidden):
        return hidden * self.weight


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Gain()
        self.up = nn.Linear(WIDTH, 3 * WIDTH)
        self.down = nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + self.down(self.up(self.norm(hidden)).tanh())


class Model(nn.Module):
    """Its embedding is tied to its head."""

    def __init__(self, depth=4, reentrant=None, frozen=()):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.embedding.weight = self.head.weight
        self.register_buffer("offset", torch.randn(WIDTH))
        self.reentrant = reentrant
        for name in frozen:
            self.get_submodule(name).requires_grad_(False)

    def forward(self, tokens, order=None):
        hidden = self.embedding(tokens)
        hidden = hidden + self.offset.to(hidden.dtype)
        for number in order or range(len(self.blocks)):
            block = self.blocks[number]
            hidden = (
                block(hidden) if self.reentrant is None else checkpoint(block, hidden, use_reentrant=self.reentrant)
            )
        return nn.functional.cross_entropy(self.head(hidden).float(), tokens.roll(1))


def batch(number):
    return torch.randint(WORDS, (8,), generator=torch.Generator().manual_seed(number))


def train(model, optimizer, steps, batches=1, orders=(None,)):
    device = model.offset.device
    for step in steps:
        for part in range(batches):
            model(batch(10 * step + part).to(device), orders[step % len(orders)]).backward()
        optimizer.step()
        optimizer.zero_grad()


def job(streamed, model=None, **options):
    """The resident one is on the CPU, so that both have the same kernels for the model and for the step."""
    model = halfstep.cast_model(model or Model())
    model = halfstep.stream_weights(model) if streamed else model
    trained = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    return model, halfstep.AdamW(trained, backend="fused", **OPTIONS, **options)


def weights_of(model, optimizer, averaged=False):
    return halfstep.full_precision_state_dict(model, optimizer, averaged, gather=True, device="cpu")


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("options", "shape", "batches"),
    [
        ({"max_grad_norm": 0.5}, {}, 2),
        ({"gradients": "fp32"}, {"frozen": ["embedding", "blocks.0"]}, 2),
        ({"gradients": "release", "max_grad_norm": 0.5}, {"reentrant": False}, 1),
        ({"gradients": "release"}, {"reentrant": True, "frozen": ["blocks.1", "blocks.2.up"]}, 1),
        ({"gradients": "int8", "max_grad_norm": 0.5}, {"reentrant": False}, 2),
    ],
)
def test_it_trains_as_resident_weights_do(options, shape, batches):
    results = []
    with virtual_gpu.counting() as counts:
        for streamed in True, False:
            model, optimizer = job(streamed, Model(**shape), **options)
            train(model, optimizer, range(3), batches)
            results.append(weights_of(model, optimizer))
    assert counts.races == 0 and counts.to_device > 0
    assert (results[0]["blocks.3.up.weight"] - Model().blocks[3].up.weight).abs().max() > 1e-4
    assert_same(*results, tolerance=1e-6)


def test_layers_may_be_skipped_repeated_and_reordered():
    orders = [[0, 1, 2, 3], [0, 2, 3], [3, 1, 1, 0], [0, 1], [0, 1, 2, 3]]
    results = []
    for streamed in True, False:
        model, optimizer = job(streamed)
        train(model, optimizer, range(len(orders)), orders=orders)
        results.append(weights_of(model, optimizer))
    assert_same(*results, tolerance=1e-6)


def out_of_memory(*_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("mishap", ["forward", "backward", "inference"])
def test_a_pass_that_failed_or_only_inferred_leaves_no_trace(mishap):
    def fail_in_backward(layer, inputs, output):
        output.register_hook(out_of_memory)

    results = []
    for streamed in True, False:
        model, optimizer = job(streamed)
        if mishap == "inference":
            with torch.inference_mode():
                model(batch(0))
        else:
            hook = out_of_memory if mishap == "forward" else fail_in_backward
            with model.blocks[1].up.register_forward_hook(hook), pytest.raises(torch.OutOfMemoryError):
                model(batch(0)).backward()
            optimizer.zero_grad()
        if mishap == "backward" and streamed and not hasattr(model, "reset_iter_state"):
            with pytest.raises(RuntimeError, match="cannot go on"):
                model(batch(0))
            return
        train(model, optimizer, range(2))
        results.append(weights_of(model, optimizer))
    assert_same(*results, tolerance=1e-6)


@pytest.mark.parametrize("failing", ["forward", "backward"])
@pytest.mark.parametrize("then", ["step", "zero_grad", "load"])
def test_the_model_is_in_order_right_after_a_failed_pass(failing, then):
    def fail_in_backward(layer, inputs, output):
        output.register_hook(out_of_memory)

    results = []
    for streamed in True, False:
        model, optimizer = job(streamed, gradients="native")
        if streamed and not hasattr(model, "reset_iter_state"):
            pytest.skip("needs a newer FSDP2")
        start = copy.deepcopy(model.state_dict())
        model(batch(0)).backward()
        hook = out_of_memory if failing == "forward" else fail_in_backward
        with model.blocks[1].up.register_forward_hook(hook), contextlib.suppress(torch.OutOfMemoryError):
            model(batch(1)).backward()
        if then == "load":
            model.load_state_dict(start)
        elif then == "step" and failing == "forward":
            optimizer.step()
        model.zero_grad()
        train(model, optimizer, range(2))
        results.append(weights_of(model, optimizer))
    assert_same(*results, tolerance=1e-6)


def test_fp32_modules_of_a_16_bit_model_are_streamed_too():
    results = []
    for streamed in True, False:
        model = halfstep.cast_model(Model(), keep_fp32="*.norm")
        for block in model.blocks:
            block.norm.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
            block.norm.register_forward_hook(lambda _, inputs, output: output.bfloat16())
        model = halfstep.stream_weights(model) if streamed else model
        optimizer = halfstep.AdamW(model.parameters(), gradients="release", **OPTIONS)
        train(model, optimizer, range(2))
        results.append(weights_of(model, optimizer))
    assert_same(*results, tolerance=1e-6)


def test_the_gpu_holds_two_layers_and_the_host_pins_no_more_than_the_weights():
    gc.collect()
    before, pinned = torch.cuda.memory_allocated(), virtual_gpu.pinned_bytes()
    planned = halfstep.plan_memory(Model(depth=12, reentrant=False), lambda model: model(batch(0)), reserve=0)[-1]
    model, optimizer = job(True, Model(depth=12, reentrant=False), gradients="release")
    assert virtual_gpu.pinned_bytes() - pinned == sum(local_part(param).nbytes for param in model.parameters())
    with virtual_gpu.counting() as counts:
        train(model.to("cuda"), optimizer, range(2))
    layer = sum(local_part(param).nbytes for param in model.blocks[0].parameters())
    assert counts.peak - before < 4 * layer + 2 * 2 * WORDS * WIDTH + 50_000  # the last are activations
    assert 0.85 * planned.device_bytes < counts.peak - before <= planned.device_bytes
    assert counts.unpinned < 1000  # the batches


@pytest.mark.parametrize("gradients", ["release", "int8"])
def test_backward_leaves_every_wait_to_another_thread(gradients, monkeypatch):
    model, optimizer = job(True, gradients=gradients, max_grad_norm=1.0)
    train(model, optimizer, range(1))
    loss = model(batch(1))
    threads, synchronize = [], torch.cuda.Event.synchronize

    def noted(event):
        threads.append(threading.current_thread().name)
        synchronize(event)

    monkeypatch.setattr(torch.cuda.Event, "synchronize", noted)
    with virtual_gpu.counting() as counts:
        loss.backward()
        optimizer.step()
    assert counts.syncs == sum(name.startswith("halfstep") for name in threads) > 0


def test_it_goes_on_when_the_system_pins_no_more():
    with virtual_gpu.pinning_limit(200_000):
        streamed = job(True, gradients="release")
        train(*streamed, range(2))
    resident = job(False, gradients="release")
    train(*resident, range(2))
    assert_same(weights_of(*streamed), weights_of(*resident), tolerance=1e-6)


def test_a_hook_of_the_users_sees_whole_gradients():
    sums = []
    for streamed in True, False:
        model, optimizer = job(streamed)
        model.blocks[0].up.weight.register_post_accumulate_grad_hook(
            lambda param: sums.append(param.grad.float().sum().item())
        )
        train(model, optimizer, range(1), batches=2)
    assert sums[:2] == sums[2:]


def test_the_average_is_evaluated_and_then_put_away():
    losses, results = [], []
    for streamed in True, False:
        model, optimizer = job(streamed, gradients="release", ema_decay=0.5)
        train(model, optimizer, range(2))
        with optimizer.averaged_weights(), torch.no_grad():
            loss = model(batch(0))
        losses.append(loss.item())
        train(model, optimizer, range(2, 3))
        results.append(weights_of(model, optimizer, averaged=True))
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)
    assert_same(*results, tolerance=1e-6)


def through_torch_save(model, optimizer, folder):
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)

    def load(model, optimizer):
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)

    return load


def through_dcp(model, optimizer, folder):
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)

    def load(model, optimizer):
        saved = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.load(saved, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"])

    return load


@pytest.mark.parametrize("save", [through_torch_save, through_dcp])
def test_it_resumes_bit_for_bit_without_the_gpu(save, tmp_path):
    options = {"gradients": "release", "max_grad_norm": 0.5, **THREE_BYTES}
    first, second = job(True, **options), job(True, **options)
    train(*first, range(2))
    with virtual_gpu.counting() as counts:
        save(*first, tmp_path)(*second)
    assert counts.to_device < 10_000  # the buffer
    for each in first, second:
        train(*each, range(2, 4))
    assert_same(weights_of(*first), weights_of(*second))


def test_checkpoints_pass_between_streamed_and_resident_jobs(tmp_path):
    for streamed in True, False:
        source, target = job(streamed), job(not streamed)
        train(*source, range(1))
        through_torch_save(*source, tmp_path)(*target)
        assert_same(weights_of(*source), weights_of(*target))


def test_whole_copies_stay_on_the_host_and_keep_the_low_bits():
    expected = copy.deepcopy(Model().state_dict())
    model, optimizer = job(True)
    with virtual_gpu.counting() as counts, halfstep.in_full_precision(model, optimizer):
        assert_same({name: value.cpu() for name, value in model.state_dict().items()}, expected)
    assert counts.to_device == 0
    halfstep.load_full_precision(model, optimizer, {name: 2 * value for name, value in expected.items()})
    assert_same(weights_of(model, optimizer), {name: 2 * value for name, value in expected.items()})


def test_on_several_ranks_each_pins_and_loads_its_own_rows(fake_ranks):
    fake_ranks(2)
    model, optimizer = job(True, gradients="release")
    with virtual_gpu.counting() as counts:
        train(model, optimizer, range(2))
    whole = halfstep.cast_model(Model()).state_dict()
    model.load_state_dict(whole)
    own = local_part(model.head.weight)
    assert counts.races == 0 and own.is_pinned() and torch.equal(own, whole["head.weight"][: WORDS // 2])


def test_what_cannot_work_is_refused_before_anything_changes():
    model = Model()
    optimizer = halfstep.AdamW(model.parameters())
    with pytest.raises(halfstep.ConfigError, match="has an optimizer already"):
        halfstep.stream_weights(model)
    del optimizer
    model.temperature = nn.Parameter(torch.ones(()))
    with pytest.raises(halfstep.ConfigError, match="temperature is a scalar"):
        halfstep.stream_weights(model)
    with pytest.raises(halfstep.ConfigError, match="Found no layers"):
        halfstep.stream_weights(nn.Linear(2, 2))
    with pytest.raises(halfstep.ConfigError, match="meta device"):
        halfstep.stream_weights(Model().to("meta"))
    assert not dist.is_initialized() and type(model) is Model
