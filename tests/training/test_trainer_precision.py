import pytest
import torch
from torch.nn import functional as F
from trainer_runs import USER_DIR

from halfstep.training.model.precision import WidenedMatmuls

LONGER = ("optimization.max_update=30", "optimization.lr=3e-3")
JUKEBOX = ("precision=fp16", "scaler=jukebox", "optimizer=jukebox_adam", "optimizer.fp16_adam_stats=true")


@pytest.mark.parametrize(
    ("precision", "dtype", "scale", "size"),
    [
        ("bf16", torch.bfloat16, 1, 14),
        ("fp16", torch.float16, 2**15, 16),
        ("amp_bf16", torch.float32, 1, 16),
        ("amp_fp16", torch.float32, 2**16, 16),
    ],
)
def test_each_precision_follows_fp32(train, precision, dtype, scale, size):
    exact, run = train(*LONGER), train(*LONGER, f"precision={precision}")
    assert {weight.dtype for weight in run.checkpoint["model"].values()} == {dtype}
    assert (run.rows[0]["loss_scale"], run.summary["bytes_per_param"], run.summary["backend"]) == (scale, size, "cpu")
    assert run.rows[0]["loss"] != exact.rows[0]["loss"]
    assert run.rows[0]["grad_norm"] == pytest.approx(exact.rows[0]["grad_norm"], rel=0.01)
    assert run.summary["valid_loss"] == pytest.approx(exact.summary["valid_loss"], rel=0.005)
    assert run.summary["valid_loss"] < 0.8 * run.rows[0]["loss"]


def test_underflow_is_measured_at_the_logging_interval_and_scaling_cures_it(train):
    def underflow(*settings):
        run = train("precision=fp16", "common.log_interval=3", *settings)
        assert "underflow" in run.out
        shares = {row["update"]: row["underflow"] for row in run.rows if "underflow" in row}
        assert shares.keys() == {3, 6}
        return shares[6]

    assert underflow("scaler=static", "scaler.init_scale=1e-3") > 0.9
    assert underflow("scaler=none") > 0.05
    assert underflow() < 0.001


def test_a_scale_far_too_high_skips_recovers_and_converges(train):
    # Skipped steps use up batches, so the runs see different text. Large batches keep that from deciding.
    settings = (*LONGER, "dataset.batch_size=64", "dataset.max_valid_samples=256")
    run = train(*settings, *JUKEBOX, "scaler.init_scale=1e12")
    skipped = run.summary["skipped"]
    assert skipped > 10 and sum(run.column("skipped")) == skipped and "skipped" in run.out
    assert run.rows[0]["grad_norm"] is None and run.rows[0]["loss_scale"] == pytest.approx(1e12)
    assert run.rows[-1]["loss_scale"] < 1e7
    assert run.summary["valid_loss"] == pytest.approx(train(*settings).summary["valid_loss"], rel=0.02)


@pytest.mark.integration
def test_the_default_run_learns_real_text_and_the_jukebox_recipe_is_within_two_percent(train):
    exact, run = (train("optimization.max_update=100", *settings, base=()) for settings in ((), JUKEBOX))
    assert exact.summary["backend"] in ("cpu", "cuda") and exact.summary["valid_loss"] < 3.2
    assert run.summary["valid_loss"] == pytest.approx(exact.summary["valid_loss"], rel=0.02)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_stock_optimizer_gets_masters_unscaling_clipping_and_skipping(train, precision):
    settings = (USER_DIR, f"precision={precision}", "optimization.clip_norm=0.5", "optimization.update_freq=2")
    settings += ("scaler=dynamic", "scaler.init_scale=4e6")
    ours, stock = train(*settings, "optimizer=adamw"), train(*settings, "optimizer=stock_adamw")
    assert stock.summary["backend"] == "torch+masters"
    assert stock.column("skipped") == ours.column("skipped")
    assert (stock.summary["skipped"] > 0) == (precision == "fp16")
    assert stock.rows[-1]["grad_norm"] == pytest.approx(ours.rows[-1]["grad_norm"], rel=2e-3)
    assert stock.summary["valid_loss"] == pytest.approx(ours.summary["valid_loss"], rel=1e-4)


def test_without_masters_a_stock_optimizer_still_clips_and_accumulates(train):
    settings = (USER_DIR, "optimization.clip_norm=0.5", "optimization.update_freq=2", "scaler=static")
    with_masters = train(*settings, "optimizer=bare_sgd", "optimization.lr=0.5")
    alone = train(*settings, "optimizer=bare_sgd", "optimization.lr=0.5", "optimization.master_weights=false")
    assert (alone.summary["backend"], alone.summary["bytes_per_param"]) == ("torch", 8)
    assert alone.column("grad_norm") == pytest.approx(with_masters.column("grad_norm"), rel=1e-4)
    torch.testing.assert_close(alone.checkpoint["model"], with_masters.checkpoint["model"])


def test_without_masters_small_updates_to_bf16_weights_are_lost(train):
    def gain_moves(masters):
        settings = ("optimizer=stock_adamw", "precision=bf16", "optimization.lr=1e-3", "lr_scheduler=constant")
        run = train(USER_DIR, *settings, "optimization.max_update=10", f"optimization.master_weights={masters}")
        return bool((run.checkpoint["model"]["norm.weight"] != 1).any())

    assert gain_moves("true") and not gain_moves("false")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_widened_matmuls_round_once(dtype):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(2, 2, 8, 8, generator=generator).to(dtype) for _ in range(2))
    for function in (
        lambda x, w: F.linear(x, w[0, 0], w[0, 1, 0]),
        lambda x, w: F.scaled_dot_product_attention(x, w, w),
    ):
        narrow, wide = x.clone().requires_grad_(), x.double().requires_grad_()
        with WidenedMatmuls(dtype):
            result = function(narrow, weight)
            result.sum().backward()
        exact = function(wide, weight.double())
        exact.sum().backward()
        eps = torch.finfo(dtype).eps
        assert result.dtype == narrow.grad.dtype == dtype
        torch.testing.assert_close(result.double(), exact, rtol=eps, atol=1e-5)
        torch.testing.assert_close(narrow.grad.double(), wide.grad, rtol=eps, atol=2 * eps)


def test_widened_matmuls_overflow_as_fp16_does():
    large = torch.full((2, 2), 200, dtype=torch.float16)
    with WidenedMatmuls(torch.float16):
        assert (large @ large).isinf().all()
