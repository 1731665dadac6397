"""halfstep-plan, on configs that the tests write."""

import json
import shlex

import pytest
import torch

import halfstep
from ecosystem.tiny_models import token_samples
from ecosystem.trainers import on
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
    assert "this machine's" in text and text.splitlines()[-1].startswith("  use_halfstep(")


@pytest.mark.parametrize("flags", ["", "--optimizer muon --accumulation 8", "--optimizer adafactor --checkpointing"])
def test_the_pasted_lines_set_up_the_planned_job(run, flags, tmp_path, monkeypatch):
    import transformers

    from halfstep.integrations.hugging_face import use_halfstep

    config = {**LLAMA, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    flags += " --json --sequence-length 8 --batch-size 3 --freeze '*embed_tokens' --host-memory 1B"
    rows = [row for row in run(f"--memory 24g {flags}", config)["rows"] if not row["host_bytes"]]
    # Without a mode, eight batches would be summed in fp32, and that row would be larger than planned.
    wanted = rows[1] if "--accumulation" in flags else min(rows, key=lambda row: row["device_bytes"])
    answer = run(f"--memory {wanted['device_bytes']}B {flags}", config)
    options = {"gradients": "native", **answer["rows"][answer["best"]]["options"]}
    assert answer["paste"].keys() == {"loop", "use_halfstep"}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.nn.Module, "cuda", lambda model: model)
    for place, lines in answer["paste"].items():
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(config))
        names = {"halfstep": halfstep, "model": model, "use_halfstep": use_halfstep}
        names.update(Trainer=transformers.Trainer, TrainingArguments=transformers.TrainingArguments)
        exec(lines, names | {"dataset": token_samples(3)}, names)
        if place == "use_halfstep":
            trainer = names["trainer"]
            trainer.add_callback(on("on_train_begin", lambda _, trainer=trainer: check(trainer.optimizer.optimizer)))
            trainer.train()
            assert (trainer.args.gradient_accumulation_steps, trainer.args.train_batch_size) == (
                answer["accumulation"],
                3,
            )
        else:

            def check(optimizer):
                assert type(optimizer).__name__.lower() == answer["optimizer"]
                assert {**optimizer.defaults, "gradients": optimizer.gradients}.items() >= options.items()

            check(names["optimizer"])
        assert sum(param.numel() for param in model.parameters() if param.requires_grad) == answer["trained_parameters"]
        assert answer["trained_parameters"] == answer["parameters"] - 1000 * 256
        assert model.dtype == torch.bfloat16 and model.is_gradient_checkpointing == answer["checkpointing"]


def test_llama_3_8b_is_streamed_in_12_gb_with_32_on_the_host(run):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    config = {**LLAMA, **sizes, "num_attention_heads": 32, "num_key_value_heads": 8}
    answer = run("--memory 12GB --host-memory 32GB --checkpointing --json", config)
    best = answer["rows"][answer["best"]]
    assert best["stream_weights"] and best["parts"]["logits"] == pytest.approx(12 * 2048 * 128256, rel=0.01)
    assert all("halfstep.stream_weights(" in lines for lines in answer["paste"].values())


def test_it_names_the_largest_part_even_if_nothing_fits_and_its_advice_helps(run):
    config = {**LLAMA, "hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 150_000}
    flags = "--memory 8GB --sequence-length 8192"
    text = run(flags, config)
    assert "Nothing fits" in text and "logits 14.7 GB" in text and "plan with --loss chunked" in text
    assert "SFTTrainer" in run(f"{flags} --loss chunked", config)


def test_images_are_counted_and_audio_is_said_not_to_be(run):
    text = {"hidden_size": 64, "num_hidden_layers": 1, "num_key_value_heads": 32, "vocab_size": 512}
    vision = {"hidden_size": 128, "intermediate_size": 4096, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"], "text_config": text}
    config["vision_config"] = {**vision, "image_size": 896, "patch_size": 14}
    answer = run("--memory 24GB --sequence-length 16 --json", config)
    assert answer["rows"][0]["parts"]["activations"] > 2 * 64**2 * 4096 * 2
    assert "one image of 896 x 896" in answer["notes"][0]

    config = {"model_type": "qwen2_audio", "architectures": ["Qwen2AudioForConditionalGeneration"]}
    config |= {"text_config": text, "audio_config": {"encoder_layers": 1}}
    assert "audio inputs are not counted" in run("--memory 24GB --json", config)["notes"][0]


def test_a_config_cannot_name_code_to_run(run):
    code = {"auto_map": {"AutoModelForCausalLM": "house.Model"}, "attn_implementation": "house/attention"}
    assert run("--memory 24GB --json", {**LLAMA, **code})["activations_counted"]
    assert run("--memory 24GB --json", {**LLAMA, "architectures": ["pipeline"]})["model"] == "LlamaForCausalLM"
    with pytest.raises(SystemExit, match="code of its own, which halfstep-plan never runs"):
        run("--memory 24GB", {**LLAMA, **code, "architectures": ["HouseModel"]})


def test_it_tells_its_version(capsys):
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"halfstep {halfstep.__version__}\n"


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
    flags += " --host-memory 600MB"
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
        ("--memory 24GB", {**LLAMA, "max_position_embeddings": -5}, "max_position_embeddings is -5"),
        ("--memory 24GB", [LLAMA], "not a JSON object"),
        ("--memory 24GB", {**LLAMA, "architectures": 7}, "Cannot build"),
        ("--memory 24GB", {**LLAMA, "num_hidden_layers": 10**6}, "num_hidden_layers is over 256"),
        ("--memory 24GB", {"model_type": "llava", "text_config": {"n_layer": 10**9}}, "n_layer is over 256"),
        ("--memory 24GB", {**LLAMA, "num_labels": 10**9}, "num_labels is over"),
        ("--memory 24GB", {**LLAMA, "hidden_size": 10**30}, "hidden_size is over"),
        ("--memory 24GB", {**LLAMA, "hidden_size": 2**20, "intermediate_size": 2**24}, "parameters, the most"),
        ("--memory 24GB --freeze '*embedding'", LLAMA, "names no parameter"),
        ("--memory 24GB --freeze '*'", LLAMA, "no parameter to train"),
        ("--memory 24GB --loss chunked", {"model_type": "vit", "architectures": ["ViTModel"]}, "causal language"),
    ],
)
def test_bad_requests_name_their_cause(run, flags, config, message):
    with pytest.raises(SystemExit, match=message) as refusal:
        run(flags, config)
    assert "\n" not in str(refusal.value)
