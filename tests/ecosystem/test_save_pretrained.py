"""save_pretrained and in_full_precision give each library's own files, with every bit."""

import copy
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import halfstep
from ecosystem import library_jobs as jobs
from ecosystem import tiny_models as tiny
from ecosystem.trainers import assert_has_low_bits, make_trainer, use
from forking import CONTEXT


def trained(model, **options):
    optimizer = halfstep.AdamW([p for p in halfstep.cast_model(model).parameters() if p.requires_grad], **options)
    for _ in range(2):
        for param in optimizer.param_groups[0]["params"]:
            param.grad = torch.randn_like(param)
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("averaged", [False, True])
def test_in_full_precision_holds_every_bit_and_leaves_no_trace(averaged):
    torch.manual_seed(0)
    model = nn.ModuleDict({"first": nn.Linear(4, 4), "tied": nn.Linear(4, 4), "rnn": nn.GRU(4, 4)})
    model.tied.weight, model.first.bias.requires_grad = model.first.weight, False
    wide = copy.deepcopy(model)
    optimizer = trained(model, ema_decay=0.5)
    params, before = list(model.parameters()), halfstep.full_precision_state_dict(model, optimizer)
    wide.load_state_dict(halfstep.full_precision_state_dict(model, optimizer, averaged))
    with pytest.raises(KeyboardInterrupt), halfstep.in_full_precision(model, optimizer, averaged):
        tiny.assert_same_weights(model.state_dict(), wide.state_dict())
        assert model.tied.weight is model.first.weight and not model.first.bias.requires_grad
        assert torch.equal(model.rnn(torch.ones(2, 4))[0], wide.rnn(torch.ones(2, 4))[0])
        model.first.weight.data.zero_()
        raise KeyboardInterrupt
    assert all(now is then for now, then in zip(model.parameters(), params, strict=True))
    assert model.rnn(torch.ones(2, 4).bfloat16())[0].dtype == torch.bfloat16
    tiny.assert_same_weights(halfstep.full_precision_state_dict(model, optimizer), before)
    assert_has_low_bits(before)


def test_a_model_without_save_pretrained_is_told_what_to_use(tmp_path):
    with pytest.raises(TypeError, match=r"Linear has no save_pretrained.*full_precision_state_dict"):
        halfstep.save_pretrained(nn.Linear(2, 2), None, tmp_path)


def vision_language_model():
    """Its parts have configs of their own, and transformers renames their weights as it saves."""
    from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    parts = CLIPVisionConfig(image_size=4, patch_size=2, **sizes), LlamaConfig(vocab_size=9, **sizes)
    return LlavaForConditionalGeneration(LlavaConfig(vision_config=parts[0], text_config=parts[1]))


def fusing_model(pretrained):
    """Three of its weights, with others between them, become one tensor in the file."""
    from transformers.core_model_loading import Chunk, WeightConverter

    model = tiny.load(pretrained)
    parts = ["self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.o_proj.weight"]
    model._weight_conversions = [WeightConverter("self_attn.fused.weight", parts, [Chunk(dim=0)])]
    return model


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["tied", "experts", "parts", "fused"])
def test_a_transformers_model_gets_the_files_that_it_would_write_in_fp32(kind, pretrained, tmp_path):
    build = {
        "tied": lambda: tiny.load(pretrained),
        "experts": tiny.mixture_of_experts,
        "parts": vision_language_model,
        "fused": lambda: fusing_model(pretrained),
    }[kind]
    model, wide = build(), build()
    optimizer = trained(model, weights="split8")
    wide.load_state_dict(halfstep.full_precision_state_dict(model, optimizer))
    # Each save must also remove the files of the one before.
    for index, size in enumerate(["50GB", 2000, 5000, "50GB"]):
        halfstep.save_pretrained(model, optimizer, tmp_path / "ours", max_shard_size=size)
        wide.save_pretrained(tmp_path / str(index), max_shard_size=size)
        tiny.assert_same_files(tmp_path / "ours", tmp_path / str(index))
    assert len(list((tmp_path / "1").iterdir())) > 5


@pytest.mark.integration
def test_a_model_that_was_loaded_in_bf16_is_loaded_again_in_fp32(tmp_path):
    model = vision_language_model().bfloat16()
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path)
    optimizer = trained(model)
    for options in {}, {"variant": None}:  # with an option that only the library knows, the library writes
        halfstep.save_pretrained(model, optimizer, tmp_path, **options)
        assert "bfloat16" not in (tmp_path / "config.json").read_text()
        loaded = type(model).from_pretrained(tmp_path).state_dict()
        tiny.assert_same_weights(loaded, halfstep.full_precision_state_dict(model, optimizer))
    assert model.config.dtype == model.config.text_config.dtype == torch.bfloat16


@pytest.mark.integration
def test_a_failed_save_leaves_the_earlier_one(pretrained, tmp_path, small_disk):
    model = tiny.load(pretrained)
    model.save_pretrained(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    optimizer = trained(model)
    with small_disk(), pytest.raises(OSError, match="too large"):
        halfstep.save_pretrained(model, optimizer, tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.integration
def test_adapters_are_saved_without_a_copy_of_the_frozen_model(pretrained, tmp_path, monkeypatch):
    from peft import LoraConfig, PeftModel, get_peft_model

    model = get_peft_model(tiny.load(pretrained), LoraConfig(target_modules="all-linear", modules_to_save=["norm"]))
    optimizer = trained(model, ema_decay=0.5)
    model.requires_grad_(False)  # as the Trainer leaves it after loading the best model
    seen, save = {}, model.save_pretrained

    def watched(folder):
        seen.update({name: param.dtype for name, param in model.named_parameters()})
        save(folder)

    monkeypatch.setattr(model, "save_pretrained", watched)
    halfstep.save_pretrained(model, optimizer, tmp_path, averaged=True)
    assert all((dtype == torch.float32) == ("default" in name) for name, dtype in seen.items())
    loaded = PeftModel.from_pretrained(tiny.load(pretrained), tmp_path).state_dict()
    tiny.assert_same_weights(loaded, halfstep.full_precision_state_dict(model, optimizer, averaged=True))


@pytest.mark.integration
def test_a_diffusers_pipeline_is_saved_with_every_bit(tmp_path):
    from diffusers import DDPMPipeline, DDPMScheduler

    pipeline = DDPMPipeline(jobs.unet(), DDPMScheduler())
    optimizer = trained(pipeline.unet)
    halfstep.save_pretrained(pipeline, optimizer, tmp_path)
    loaded = DDPMPipeline.from_pretrained(tmp_path).unet.state_dict()
    tiny.assert_same_weights(loaded, halfstep.full_precision_state_dict(pipeline.unet, optimizer))


def measure_saving(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 11, "num_attention_heads": 8}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=8192, **sizes)).bfloat16()
    model.to_empty(device="cpu")
    for param in model.parameters():
        param.data.fill_(1)
    trainer = use(make_trainer(model, folder), "sgd", dtype="bf16")
    trainer.create_optimizer().prepare()
    peak_bytes = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "peaks.py"))["peak_bytes"]
    added, _ = peak_bytes(trainer.save_model, torch.device("cpu"))
    return added, model.num_parameters(), 4 * max(param.numel() for param in model.parameters())


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_saving_200_million_parameters_adds_little_more_than_one_tensor_to_the_peak(tmp_path):
    with ProcessPoolExecutor(1, CONTEXT) as fresh:  # what earlier tests have left in the heap would count
        added, parameters, largest = fresh.submit(measure_saving, tmp_path).result()
    written = (tmp_path / "model.safetensors").stat().st_size
    (tmp_path / "model.safetensors").unlink()
    print(f"{parameters:,} parameters: {added:,} bytes added; the largest tensor has {largest:,}")
    assert written > 4 * parameters > 8e8
    assert added < 2.5 * largest
