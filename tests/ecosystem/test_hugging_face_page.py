"""docs/hugging-face.md works as written, and its figures are true."""

import pytest
import torch

import halfstep
from ecosystem import library_jobs as jobs
from ecosystem import tiny_models as tiny
from ecosystem.installs import CHECKOUT
from ecosystem.recipes import follow
from ecosystem.trainers import assert_ends_alike


@pytest.fixture
def given(tmp_path, monkeypatch):
    """What the later recipes take from the first."""
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    from halfstep.integrations.hugging_face import use_halfstep

    monkeypatch.chdir(tmp_path)
    imported = {
        thing.__name__: thing for thing in (AutoModelForCausalLM, Trainer, TrainingArguments, use_halfstep, torch)
    }
    return {
        "model_name": str(tiny.save_language_model(tmp_path / "base")),
        "tokenized": tiny.token_samples(),
        **imported,
    }


def assert_tuned(weights, given, lr):
    """Nearly every element has moved, and none by as much as rounding to bf16 would move the norms' gains of 1."""
    moved = torch.cat(
        [(weights[name] - old).flatten() for name, old in tiny.load(given["model_name"]).state_dict().items()]
    )
    assert lr / 2 < moved.abs().max() < 30 * lr
    gains = weights["model.norm.weight"]
    assert (gains != 1).float().mean() > 0.8 and (gains.bfloat16() == 1).all()


@pytest.mark.integration
def test_the_trainer_recipe(given, capsys):
    trainer = follow("Fine-tuning with Hugging Face", **given)["trainer"]
    assert "halfstep: Trainer trains with AdamW in 7." in capsys.readouterr().err
    assert trainer.optimizer.optimizer.backend in ("cpu", "cuda")
    assert_tuned(tiny.load("tuned").state_dict(), given, 5e-5)


@pytest.mark.integration
def test_the_trl_recipe(given):
    from datasets import Dataset

    trainer = follow("TRL", texts=Dataset.from_dict({"text": [tiny.TEXT] * 8}), **given)["trainer"]
    assert isinstance(trainer.optimizer.optimizer, halfstep.AdamW)
    assert_tuned(tiny.load("sft").state_dict(), given, 2e-5)


@pytest.mark.integration
def test_the_qlora_recipe(given):
    from safetensors.torch import load_file

    trainer = follow("LoRA and QLoRA", **given)["trainer"]
    assert torch.uint8 in {param.dtype for param in trainer.model.parameters()}
    assert trainer.optimizer.optimizer.bytes_per_param() == 9
    for name, saved in load_file("adapters/adapter_model.safetensors").items():
        param = trainer.model.get_parameter(name.replace(".weight", ".default.weight"))
        assert saved.any() and torch.equal(saved, trainer.optimizer.optimizer.full_precision(param).cpu())


@pytest.mark.integration
def test_the_diffusers_recipe(given):
    from diffusers import DDPMScheduler

    unet, loader = jobs.unet(), torch.utils.data.DataLoader(torch.randn(8, 3, 8, 8), batch_size=2)
    fused = follow("Accelerate and diffusers", unet=unet, scheduler=DDPMScheduler(), loader=loader, **given)["fused"]
    assert fused.backend == "cpu" and fused.state[unet.conv_in.weight]["step"] == 2 and fused.last_step.grad_norm > 0
    saved = type(unet).from_pretrained("unet").state_dict()
    tiny.assert_same_weights(saved, halfstep.full_precision_state_dict(unet, fused, averaged=True))
    # Two steps of 1e-4. While the average warms up, it takes all of the first and 9/11 of the second.
    assert 1.7e-4 < (saved["conv_in.weight"] - jobs.unet().conv_in.weight).abs().max() < 1.9e-4


@pytest.mark.integration
def test_in_fp32_a_unet_ends_where_it_does_with_stock_adamw():
    from accelerate import Accelerator

    ends, start = [], jobs.unet().state_dict()
    for cls in halfstep.AdamW, torch.optim.AdamW:
        accelerator, unet = Accelerator(cpu=True, gradient_accumulation_steps=2), jobs.unet()
        unet, optimizer = accelerator.prepare(unet, cls(unet.parameters(), lr=3e-3, eps=1e-4))
        for images in torch.randn(6, 2, 3, 8, 8):
            with accelerator.accumulate(unet):
                accelerator.backward((unet(images, 5).sample - images).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        ends.append(unet.state_dict())
    assert_ends_alike(*ends, start)


@pytest.mark.parametrize(
    ("moments", "rank", "claim"),
    [("bf16", 16, "takes {} bytes for each"), ("int8", 32, '`moments="int8"` takes {}.'), ("int8", 16, "it takes {},")],
)
def test_the_memory_of_adapters(moments, rank, claim):
    page = " ".join((CHECKOUT / "docs" / "hugging-face.md").read_text(encoding="utf-8").split())
    adapter = torch.nn.Sequential(*(torch.nn.Linear(*sizes, bias=False) for sizes in [(1024, rank), (rank, 1024)]))
    optimizer = halfstep.AdamW(halfstep.cast_model(adapter).parameters(), moments=moments, weights="split8")
    assert claim.format(f"{optimizer.bytes_per_param():.1f}") in page
