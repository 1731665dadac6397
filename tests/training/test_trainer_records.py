"""A run directory that is used again, and settings as people type them."""

import pytest
import torch
import yaml
from trainer_runs import Results, mishap

from halfstep.training import ranks
from halfstep.training.records.metrics_file import drop_rows_after
from halfstep.training.settings.arguments import as_typed, text_keys


def records_in(folder):
    files = [folder / "summary.json", folder / "metrics.jsonl", *sorted((folder / ".hydra").iterdir())]
    return {file.name: file.read_bytes() for file in files}


def test_a_rerun_that_trains_nothing_leaves_a_finished_runs_records(train):
    first = train("precision=bf16")
    before = records_in(first.folder)
    assert before.keys() == {"summary.json", "metrics.jsonl", "config.yaml", "hydra.yaml", "overrides.yaml"}
    assert "precision=bf16" in yaml.safe_load(before["overrides.yaml"])
    for setting, code, words in [
        ("common.log_interval=3", 0, "Finished 6 updates"),
        ("optimizer.weights=native", 0, "optimizer.weights, from auto to native"),
        ("optimization.max_update=3", 0, "Nothing was trained"),
        ("+optimization.groups.a={match:norm}", 0, "Nothing was trained"),
        ("task.dim=64", 1, "a different model"),
        ("optimization.lr=-1", 1, "optimization.lr"),
    ]:
        again = train("precision=bf16", setting, into=first.folder, code=code)
        assert words in again.out + again.err
        assert records_in(first.folder) == before


def test_a_finished_checkpoints_loss_is_not_credited_to_other_settings(train):
    first = train()
    other = train(f"checkpoint.save_dir={first.folder}", "optimizer.moments=bf16").summary
    assert (other["status"], other["valid_loss"]) == ("validated", first.summary["valid_loss"])


def test_the_summary_says_which_settings_changed_on_the_way(train):
    run = train("optimization.max_update=2")
    train("optimization.max_update=4", "common.log_interval=1", into=run.folder)
    train("optimizer.moments=bf16", into=run.folder)
    assert run.summary["changed"] == [
        "optimization.max_update, from 2 to 4 after update 2",
        "optimization.max_update, from 4 to 6 after update 4",
        "optimizer.moments, from fp32 to bf16 after update 4",
    ]


def test_a_run_that_starts_over_sets_the_finished_one_aside(train):
    run = train("checkpoint.no_save=true")
    before = records_in(run.folder)
    train("checkpoint.no_save=true", "common.seed=2", into=run.folder)
    assert records_in(run.folder / ".earlier/1") == before
    assert run.summary["valid_loss"] != Results(run.folder / ".earlier/1").summary["valid_loss"]
    assert yaml.safe_load((run.folder / ".hydra/config.yaml").read_text())["common"]["seed"] == 2


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('{"step": 1}\n  \n{"step": 2}\n{"step": 3}\n', '{"step": 1}\n  \n{"step": 2}\n'),
        ('\ufeff{"step": 1}\r\nnote\r\n{"step": 2}', '\ufeff{"step": 1}\r\nnote\r\n{"step": 2}\n'),
        ('{"step": 1}\r{"step": 3}\r', '{"step": 1}\r'),
        ('{"step": 1}\n{"ste', '{"step": 1}\n'),
    ],
)
def test_resuming_keeps_every_row_that_the_checkpoint_has(tmp_path, text, kept):
    (tmp_path / "metrics").write_bytes(text.encode())
    drop_rows_after(tmp_path / "metrics", steps=2)
    assert (tmp_path / "metrics").read_bytes() == kept.encode()


def test_a_path_that_looks_like_a_number_is_used_as_typed(train, tmp_path):
    (tmp_path / "1e3").write_text("some text " * 20)
    train("checkpoint.save_dir=1.10", "task.data=1e3", "hydra.run.dir=007")
    assert (tmp_path / "1.10/checkpoint_last.pt").exists() and (tmp_path / "007/summary.json").exists()
    assert as_typed("task.data=1.10,2,null,a", True, text_keys()) == "task.data='1.10',2,null,a"
    for argument in "optimization.lr=1e-3", "task.data=choice(a,b)", "task.data='a,1.0'", "task.data='a,1.10,b'":
        assert as_typed(argument, True, text_keys()) == argument


@pytest.mark.parametrize(
    ("files", "arguments", "cause"),
    [
        ({"config.yaml": "defaults: [config, _self_]"}, ["--config-name=config"], "config.yaml would be ignored"),
        ({"config.yaml": "common: {seed: 2}"}, [], "config.yaml would be ignored"),
        ({"precision/bf16.yaml": "weights: float16"}, ["precision=bf16"], "bf16.yaml would be ignored"),
        ({"a.yaml": "defaults: [config, _self_]\noptimizer:\n"}, ["-cn=a"], "line 2: the section `optimizer` is empty"),
        ({"a.yaml": "defaults: [config, b]", "b.yaml": "common:\n"}, ["-cn=a"], "b.yaml, line 1: the section `common`"),
        ({"a.yaml": "defaults: [config, _self_]\ncheckpoint: {save_dir: 1.10}"}, ["-cn=a"], "1.10 as 1.1. Put it in"),
    ],
)
def test_a_config_file_that_would_be_ignored_or_misread_is_refused(train, tmp_path, files, arguments, cause):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cause in train("--config-dir=.", *arguments, code=1).err


@pytest.mark.parametrize(("cuda", "nccl", "backend"), [(1, 1, "cpu:gloo,cuda:nccl"), (1, 0, "gloo"), (0, 1, "gloo")])
def test_the_process_group_uses_nccl_only_where_it_exists_and_outlives_an_error(monkeypatch, cuda, nccl, backend):
    calls = []
    for name in "RANK", "WORLD_SIZE":
        monkeypatch.setenv(name, "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: nccl)
    monkeypatch.setattr(torch.distributed, "init_process_group", calls.append)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: calls.append("destroyed"))
    with ranks.process_group():
        pass
    with pytest.raises(RuntimeError), ranks.process_group():
        raise RuntimeError
    assert calls == [backend, "destroyed", backend]


def test_the_log_names_the_tensors_behind_a_spike_and_a_skipped_step(train):
    spiked = train(*mishap("spike", 7), "optimization.max_update=9")
    (line,) = [line for line in spiked.out.splitlines() if "rose most" in line]
    assert line.startswith("Step 7 had a gradient norm of 566,") and "rose most: norm.bias (" in line
    assert "Step 2 was skipped. The norms that rose most: " in train(*mishap("nan", 2)).out
