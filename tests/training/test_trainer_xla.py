"""The trainer on XLA's CPU device."""

import os

import pytest
from trainer_runs import assert_same_state, mishap

from halfstep.training.loop.windows import Loop
from halfstep.training.model.devices import start_xla

pytestmark = pytest.mark.xla

XLA = ("common.device=auto", "common.tpu=true")
SETTINGS = ("optimizer=tpu_adam", "optimization.clip_norm=0.5", "common.log_interval=4", "lr_scheduler=inverse_sqrt")


@pytest.fixture(autouse=True)
def xla_metrics():
    os.environ.setdefault("PJRT_DEVICE", "CPU")
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    from torch_xla.debug import metrics

    start_xla()
    return metrics


def test_with_a_changing_lr_and_an_overflow_it_matches_the_cpu_and_stops_compiling(train, xla_metrics, monkeypatch):
    step, counts = Loop._step, []

    def counted_step(*arguments):
        reads = xla_metrics.metric_data("TransferFromDeviceTime")
        counts.append((xla_metrics.counter_value("UncachedCompile"), reads[0] if reads else 0))
        return step(*arguments)

    settings = (*SETTINGS, *mishap("nan", 2), "optimization.max_update=20")
    on_cpu = train(*settings)
    monkeypatch.setattr(Loop, "_step", counted_step)
    run = train(*settings, *XLA)
    assert "on xla:0 (CPU)" in run.out and "XLA runs on the CPU" in run.err and run.summary["backend"] == "portable"
    for key in ("skipped", "lr"):
        assert run.column(key) == on_cpu.column(key)
    assert run.summary["skipped"] == 1
    assert run.summary["valid_loss"] == pytest.approx(on_cpu.summary["valid_loss"], rel=1e-5)

    compiles, reads = zip(*counts, strict=True)
    assert len(set(compiles[6:])) == 1
    # The host reads only where it logs: after steps 5, 9, 13 and 17.
    assert [number for number in range(6, 21) if reads[number] > reads[number - 1]] == [9, 13, 17]


def test_bf16_weights_train_and_resume_exactly(train):
    settings = (*SETTINGS, "precision=bf16", "optimizer.weights=kahan", "task.dropout=0.1")
    unbroken = train(*settings, *XLA)
    assert_same_state(train(*settings, *XLA, into=train(*settings, *XLA, "optimization.max_update=4").folder), unbroken)
    assert unbroken.summary["valid_loss"] == pytest.approx(train(*settings).summary["valid_loss"], rel=5e-3)


def test_a_format_that_needs_the_host_is_refused(train):
    assert "cannot run on XLA" in train(*XLA, "precision=bf16", "optimizer.weights=split16", code=1).err
