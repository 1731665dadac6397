"""halfstep-plan, on configs that the tests write."""

import json
import shlex

import pytest
import torch
from hydra import compose, initialize_config_module

import halfstep
import halfstep.conf
from halfstep.integrations.planning import cli

pytestmark = pytest.mark.integration

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 1000,
    "max_position_embeddings": 32768,
}


@pytest.fixture
def run(tmp_path, capsys):
    def run(flags, config=LLAMA, encoding="utf-8"):
        (tmp_path / "config.json").write_text(json.dumps(config), encoding=encoding)
        cli.main([str(tmp_path), *shlex.split(flags)])
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in flags else text

    return run


@pytest.mark.parametrize("flags", ["--memory '24 GiB'", "--memory 24 GiB", "--memory=24 GiB"])
def test_it_says_how_it_read_the_memory_and_ends_with_the_lines_to_paste(run, flags):
    text = run(flags, encoding="utf-16")
    assert "25.8 GB = 24.0 GiB = 25,769,803,776 bytes" in text and "1.0 GB for CUDA's context" in text
    assert [line.split(":")[0].strip() for line in text.splitlines()[-3:]] == ["loop", "use_halfstep", "train.py"]


@pytest.mark.parametrize("flags", ["", "--optimizer muon --accumulation 8", "--optimizer adafactor --checkpointing"])
def test_the_pasted_lines_choose_the_best_row(run, flags):
    flags += " --json --sequence-length 64"
    size = [row for row in run(f"--memory 24g {flags}")["rows"] if not row["host_bytes"]][-1]["device_bytes"]
    answer = run(f"--memory {size}B {flags}")
    options = answer["rows"][answer["best"]]["options"]
    assert options["weights"] == "split4"

    names = {"halfstep": halfstep, "model": torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))}
    exec(answer["paste"]["loop"], names)
    assert {**names["optimizer"].defaults, "gradients": names["optimizer"].gradients}.items() >= options.items()
    keywords = eval(answer["paste"]["use_halfstep"], {"trainer": None, "use_halfstep": lambda *_, **given: given})
    assert keywords == {"dtype": "bf16", **options}
    with initialize_config_module("halfstep.conf", version_base="1.3"):
        config = compose("config", shlex.split(answer["paste"]["train.py"])[2:])
    assert config.optimizer._name == answer["optimizer"] and dict(config.optimizer).items() >= options.items()
    assert config.optimization.update_freq == answer["accumulation"]


def test_attention_grows_with_the_length_and_not_with_its_square(run):
    config = {**LLAMA, "attention_dropout": 0.1}
    short, long = (run(f"--memory 24g --json --sequence-length {n}", config)["rows"][0] for n in (16384, 32768))
    assert long["parts"]["activations"] == pytest.approx(2 * short["parts"]["activations"], rel=0.01)


@pytest.mark.parametrize(
    "flags, layers, needed",
    [
        ("--memory 1.5GB --batch-size 8 --sequence-length 16384", 4, "--batch-size"),
        ("--memory 1.5GB --sequence-length 1024", 16, "--gpus"),
    ],
)
def test_what_it_suggests_does_fit(run, flags, layers, needed):
    config = {**LLAMA, "num_hidden_layers": layers}
    answer = run(f"{flags} --json", config)
    assert answer["best"] is None and answer["paste"] is None
    advice = answer["notes"][-1].removeprefix("It would fit with ").removesuffix(".")
    assert "--checkpointing" in advice and needed in advice
    assert run(f"{flags} {advice} --json", config)["best"] is not None


@pytest.mark.parametrize(
    "config, counted",
    [
        ({**LLAMA, "model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}, True),
        ({"model_type": "gpt2", "n_layer": 2}, True),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "decoder_start_token_id": 0}, True),
        ({"model_type": "bert", "architectures": ["BertForSequenceClassification"], "num_hidden_layers": 2}, True),
        ({"model_type": "resnet", "architectures": ["ResNetForImageClassification"], "depths": [1, 1, 1, 1]}, True),
        ({"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]}, False),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_other_kinds_of_model(run, config, counted):
    answer = run("--memory 24GB --json", config)
    assert answer["activations_counted"] == counted, answer["notes"]
    assert counted or "input_features" in answer["notes"][0]


@pytest.mark.parametrize(
    "flags, config, message",
    [
        ("--memory 24", LLAMA, "with a unit"),
        ("--memory 24GB --set moment=int8", LLAMA, "Did you mean 'moments'"),
        ("--memory 24GB", {"r": 8}, "no model_type"),
        ("--memory 24GB", {"model_type": "newer"}, "does not know the model_type 'newer'"),
        ("--memory 24GB", {**LLAMA, "hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_bad_requests_name_their_cause(run, flags, config, message):
    with pytest.raises(SystemExit, match=message):
        run(flags, config)
