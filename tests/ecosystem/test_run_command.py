"""halfstep-run gives halfstep to the Trainers of a program that knows nothing of it."""

import inspect
import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

import halfstep
from ecosystem import tiny_models as tiny
from ecosystem.installs import run
from ecosystem.recipes import recipe
from ecosystem.trainers import assert_has_low_bits
from halfstep import run as command

PROGRAM = """
import sys

from transformers import Trainer

from ecosystem import tiny_models as tiny
from ecosystem.trainers import make_trainer


class Own(Trainer):
    def train(self):
        print("own train", sys.argv[1:])
        return super().train()


trainer = make_trainer(tiny.load("base"), "out", cls=Own, max_steps=2)
trainer.train()
print("moments", [group["moments"] for group in trainer.optimizer.param_groups])
"""


@pytest.fixture(autouse=True)
def as_a_new_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "argv", "path", "meta_path":
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    if module := sys.modules.get("transformers.trainer"):
        monkeypatch.setattr(module.Trainer, "train", module.Trainer.train)


@pytest.fixture
def base(monkeypatch):
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTuner
    from transformers import PreTrainedModel, Trainer

    from halfstep.integrations.hugging_face import launching

    monkeypatch.setattr(Trainer, "train", Trainer.train)
    monkeypatch.setattr(PreTrainedModel, "save_pretrained", PreTrainedModel.save_pretrained)
    monkeypatch.setattr(PeftModel, "save_pretrained", PeftModel.save_pretrained)
    monkeypatch.setattr(BaseTuner, "merge_and_unload", BaseTuner.merge_and_unload)
    launching._keep_low_bits_in_own_saving.cache_clear()
    return tiny.load(tiny.save_language_model("base")).state_dict()


def refusal(*arguments):
    with pytest.raises(SystemExit) as ending:
        command.main(arguments)
    line = ending.value.code
    assert line.startswith("halfstep-run: ") and "\n" not in line and len(line) < 700
    return line


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        command.main(["--version"])
    assert capsys.readouterr().out == f"halfstep {halfstep.__version__}\n"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("moments", "takes a key and its value"),
        ("momnets=int8", "Did you mean 'moments'"),
        ("moments=int9", "Unknown moments"),
        ("dtype=bfloat", "Unknown dtype"),
        ("dtype=[1]", "Unknown dtype"),
        ("optimizer={}", "Unknown optimizer"),
        ("optimizer=adamx", "Unknown optimizer"),
        ("ema_decay=high", "must be a number"),
        ("ema_decay=" + "9" * 400, "too long"),
        ("groups={'*': {lr: 0x" + "f" * 400 + "}}", "too long"),
        ("groups={'*': {1: 2}}", "not all names"),
        ("groups=" + "[" * 900, "cannot read"),
        ("groups=" + "[" * 10**5, "too long"),
        ("groups={*.bias: {lr: 1}}", "cannot read"),
        ("groups=[&a [1], *a]", "cannot read"),
        ("moments=!!bool x", "cannot read"),
        ("seed=2024-13-45", "cannot read"),
        ("moments=" + "x" * 1500, "Unknown moments"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_setting_ends_in_one_line_before_the_program_starts(setting, message):
    Path("train.py").write_text("raise AssertionError")
    assert message in refusal("--set", setting, "train.py")


@pytest.mark.integration
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give the script"),
        (["-m"], "Give the script"),
        (["--set"], "expected one argument"),
        (["--sett", "train.py"], "unrecognized arguments"),
        (["--set", "dtype=bf16", "moments=int8", "train.py"], "its own --set"),
        (["missing.py"], "No such file"),
        (["."], "Cannot read the script"),
        (["sft.yaml"], "is a config file"),
        (["damaged.py"], "not a Python script"),
        (["deep.py"], "not a Python script"),
        (["-m", "missing"], "no module 'missing'"),
        (["-m", "missing.train"], "No module named 'missing'"),
        (["-m", "logging"], "no module 'logging' to run"),
        (["-m", "math"], "no module 'math' to run"),
        (["-m", ".train"], "Cannot run the module"),
        (["empty.py"], "No transformers Trainer trained"),
        (["exits.py"], "No transformers Trainer trained"),
    ],
)
def test_a_program_that_cannot_train_ends_in_one_line(arguments, message):
    for name, text in {"damaged": "\0\1", "deep": "[" * 10**4, "empty": "", "exits": "raise SystemExit(0)"}.items():
        Path(f"{name}.py").write_text(text)
    assert message in refusal(*arguments)


@pytest.mark.integration
def test_it_knows_every_argument_of_use_halfstep():
    from halfstep.integrations.hugging_face import use_halfstep

    assert set(command.OWN_KEYS) == inspect.signature(use_halfstep).parameters.keys() - {"trainer", "options"}


@pytest.mark.integration
def test_a_script_trains_with_the_settings_and_its_own_save_has_every_bit(base, capsys):
    Path("train.py").write_text(PROGRAM + "trainer.train()\ntrainer.model.save_pretrained('saved')\n")
    settings = ["--set", "dtype=bf16", "--set=keep_fp32=*norm", "--set", "groups={'*.mlp': {moments: bf16, lr: 1e-4}}"]
    command.main([*settings, "train.py", "--set", "-m", "--", "x"])
    printed = capsys.readouterr()
    assert printed.out.count("own train ['--set', '-m', '--', 'x']") == 2
    assert "moments ['fp32', 'bf16', 'fp32']" in printed.out
    assert printed.err.count("halfstep: Own trains with AdamW in 12.3 bytes a parameter.") == 2
    assert tiny.load("out/checkpoint-2").dtype == torch.bfloat16
    saved = tiny.load("saved").lm_head.state_dict()
    assert_has_low_bits(saved)
    assert 0 < (saved["weight"] - base["lm_head.weight"]).abs().max() < 2e-4


@pytest.mark.integration
def test_a_programs_adapters_are_saved_and_merged_with_every_bit(base):
    from safetensors.torch import load_file

    adapted = "peft.get_peft_model(tiny.load('base'), peft.LoraConfig(r=2, target_modules=['lm_head']))"
    ending = "trainer.model.save_pretrained('adapters')\ntrainer.model.merge_and_unload().save_pretrained('merged')\n"
    Path("train.py").write_text("import peft" + PROGRAM.replace('tiny.load("base")', adapted) + ending)
    command.main(["--set", "dtype=bf16", "train.py"])
    adapters = load_file("adapters/adapter_model.safetensors")
    down, up = (adapters[f"base_model.model.lm_head.lora_{letter}.weight"] for letter in "AB")
    assert_has_low_bits({"down": down, "up": up})
    merged = tiny.load("merged").lm_head.weight
    torch.testing.assert_close(merged, base["lm_head.weight"] + 4 * up @ down, rtol=0, atol=1e-8)


@pytest.mark.integration
def test_a_program_keeps_its_exit_code(base):
    Path("train.py").write_text(PROGRAM + "sys.exit(3)\n")
    with pytest.raises(SystemExit, match=r"^3$"):
        command.main(["train.py"])


@pytest.mark.integration
def test_what_use_halfstep_refuses_ends_in_one_line(base):
    Path("train.py").write_text(PROGRAM)
    assert "names no parameter" in refusal("--set", "dtype=bf16", "--set", "keep_fp32=*.router", "train.py")


@pytest.mark.integration
def test_a_program_that_calls_use_halfstep_itself_is_refused(base):
    Path("train.py").write_text("from ecosystem.trainers import use\n" + PROGRAM.replace("trainer.t", "use(trainer).t"))
    assert "calls use_halfstep itself" in refusal("--set", "moments=int8", "train.py")


@pytest.mark.integration
def test_trls_sft_script_with_a_config_file(base, tmp_path):
    Path("texts").mkdir()
    Path("texts/train.jsonl").write_text("\n".join(json.dumps({"text": word}) for word in tiny.TEXT.split()))
    lines = ["model_name_or_path: base", "dataset_name: texts", "output_dir: tuned", "learning_rate: 1.0e-5"]
    lines += ["max_steps: 2", "bf16: false", "use_cpu: true", "report_to: none"]
    Path("sft.yaml").write_text("\n".join(lines))
    _, *arguments = shlex.split(recipe("Without writing Python"))
    environment = {"PYTHONPATH": Path(halfstep.__file__).parents[1], "HF_HOME": tmp_path / "cache"}
    output = run(sys.executable, "-m", "halfstep.run", *arguments, cwd=tmp_path, **environment)
    assert re.search(r"halfstep: SFTTrainer trains with AdamW in 7\.\d bytes a parameter\.\n", output)
    moved = tiny.load("tuned").model.norm.weight - base["model.norm.weight"]
    assert 1e-5 < moved.abs().max() < 1e-4  # far less than bf16 could hold


@pytest.mark.integration
@pytest.mark.parametrize("line", [recipe("LLaMA-Factory"), recipe("ms-swift")], ids=["LLaMA-Factory", "ms-swift"])
def test_the_command_for_a_framework_starts_its_module(line, base, capsys):
    """Both need older libraries than the tests have, so a program of the same name stands in."""
    words = shlex.split(line.replace("\\\n", ""))
    arguments = words[words.index("--set") :]
    module, *given = arguments[arguments.index("-m") + 1 :]
    file = Path(*module.split(".")).with_suffix(".py")
    file.parent.mkdir(parents=True)
    file.write_text(PROGRAM)
    command.main(arguments)
    printed = capsys.readouterr().out
    assert f"own train {given}" in printed and "moments ['int8', 'int8']" in printed
