"""A language model small enough to train in a test, saved as a pretrained one is."""

import json

import torch

TEXT = "The half step takes the quiet gradient to the purple moment. "


def save_language_model(folder, width=64, dropout=0.1):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    alphabet = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>").save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(alphabet),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=dropout,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def token_samples(count=16):
    tokens = torch.randint(1, 40, (count, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


def assert_same_weights(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def mixture_of_experts():
    """transformers keeps its experts stacked, and saves them one by one under other names."""
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_local_experts": 3}
    return MixtralForCausalLM(MixtralConfig(vocab_size=40, num_attention_heads=2, num_key_value_heads=2, **sizes))


def contents_of(folder):
    """The tensors and the JSON files. An index must name exactly the tensors of the files, and where each is."""
    from safetensors.torch import load_file

    files = {file.name: load_file(file) for file in folder.glob("*.safetensors")}
    settings = {file.name: json.loads(file.read_bytes()) for file in folder.glob("*.json")}
    if index := settings.get("model.safetensors.index.json"):
        assert index.pop("weight_map") == {key: name for name, tensors in files.items() for key in tensors}
    else:
        assert list(files) == ["model.safetensors"]
    assert len(files) + len(settings) == len([file for file in folder.iterdir() if file.name != "training_args.bin"])
    return {key: value for tensors in files.values() for key, value in tensors.items()}, settings


def assert_same_files(actual, expected):
    (weights, settings), (wanted_weights, wanted_settings) = contents_of(actual), contents_of(expected)
    assert_same_weights(weights, wanted_weights)
    assert settings == wanted_settings
