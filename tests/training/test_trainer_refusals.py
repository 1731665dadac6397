import sys

import pytest
from trainer_runs import USER_DIR, mishap

CASES = {
    "optimizer=adamm": ["Unknown optimizer 'adamm'", "Did you mean 'adam'", "lamb"],
    "precision=fp8": ["Unknown precision 'fp8'", "amp_bf16"],
    "optimizer.moment=int8": ["Unknown key 'optimizer.moment'", "optimizer.moments"],
    "+common.sead=1": ["Unknown key 'common.sead'", "common.seed"],
    "+optimizer.nesterov=true": ["'nesterov'", "adam_betas"],
    "optimizer.lr=0.1": ["optimization.lr"],
    "optimizer.moments=int3": ["'int3'", "bf16, fp16, fp32", "int8"],
    "optimizer.adam_betas=(0.9, 1.5)": ["betas[1]", "below 1"],
    "optimization.lr=fast": ["optimization.lr", "'fast'"],
    "optimization.lr=nan": ["optimization.lr", "finite"],
    "optimization.max_update=1.5": ["optimization.max_update", "Integer"],
    "optimization.update_freq=0": ["optimization.update_freq", "at least 1"],
    "optimization.clip_norm=-1": ["optimization.clip_norm", "at least 0"],
    "lr_scheduler.warmup_updates=-1": ["lr_scheduler.warmup_updates"],
    "task.heads=5": ["task.dim (32)", "task.heads (5)"],
    "task.data=missing.txt": ["missing.txt", "No such file"],
    "task.data=${nowhere}": ["task.data", "'nowhere'"],
    "comm.dtype=int8": ["comm.dtype", "bf16"],
    "common.device=cuda:99": ["cuda:99", "auto, cpu"],
    "common.tpu=true": ["common.tpu=true contradicts common.device=cpu"],
    "common.user_dir=missing": ["missing does not exist"],
    "checkpoint.finetune_from_model=missing.pt": ["missing.pt", "No such file"],
    "checkpoint.save_dir=/dev/null/saves": ["checkpoint.save_dir", "Not a directory"],
    "hydra.run.dir=/dev/null/run": ["hydra.run.dir", "Not a directory"],
    "task.dim=1000000000000": ["task.dim must be at most 65,536"],
    "task.layers=1000000000": ["task.layers must be at most 4,096"],
    "dataset.batch_size=10000000000": ["dataset.batch_size must be at most 1,048,576"],
    "optimization.update_freq=10000000000": ["optimization.update_freq must be at most"],
    f"common.log_interval={10**30}": ["common.log_interval must be at most"],
    "common.batch_size=2": ["Did you mean 'dataset.batch_size'"],
    "lr_scheduler.warmup_update=2": ["Did you mean 'lr_scheduler.warmup_updates'"],
    "precision=fp32,bf16": ["--multirun"],
}


@pytest.mark.parametrize("setting", CASES)
def test_a_mistake_gets_a_short_message_with_its_cause(train, setting):
    message = train(setting, code=1).err
    assert message.startswith("Refused: ") and len(message) < 500 and "Traceback" not in message
    for words in CASES[setting]:
        assert words in message


@pytest.mark.parametrize("key", ["common.profile", "optimization.beta", "task.name"])
def test_a_key_that_is_like_none_gets_no_suggestion(train, key):
    message = train(f"{key}=1", code=1).err
    assert f"Unknown key '{key}'. Choose from" in message


def test_huge_sizes_are_refused_before_they_take_memory(train):
    assert "scaler.scale_window must be at most" in train("scaler=dynamic", f"scaler.scale_window={2**70}", code=1).err
    assert "The model's weights would take" in train("task.dim=65536", "task.layers=100", code=1).err
    assert "Refused: Out of memory" in train(*mishap("memory", 1), code=1).err


def test_the_longest_log_interval_takes_no_memory(train):
    endless = (f"common.log_interval={10**12}", f"optimization.max_update={10**15}", *mishap("SIGTERM", 2))
    assert train(*endless, code=143).summary["updates"] == 2


def test_a_refusal_is_recorded_in_the_summary(train):
    summary = train("precision=fp16", "optimizer.weights=split16", code=1).summary
    assert (summary["status"], summary["valid_loss"], summary["updates"]) == ("refused", None, 0)
    assert "split16" in summary["reason"]


@pytest.mark.parametrize(
    ("module", "settings", "advice"),
    [
        ("torch.utils.tensorboard", ["common.tensorboard=true"], "pip install tensorboard"),
        ("torch_xla", ["common.tpu=true", "common.device=auto"], "`tpu` extra"),
    ],
)
def test_a_missing_extra_is_named(train, monkeypatch, module, settings, advice):
    monkeypatch.setitem(sys.modules, module, None)
    assert advice in train(*settings, code=1).err


def test_a_value_that_a_downstream_optimizer_rejects_is_a_refusal(train):
    message = train(USER_DIR, "optimizer=stock_adamw", "optimizer.eps=-1", code=1).err
    assert message.startswith("Refused: optimizer=stock_adamw") and "Invalid epsilon" in message


def test_a_bug_in_downstream_code_keeps_its_traceback(train):
    with pytest.raises(RuntimeError, match="a bug in the task"):
        train(*mishap("raise", 2))


ALIASES = "a0: &a0 [1, 1, 1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))
ABSURD_YAML = {
    "a list": ("[1]", "`key: value`"),
    "deep": ("[" * 10_000, "nested more than 20 deep"),
    "long": (f"optimization: {{lr: {'9' * 400}}}", "over 100 digits"),
    "aliases": (ALIASES, "more than 20,000 values"),
    "endless": ("a: &a [*a]", "more than 20,000 values"),
    "cut short": ("defaults: [config, _se", "line 1"),
    "defaults": ("defaults: 3", "must be a list"),
}


@pytest.mark.parametrize("kind", ABSURD_YAML)
def test_an_absurd_config_file_is_refused_in_one_line(train, tmp_path, kind):
    text, cause = ABSURD_YAML[kind]
    (tmp_path / "mine.yaml").write_text(text)
    (line,) = train(f"--config-dir={tmp_path}", "--config-name=mine", code=1).err.splitlines()
    assert cause in line


@pytest.mark.parametrize("value", ["9" * 400, "[" * 3000, "range(1,99999999999)"], ids=["long", "deep", "many"])
def test_an_absurd_argument_is_refused_in_one_line(train, value):
    (line,) = train("-m", f"optimization.lr={value}", code=1).err.splitlines()
    assert "optimization.lr" in line


def test_one_setting_may_refer_to_another(train):
    assert train("task.dim=${task.context}").checkpoint["settings"]["task.dim"] == "16"
