"""Everything in examples/ runs as its docstring says."""

import json
import re
import runpy
import signal
import subprocess
import sys

import pytest
import torch
from hydra.core.config_store import ConfigStore

import halfstep
import halfstep.conf
from ecosystem import tiny_models
from ecosystem.installs import EXAMPLES, TINY, clean_copy, run
from halfstep.optimizers import OPTIMIZERS
from reference import noise, params_of, take_steps

TRAIN = (sys.executable, "-c", "from halfstep.training.cli import main; main()")
MODEL = "distilbert/distilgpt2"
MAY_DOWNLOAD = {"HF_HUB_OFFLINE": "0"}


@pytest.fixture
def rmsprop(monkeypatch):
    """The class, registered for the length of the test."""
    store = ConfigStore.instance()
    monkeypatch.setattr(OPTIMIZERS, "_entries", dict(OPTIMIZERS._entries))
    monkeypatch.setitem(store.repo, "optimizer", dict(store.repo["optimizer"]))
    return runpy.run_path(str(EXAMPLES / "rmsprop" / "halfstep_rmsprop.py"))["RMSprop"]


def test_the_rmsprop_project_is_under_80_lines():
    files = [file for file in (EXAMPLES / "rmsprop").iterdir() if file.is_file()]
    assert 0 < sum(len(file.read_text().splitlines()) for file in files) < 80


def test_rmsprop_keeps_the_contract(rmsprop, backend):
    halfstep.check_optimizer("rmsprop", backend.device, backend=backend.option, weight_decay=0.1)


def test_rmsprop_takes_over_from_torchs_and_matches_it(rmsprop, backend):
    theirs = torch.optim.RMSprop([noise(300, 0).requires_grad_()], lr=0.1, alpha=0.8, eps=0.01, weight_decay=0.3)
    take_steps(theirs, (1,))
    ours = rmsprop(list(map(backend.param, params_of(theirs))), backend=backend.option)
    ours.load_state_dict(theirs.state_dict())
    for optimizer in ours, theirs:
        take_steps(optimizer, (2, 3, 4))
    assert ours.backend == backend.name
    torch.testing.assert_close(params_of(ours)[0].cpu(), params_of(theirs)[0], rtol=0, atol=1e-6)


@pytest.mark.integration
def test_rmsprop_installs_and_trains_on_the_kernels(tmp_path):
    project, site = clean_copy(EXAMPLES / "rmsprop", tmp_path / "project"), tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, project, cwd=tmp_path)
    settings = ["optimizer=rmsprop", "optimizer.moments=int8", "hydra.run.dir=run"]
    run(*TRAIN, *settings, *TINY, cwd=tmp_path, PYTHONPATH=site)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["backend"] in ("cpu", "cuda")
    assert summary["bytes_per_param"] < 9.5  # 4 for the weight, 4 for its gradient, and one byte for its moment
    assert summary["valid_loss"] < 5  # guessing gives 5.55


def test_the_plain_loop_learns_and_resumes_exactly(tmp_path, monkeypatch, capsys):
    def train(steps, name):
        monkeypatch.setattr(sys, "argv", ["plain_loop.py", f"--steps={steps}", f"--checkpoint={tmp_path / name}"])
        runpy.run_path(str(EXAMPLES / "plain_loop.py"), run_name="__main__")
        return capsys.readouterr().out

    output = train(60, "unbroken.pt")
    assert output.startswith(("cpu backend", "cuda backend"))
    assert float(re.search(r"step 60: loss ([\d.]+)", output)[1]) < 0.3  # guessing gives 1.39
    train(55, "resumed.pt")
    assert "step 50" not in train(60, "resumed.pt")
    unbroken, resumed = (torch.load(tmp_path / name)["model"] for name in ("unbroken.pt", "resumed.pt"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.integration
def test_a_hugging_face_model_is_fine_tuned_and_exported(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    line = "The half step takes the quiet gradient to the purple moment.\n"
    (tmp_path / "my text.txt").write_text(line * 40, encoding="utf-8-sig", newline="\r\n")
    example = EXAMPLES / "causal_lm.py"
    task = [f"common.user_dir={example}", "task=causal_lm", f"task.model={MODEL}", "task.data=my text.txt"]
    sizes = ["task.context=26", "dataset.batch_size=2", "optimization.max_update=4", "lr_scheduler=constant"]
    formats = ["precision=bf16", "optimizer.moments=int8", "optimization.lr=2e-4"]
    run(*TRAIN, *task, *sizes, *formats, "hydra.run.dir=run", cwd=tmp_path, **MAY_DOWNLOAD)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["backend"] in ("cpu", "cuda")
    assert summary["bytes_per_param"] < 8.2

    run(sys.executable, example, "run", "tuned", cwd=tmp_path)
    tokens = AutoTokenizer.from_pretrained(tmp_path / "tuned")(line, return_tensors="pt")["input_ids"]
    before, after = (AutoModelForCausalLM.from_pretrained(name) for name in (MODEL, tmp_path / "tuned"))
    with torch.no_grad():
        assert after(tokens, labels=tokens).loss < before(tokens, labels=tokens).loss / 2
    weight = after.get_output_embeddings().weight
    assert weight is after.get_input_embeddings().weight
    assert not torch.equal(weight, weight.bfloat16().float()), "the low bits were lost"
    for large in *tmp_path.glob("run/*.pt"), *tmp_path.glob("tuned/*.safetensors"):
        large.unlink()


@pytest.mark.integration
def test_the_hugging_face_task_refuses_what_cannot_work(tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    (tmp_path / "empty").mkdir()
    task = [f"common.user_dir={EXAMPLES / 'causal_lm.py'}", "task=causal_lm", "task.data=short.txt"]
    swept = [f"task.model={MODEL},./empty", "task.context=8,2000"]
    output = run(*TRAIN, "-m", *task, *swept, cwd=tmp_path, code=1, **MAY_DOWNLOAD)
    assert "task.data has 4 tokens, and task.context=8 needs 16" in output
    assert "task.context must be from 2 to 1024 tokens" in output
    assert "Cannot load task.model './empty'" in output
    assert "Traceback" not in output


# Runs a script, and kills the process while the second checkpoint is half written.
KILLED = """
import os, runpy, signal, sys, torch
save = torch.save
def save_or_die(thing, path, **options):
    save(thing, path, **options)
    if str(path).endswith("checkpoint-6/optimizer.pt"):
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = save_or_die
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.integration
def test_the_trainer_example_is_killed_and_resumes_bit_for_bit(tmp_path, monkeypatch, capsys):
    from transformers import AutoTokenizer

    base, example = tiny_models.save_language_model(tmp_path / "base", width=256), EXAMPLES / "hf_trainer.py"
    (tmp_path / "book.txt").write_text(tiny_models.TEXT * 20)
    settings = [f"--model={base}", "--steps=8", "--save-every=3", "--batch-size=2", "--context=16", "--lr=1e-3"]
    monkeypatch.chdir(tmp_path)

    def train(output):
        monkeypatch.setattr(sys, "argv", [example.name, "book.txt", output, *settings])
        runpy.run_path(str(example), run_name="__main__")
        return tiny_models.load(output)

    unbroken = train("unbroken")
    backend, size = re.search(r"(\w+) backend, ([\d.]+) bytes a parameter", capsys.readouterr().out).groups()
    assert backend in ("cpu", "cuda") and float(size) <= 5.1

    killed = subprocess.run([sys.executable, "-c", KILLED, example, "book.txt", "resumed", *settings], check=False)
    assert killed.returncode == -signal.SIGKILL
    first = tmp_path / "resumed" / "checkpoint-3" / "complete"
    written = first.stat().st_mtime_ns
    tiny_models.assert_same_weights(train("resumed").state_dict(), unbroken.state_dict())
    assert first.stat().st_mtime_ns == written, "the run began again"

    tokens = torch.tensor([AutoTokenizer.from_pretrained("resumed")(tiny_models.TEXT)["input_ids"][:16]])
    assert unbroken(tokens, labels=tokens).loss < 0.8 * tiny_models.load(base)(tokens, labels=tokens).loss
    assert not torch.equal(unbroken.lm_head.weight, unbroken.lm_head.weight.bfloat16().float())
