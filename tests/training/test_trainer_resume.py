import pytest
import torch
from trainer_runs import USER_DIR, assert_same_state, mishap

from halfstep.training.checkpoint.file import claim_directory

STOCK = (USER_DIR, "optimizer=stock_adamw")
CONSTANT = ("lr_scheduler=constant", "task.dropout=0.1", "optimization.clip_norm=1")


@pytest.mark.parametrize(
    "settings",
    [
        ("optimization.update_freq=2",),
        ("precision=bf16", "optimizer=lamb", "optimizer.moments=int8", "task.dim=128"),
        ("precision=bf16", "optimizer=anyprecision_adamw", "optimizer.use_kahan_summation=true"),
        ("precision=fp16", "scaler=hysteresis", "scaler.init_scale=2e6", "scaler.scale_window=2"),
        ("precision=fp16", *STOCK),
        ("precision=bf16", *STOCK, "optimization.master_weights=false"),
    ],
    ids=["fp32", "int8", "kahan", "fp16", "masters", "stock"],
)
def test_a_resumed_run_is_bit_identical_to_an_unbroken_one(train, settings):
    unbroken = train(*CONSTANT, *settings)
    resumed = train(*CONSTANT, *settings, into=train(*CONSTANT, *settings, "optimization.max_update=3").folder)
    assert "at update 3" in resumed.out
    assert_same_state(resumed, unbroken)
    for key in ("step", "loss", "loss_scale"):
        assert resumed.column(key) == unbroken.column(key)


def test_a_run_that_resumes_in_a_new_folder_logs_only_its_own_updates(train):
    first = train("optimization.max_update=4", "checkpoint.save_dir=mes sauvegardes/é (1)")
    second = train("checkpoint.save_dir=mes sauvegardes/é (1)")
    assert (first.column("update"), second.column("update")) == ([1, 2, 3, 4], [5, 6])
    assert not second.checkpoint_path.exists()
    finished = train("checkpoint.save_dir=mes sauvegardes/é (1)")
    assert (finished.rows, finished.summary) == ([], second.summary)


def test_rows_that_the_checkpoint_lacks_are_dropped(train):
    run = train("optimization.max_update=3")
    with (run.folder / "metrics.jsonl").open("a") as stream:
        stream.write('{"step": 4, "update": 4}\n{"step": 5, "upd')
    assert train(into=run.folder).column("update") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("optimizer", [("optimizer=adam",), STOCK], ids=["fused", "stock"])
def test_the_current_settings_win_and_the_log_says_so(train, optimizer):
    first = train(*optimizer, *CONSTANT, "optimization.max_update=3", "optimizer.weight_decay=0")
    before = first.checkpoint["model"]["positions"]
    # So large an eps leaves only the decay.
    eps = "optimizer.eps=1e9" if optimizer == STOCK else "optimizer.adam_eps=1e9"
    run = train(*optimizer, *CONSTANT, "optimization.lr=0.1", "optimizer.weight_decay=1", eps, into=first.folder)
    assert "Changed since the checkpoint: optimization.lr, from 0.001 to 0.1" in run.out
    assert "optimizer.weight_decay, from 0.0 to 1.0" in run.out
    torch.testing.assert_close(run.checkpoint["model"]["positions"], before * 0.9**3)


def test_new_betas_win_too(train):
    run = train("optimizer.adam_betas=[0.5,0.9]", into=train("optimization.max_update=3").folder)
    assert run.checkpoint["optimizer"]["param_groups"][0]["betas"] == (0.5, 0.9)


def test_formats_backend_and_scaler_may_change_on_resume(train):
    unbroken = train("precision=bf16", *CONSTANT)
    changes = ("optimizer=legacy_adam", "optimizer.moments=bf16", "optimizer.weights=master", "scaler=dynamic")
    changes += ("optimizer.amsgrad=true", "optimization.clip_norm=2")
    first = train("precision=bf16", *CONSTANT, "optimization.max_update=3")
    run = train("precision=bf16", *CONSTANT, *changes, into=first.folder)
    (group,) = run.checkpoint["optimizer"]["param_groups"]
    assert (group["amsgrad"], group["max_grad_norm"], run.summary["backend"]) == (True, 2, "portable")
    assert run.checkpoint["optimizer"]["state"][0]["exp_avg"].dtype == torch.bfloat16
    assert run.summary["valid_loss"] == pytest.approx(unbroken.summary["valid_loss"], rel=1e-3)


@pytest.mark.parametrize("optimizer", [("optimizer=adamw",), STOCK], ids=["fused", "masters"])
def test_finetuning_takes_the_weights_with_their_low_bits_and_nothing_else(train, optimizer):
    source = train("precision=bf16")
    exact = source.checkpoint["full_precision"]
    assert not torch.equal(exact["positions"], source.checkpoint["model"]["positions"].float())
    settings = (*optimizer, f"checkpoint.finetune_from_model={source.folder}", "optimization.lr=0")
    narrow, wide = train(*settings, "precision=bf16"), train(*settings)
    assert narrow.column("update") == [1, 2, 3, 4, 5, 6]
    torch.testing.assert_close(narrow.checkpoint["full_precision"], exact, rtol=0, atol=0)
    torch.testing.assert_close(wide.checkpoint["model"], exact, rtol=0, atol=0)


def test_a_finetuning_run_resumes_from_its_own_checkpoint(train):
    settings = (*CONSTANT, f"checkpoint.finetune_from_model={train().checkpoint_path}")
    assert_same_state(train(*settings, into=train(*settings, "optimization.max_update=2").folder), train(*settings))


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("task.dim=64", "positions is [16, 32] there and [16, 64] here"),
        ("task.layers=2", "blocks.1.attention_norm.weight is absent there"),
        ("task.heads=2", "task.heads is 4 there and 2 here"),
        ("optimizer=lamb", "its optimizer is FairseqAdam, and this run's is LAMB"),
        ("precision=bf16", "its precision.weights is float32, and this run's is bfloat16"),
    ],
)
def test_the_checkpoint_of_another_model_is_refused_and_kept(train, setting, cause):
    first = train()
    saved, rows = first.checkpoint_path.read_bytes(), first.rows
    message = train(setting, into=first.folder, code=1).err
    assert cause in message and str(first.checkpoint_path) in message
    assert (first.checkpoint_path.read_bytes(), first.rows) == (saved, rows)


class Payload:
    def __reduce__(self):
        return open, ("proof-of-execution", "w")


def test_a_damaged_foreign_newer_or_unsafe_checkpoint_is_refused_and_kept(train, tmp_path):
    first = train()
    path, good, contents = first.checkpoint_path, first.checkpoint_path.read_bytes(), first.checkpoint
    middle = len(good) // 2
    cases = [
        (b"", "is damaged"),
        (good[:middle], "is damaged"),
        (good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :], "fails its checksum"),
        (contents["model"], "not a checkpoint of this trainer"),
        ({key: value for key, value in contents.items() if key != "scaler"}, "lacks scaler"),
        ({**contents, "scaler": [1]}, "section scaler is a list"),
        ({**contents, "requires": {}}, "lacks 'optimizer'"),
        ({**contents, "progress": {"steps": 10**400}}, "not a set of counts"),
        ({**contents, "format_version": 3}, "format version 3"),
        ({**contents, "extra": Payload()}, "unsafe to load"),
    ]
    for replacement, cause in cases:
        path.write_bytes(replacement) if isinstance(replacement, bytes) else torch.save(replacement, path)
        written = path.read_bytes()
        message = train(into=first.folder, code=1).err
        assert cause in message and str(path) in message
        assert path.read_bytes() == written
    assert not (tmp_path / "proof-of-execution").exists()


def test_two_runs_cannot_share_a_save_dir(train, tmp_path):
    with claim_directory(tmp_path / "saves"):
        assert "Another run is saving" in train("checkpoint.save_dir=saves", code=1).err


def test_no_save_writes_no_checkpoint(train):
    assert not train("checkpoint.no_save=true").checkpoint_path.exists()


@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_saves_and_stops(train, name, code):
    stopped = train(*mishap(name, 4), code=code)
    assert (stopped.summary["status"], stopped.checkpoint["progress"]["updates"]) == ("interrupted", 4)
    assert f"Stopped by {name} at update 4. To resume, add checkpoint.save_dir={stopped.folder}" in stopped.err
    assert train(f"checkpoint.save_dir={stopped.folder}").column("update") == [5, 6]
    assert_same_state(stopped, train())


def test_a_second_ctrl_c_stops_at_once(train):
    run = train(*mishap("SIGINT+SIGINT", 4), "checkpoint.save_interval_updates=2", code=130)
    assert (run.summary["status"], run.checkpoint["progress"]["updates"]) == ("interrupted", 2)


@pytest.mark.parametrize("name", [".checkpoint_last.pt.partial", ".summary.json.partial"])
def test_a_full_disk_keeps_the_last_good_checkpoint(train, name):
    first = train(*CONSTANT, "optimization.max_update=3")
    saved = first.checkpoint_path.read_bytes()
    (first.folder / name).symlink_to("/dev/full")
    run = train(*CONSTANT, into=first.folder, code=1)
    assert "No space left on device" in run.err and "intact" in run.err and "Traceback" not in run.err
    assert first.checkpoint_path.read_bytes() == saved
    assert not list(first.folder.glob(".*.partial"))
    assert_same_state(train(*CONSTANT, into=first.folder), train(*CONSTANT))
