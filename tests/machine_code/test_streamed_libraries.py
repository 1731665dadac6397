"""transformers, TRL, PEFT and diffusers with streamed weights, on the virtual GPU."""

import pytest
import torch
import torch.distributed as dist

import halfstep
import virtual_gpu
from ecosystem import tiny_models as tiny
from ecosystem.trainers import THREE_BYTES, assert_has_low_bits, full_weights, logged, make_trainer, use
from halfstep.integrations.streaming import is_streamed
from halfstep.training.checkpoint import export

pytestmark = [pytest.mark.virtual_gpu, pytest.mark.usefixtures("virtual_gpus", "one_gpu")]


@pytest.fixture
def one_gpu(monkeypatch):
    """With two in sight, the Trainer would use DataParallel."""
    pytest.importorskip("trl")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def pretrained(tmp_path):
    return tiny.save_language_model(tmp_path / "pretrained", dropout=0.0)


def on_host(weights):
    return {name: value.cpu() for name, value in weights.items()}


def test_a_trl_job_trains_resumes_and_saves_what_from_pretrained_loads(pretrained, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    def job(folder):
        model = halfstep.stream_weights(halfstep.cast_model(tiny.load(pretrained)))
        quiet = {"report_to": [], "disable_tqdm": True, "logging_steps": 1}
        arguments = SFTConfig(folder, max_steps=4, save_steps=2, learning_rate=1e-2, max_length=16, **quiet)
        with virtual_gpu.counting() as counts:
            trainer = SFTTrainer(model, arguments, train_dataset=Dataset.from_dict({"text": [tiny.TEXT] * 16}))
        assert counts.to_device < 1000
        return use(trainer, dtype="bf16", stream_weights=True, **THREE_BYTES)

    first, second = job(tmp_path / "first"), job(tmp_path / "second")
    with virtual_gpu.counting() as counts:
        first.train()
    second.train(resume_from_checkpoint=str(tmp_path / "first/checkpoint-2"))
    losses, trained = logged(first, "loss"), on_host(full_weights(first))
    assert losses[-1] < losses[0] - 0.5 and counts.races == 0
    assert_has_low_bits(trained)
    tiny.assert_same_weights(on_host(full_weights(second)), trained)

    first.save_model(tmp_path / "saved")
    halfstep.save_pretrained(first.model, first.optimizer, tmp_path / "ours")
    export.main([str(tmp_path / "first/checkpoint-4"), str(tmp_path / "exported")])
    for folder in "saved", "ours", "exported":
        tiny.assert_same_weights(tiny.load(tmp_path / folder).state_dict(), trained)
    first.model.save_pretrained(tmp_path / "stock")
    tiny.assert_same_weights(tiny.load(tmp_path / "stock").state_dict(), first.model.state_dict())


def test_use_halfstep_streams_a_model_that_the_trainer_has_placed_and_trains_as_without(pretrained, tmp_path):
    settings = {"use_cpu": False, "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    trainers = [make_trainer(tiny.load(pretrained), tmp_path / name, **settings, learning_rate=1e-3) for name in "ab"]
    for trainer, streams in zip(trainers, [True, False], strict=True):
        use(trainer, dtype="bf16", stream_weights=streams, ema_decay=0.5, averaged=True).train()
        assert is_streamed(trainer.model) == streams
    for key in "loss", "eval_loss", "grad_norm":
        assert logged(trainers[0], key) == pytest.approx(logged(trainers[1], key), rel=2e-3)
    torch.testing.assert_close(*(on_host(full_weights(trainer)) for trainer in trainers), rtol=0, atol=2e-4)


def test_adapters_train_generate_and_save(pretrained, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    model = get_peft_model(tiny.load(pretrained).bfloat16(), LoraConfig(target_modules=["q_proj", "v_proj"]))
    model = halfstep.stream_weights(model)
    optimizer = halfstep.AdamW([param for param in model.parameters() if param.requires_grad], lr=1e-2)
    tokens = torch.arange(1, 9, device="cuda")[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    halfstep.save_pretrained(model, optimizer, tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(
        tiny.load(pretrained).bfloat16(), tmp_path / "adapter", torch_device="cpu"
    ).cuda()
    assert all(value.any() for name, value in loaded.named_parameters() if "lora_B" in name)
    assert torch.equal(*(each.generate(input_ids=tokens, max_new_tokens=3) for each in (model, loaded)))


def test_a_diffusers_model_is_streamed_by_its_own_blocks_and_saved_under_its_own_name(tmp_path):
    from diffusers import AutoModel, SD3Transformer2DModel

    widths = dict.fromkeys(["joint_attention_dim", "caption_projection_dim", "pooled_projection_dim"], 16)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 4, **widths}
    model = halfstep.stream_weights(SD3Transformer2DModel(**sizes))
    assert all(hasattr(block, "unshard") for block in model.transformer_blocks)
    optimizer = halfstep.AdamW(model.parameters(), gradients="int8")
    inputs = torch.randn(1, 16, 4, 4), torch.randn(1, 3, 16), torch.randn(1, 16), torch.ones(1)
    model(*inputs).sample.square().mean().backward()
    optimizer.step()
    halfstep.save_pretrained(model, optimizer, tmp_path)
    tiny.assert_same_weights(AutoModel.from_pretrained(str(tmp_path)).state_dict(), on_host(model.state_dict()))
