"""Groups, fp32 modules, accumulation, freed gradients and Muon under each strategy, on two ranks."""

import pytest
import test_trainer_stored_checkpoint as stored
import torch
from trainer_runs import OFFLOADED, THREE_BYTES, assert_same_state, run_on_two_ranks

pytestmark = pytest.mark.integration

SYNCHRONOUS = ["flat", "ddp", "fsdp"]
SHARDED = ("comm=fsdp", "precision=bf16", "optimizer.moments=int8", "lr_scheduler=constant", "optimization.clip_norm=1")
RELEASE = ("optimizer.gradients=release", "optimizer.ema_decay=0.5")
MUON = ("optimizer=muon", "optimizer.matmul_dtype=fp32", "optimizer.adam_eps=1e-5")
MUON += ("+optimization.groups.a={match:norm}",)
# At this width a square matrix is factored, whose row and column sums have one shape.
LEAN = (*SHARDED, *THREE_BYTES, *OFFLOADED, "task.dim=64")
ADAFACTOR = (*SHARDED, "optimizer=adafactor", "optimizer.moments=fp32")
MANY = ("task=constant_gradient", "optimization.update_freq=64", "dataset.batch_size=1", "optimization.max_update=1")


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    root = tmp_path_factory.mktemp("recipes")
    stored.lay_out(root, root / "released", stored.STORED)
    release = (*SHARDED, *RELEASE, "optimizer.moments=int4", "scaler=dynamic")
    plans = {
        "fsdp-unbroken": SHARDED,
        "fsdp-regrouped": (*SHARDED, "optimization.max_update=4", "checkpoint.sharded=false"),
        "fsdp-regrouped+": (*SHARDED, "+optimization.groups.all={match:'*'}"),
        "fsdp-finetuned": ("comm=fsdp", f"checkpoint.finetune_from_model={root}/fsdp-unbroken", "optimization.lr=0"),
        "released": ("comm=fsdp", *stored.SETTINGS, "dataset.batch_size=2", "optimization.max_update=8"),
        "release-unbroken": release,
        "release": (*release, "optimization.max_update=4"),
        "release+": release,
        "lean-unbroken": LEAN,
        "lean": (*LEAN, "optimization.max_update=4"),
        "lean+": LEAN,
        "lean-whole": (*LEAN, "optimization.max_update=4", "checkpoint.sharded=false"),
        "lean-whole+": LEAN,
        "adafactor-unbroken": ADAFACTOR,
        "adafactor": (*ADAFACTOR, "optimization.max_update=4"),
        "adafactor+": ADAFACTOR,
        "bmuf-release": ("comm=bmuf", "comm.warmup_iterations=2", "precision=bf16", RELEASE[0], SHARDED[-1]),
        "fsdp-averaged": ("comm=fsdp", *RELEASE),
        **{f"{comm}-muon": (f"comm={comm}", *MUON) for comm in SYNCHRONOUS},
    }
    others = {}
    for comm in SYNCHRONOUS:
        narrow = (f"comm={comm}", "precision=bf16")
        others[f"{comm}-convnet"] = (*narrow, "task=convnet")
        others[f"{comm}-many"] = (*narrow, *MANY)
        for gradients in "fp32", "int8":
            others[f"{comm}-{gradients}"] = (*narrow, *MANY, f"optimizer.gradients={gradients}")
    others["fsdp-recomputed"] = (*others["fsdp-convnet"], "common.checkpoint_activations=true")
    others["fsdp-mixed"] = (*others["fsdp-convnet"], "task.keep=head.bias")
    return run_on_two_ranks(root, {**plans, **others}, other_tasks=others)


def test_sharding_goes_with_other_layouts_and_released_checkpoints(on_two_ranks):
    unbroken = on_two_ranks("fsdp-unbroken")
    assert "shards" in unbroken.checkpoint and "shards" not in on_two_ranks("flat-muon").checkpoint
    assert_same_state(on_two_ranks("fsdp-regrouped+"), unbroken)
    exact = unbroken.checkpoint["full_precision"]
    torch.testing.assert_close(on_two_ranks("fsdp-finetuned").checkpoint["model"], exact, rtol=0, atol=0)
    assert on_two_ranks("released").column("loss") == pytest.approx(stored.LOSSES, rel=2e-3)


def test_factored_and_offloaded_state_resumes_exactly_on_shards(on_two_ranks):
    for name, unbroken in ("lean+", "lean"), ("lean-whole+", "lean"), ("adafactor+", "adafactor"):
        assert_same_state(on_two_ranks(name), on_two_ranks(f"{unbroken}-unbroken"))


def test_every_strategy_takes_fp32_modules_and_sums_many_batches_exactly(on_two_ranks):
    expected = on_two_ranks("flat-convnet").column("grad_norm")
    for comm in SYNCHRONOUS:
        assert on_two_ranks(f"{comm}-convnet").column("grad_norm") == pytest.approx(expected, rel=0.02)
        for name in "many", "fp32":
            assert on_two_ranks(f"{comm}-{name}").rows[0]["grad_norm"] == pytest.approx(0.7 * 2**0.5, rel=0.005)
    assert_same_state(on_two_ranks("fsdp-recomputed"), on_two_ranks("fsdp-convnet"))
    assert "cannot keep head.bias in fp32" in on_two_ranks("fsdp-mixed", code=1).summary["reason"]


def test_gradients_are_freed_early_only_where_the_ranks_allow_it(on_two_ranks, train):
    for comm in "flat", "ddp":
        assert f"before comm={comm} could average it" in on_two_ranks(f"{comm}-int8", code=1).summary["reason"]
    assert on_two_ranks("fsdp-int8").rows[0]["grad_norm"] == pytest.approx(0.7 * 2**0.5, rel=0.02)
    assert on_two_ranks("bmuf-release").summary["bytes_per_param"] == 12
    assert_same_state(on_two_ranks("release+"), on_two_ranks("release-unbroken"))
    sharded, alone = on_two_ranks("fsdp-averaged"), train("dataset.batch_size=8", "optimizer.ema_decay=0.5")
    for key in "valid_loss", "valid_loss_averaged":
        assert sharded.summary[key] == pytest.approx(alone.summary[key], rel=1e-5)


def test_muon_matches_one_process_under_every_strategy(on_two_ranks, train):
    alone = train(*MUON, "dataset.batch_size=8").checkpoint["model"]
    for comm in SYNCHRONOUS:
        torch.testing.assert_close(on_two_ranks(f"{comm}-muon").checkpoint["model"], alone, rtol=1e-4, atol=1e-5)
