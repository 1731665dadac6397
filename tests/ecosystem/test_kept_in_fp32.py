"""A cast leaves in fp32 what the model's own from_pretrained does, and small frozen vectors."""

import copy

import pytest
import torch
from torch import nn

import halfstep
from ecosystem import tiny_models as tiny
from ecosystem.test_use_halfstep_defaults import routed_model
from ecosystem.trainers import full_weights, make_trainer, use


def in_fp32(model):
    return {name for name, param in model.named_parameters() if param.dtype == torch.float32}


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequencies = nn.Parameter(10000 ** -torch.linspace(0.01, 1, 8), requires_grad=False)
        self.table = nn.Parameter(torch.randn(4, 8), requires_grad=False)
        self.frozen = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.RMSNorm(8), nn.Linear(8, 1))
        self.frozen.requires_grad_(False)
        self.head = nn.Linear(1, 1)

    def forward(self, positions):
        return self.head(self.frozen((positions[:, None] * self.frequencies).sin() + self.table[0]))


def test_frozen_frequencies_stay_in_fp32_and_the_layers_after_them_still_run():
    torch.manual_seed(0)
    model = Positions()
    positions = torch.arange(4096.0)
    expected = model(positions)
    halfstep.cast_model(model)
    assert in_fp32(model) == {"frequencies"}
    torch.testing.assert_close(model(positions).float(), expected, rtol=0, atol=0.02)


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    return T5ForConditionalGeneration(T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2))


@pytest.mark.integration
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["Glm4Moe", "DeepseekV2", "Ernie4_5_Moe", "T5"])
def test_a_cast_keeps_what_transformers_keeps(kind, dtype, tmp_path):
    model = t5() if kind == "T5" else routed_model(kind)
    model.save_pretrained(tmp_path)
    expected = in_fp32(type(model).from_pretrained(tmp_path, dtype=dtype))
    assert expected or (kind, dtype) == ("T5", torch.bfloat16)
    state = torch.get_rng_state()
    assert in_fp32(halfstep.cast_model(copy.deepcopy(model), dtype)) == expected
    assert torch.equal(torch.get_rng_state(), state)
    frozen_in_a_wrapper = nn.Sequential(model.requires_grad_(False))
    assert in_fp32(halfstep.cast_model(frozen_in_a_wrapper, dtype)[0]) == expected


@pytest.mark.integration
def test_a_cast_keeps_what_diffusers_keeps(tmp_path, monkeypatch):
    from diffusers import UNet1DModel

    monkeypatch.setattr(UNet1DModel, "_keep_in_fp32_modules", ["conv_1", "time_proj", "blocks"])
    UNet1DModel(block_out_channels=(32, 32, 32)).save_pretrained(tmp_path)
    expected = in_fp32(UNet1DModel.from_pretrained(tmp_path, torch_dtype=torch.bfloat16))
    assert in_fp32(halfstep.cast_model(UNet1DModel.from_pretrained(tmp_path))) == expected != set()


@pytest.mark.integration
def test_a_pinned_layer_stays_in_fp32_under_its_adapter():
    from peft import LoraConfig, get_peft_model

    model = halfstep.cast_model(get_peft_model(t5(), LoraConfig(target_modules=["wo", "q"])), "fp16")
    assert all(".wo." in name for name in in_fp32(model))
    assert any(name.endswith(".wo.base_layer.weight") for name in in_fp32(model))


@pytest.mark.integration
def test_use_halfstep_changes_no_logit_of_a_model_with_fp32_routers_and_trains_it(tmp_path):
    routed_model("Glm4Moe").save_pretrained(tmp_path)
    model = type(routed_model("Glm4Moe")).from_pretrained(tmp_path, dtype=torch.bfloat16)
    tokens = torch.randint(40, (4, 8))
    expected = model(tokens).logits
    router = model.model.layers[0].mlp.gate.weight.detach().clone()
    trainer = use(make_trainer(model, tmp_path, save_strategy="no"), dtype="bf16")
    assert torch.equal(model(tokens).logits, expected)
    trainer.train()
    trainer.save_model()
    saved = tiny.load(tmp_path).model.layers[0].mlp.gate.weight
    assert torch.equal(saved, model.model.layers[0].mlp.gate.weight) and not torch.equal(saved, router)


@pytest.mark.integration
def test_a_frozen_copy_of_the_trained_model_gets_its_dtypes(tmp_path):
    model = Positions()
    model.gain = nn.Parameter(torch.ones(8))
    trainer = make_trainer(model, tmp_path)
    trainer.ref_model = copy.deepcopy(model).requires_grad_(False)
    use(trainer, dtype="bf16")
    assert in_fp32(trainer.ref_model) == in_fp32(model) == {"frequencies"}


@pytest.mark.integration
@pytest.mark.parametrize("weights", ["split16", "split8"])
def test_a_router_that_a_checkpoint_has_in_16_bits_resumes_with_its_low_bits(weights, tmp_path):
    first = use(make_trainer(routed_model("Glm4Moe").bfloat16(), tmp_path, max_steps=2), weights=weights)
    first.train()
    second = use(make_trainer(routed_model("Glm4Moe"), tmp_path, max_steps=2), dtype="bf16", weights=weights)
    second.train(resume_from_checkpoint=True)  # the schedule has ended, so nothing moves
    assert in_fp32(second.model) == {"model.layers.0.mlp.gate.weight"}
    tiny.assert_same_weights(full_weights(second), full_weights(first))
