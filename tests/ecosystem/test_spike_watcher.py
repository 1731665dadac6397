"""The watcher names the tensors behind a spike, in every gradients mode and on shards, and waits only when asked."""

import math

import pytest
import torch
from distributed.gloo_ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.overrides import TorchFunctionMode

import halfstep
from halfstep.integrations.spikes import SpikeWatcher


class Sums(nn.Module):
    """Each tensor's gradient has the norm that is asked for."""

    def __init__(self):
        super().__init__()
        for name in "abcde":
            self.register_parameter(name, nn.Parameter(torch.ones(4)))

    def forward(self, norms):
        return sum(param.sum() * norm / 2 for param, norm in zip(self.parameters(), norms, strict=True))


USUAL, SPIKE = [9, 1, 1, 1, 1], [9, 1, 41, 81, 3]
REPORT = (
    "Step 7 had a gradient norm of 91.3, 10 times the recent median. "
    "The norms that rose most: d (1 to 81), c (1 to 41), e (1 to 3)."
)


def watched(model, history, **options):
    optimizer = halfstep.SGD(list(model.parameters())[::-1], **{"max_grad_norm": 1.0, **options})
    watcher = SpikeWatcher(model, optimizer)
    for step, norms in enumerate(history, 1):
        model(norms).backward()
        optimizer.step()
        optimizer.zero_grad()
        watcher.observe(step)
    return watcher


@pytest.mark.parametrize("gradients", ["native", "fp32", "int8", "release"])
def test_a_spike_is_reported_once_with_the_three_tensors_that_rose_most(gradients):
    watcher = watched(Sums(), [USUAL] * 6 + [SPIKE, USUAL, [27, 3, 3, 3, 3]], gradients=gradients)
    assert watcher.reports() == [REPORT] and watcher.reports() == []


def test_skipped_steps_name_what_was_not_finite_and_do_not_flood_the_log():
    reports = watched(Sums(), [USUAL] + [[9, math.nan, 1, 2, 5]] * 6).reports()
    assert reports[0] == (
        "Step 2 was skipped. The norms that rose most: b (1 to nan), e (1 to 5), d (1 to 2). "
        "1 of 5 gradients were not finite."
    )
    assert reports[3:] == ["3 later steps were skipped or had a spike too."]


def test_the_first_steps_and_unmeasured_ones_are_not_judged():
    assert watched(Sums(), [USUAL, SPIKE]).reports() == []
    assert watched(Sums(), [USUAL] * 6 + [SPIKE], max_grad_norm=None).reports() == []


def test_observing_reads_nothing_from_the_device():
    class NoReads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            assert func.__name__ not in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__")
            return func(*args, **kwargs or {})

    watcher = watched(Sums(), [USUAL])
    with NoReads():
        watcher.observe(2)


@on_ranks(2)
def test_one_rank_can_report_alone_on_whole_tensors():
    model = fully_shard(Sums(), mesh=init_device_mesh("cpu", (2,)))
    watcher = watched(model, [USUAL] * 6 + [SPIKE])
    if torch.distributed.get_rank() == 0:
        assert watcher.reports() == [REPORT]
