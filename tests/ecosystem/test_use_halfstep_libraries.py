"""TRL, sentence-transformers, and models of speech and images, under use_halfstep."""

import math

import pytest
import torch
from torch import nn

import halfstep
from ecosystem import library_jobs as jobs
from ecosystem import tiny_models as tiny
from ecosystem.trainers import assert_ends_alike, assert_has_low_bits, full_weights, logged, use
from halfstep.training.checkpoint import export

pytestmark = pytest.mark.integration
each_job = pytest.mark.parametrize("job", jobs.JOBS, ids=lambda job: job.__name__)


def every_parameter(trainer):
    modules = nn.ModuleList([trainer.model, getattr(trainer, "loss", None)])
    return {name: param.detach().clone() for name, param in modules.named_parameters()}


@each_job
def test_in_fp32_a_job_ends_where_it_does_with_stock_adamw(job, pretrained, tmp_path):
    ends = []
    for change in use, lambda trainer: trainer:
        trainer = change(job(pretrained, tmp_path, save_strategy="no")[0])
        start = every_parameter(trainer)
        trainer.train()
        ends.append(every_parameter(trainer))
    assert_ends_alike(*ends, start)


@each_job
def test_in_bf16_a_job_trains_and_every_way_of_saving_keeps_every_bit(job, pretrained, tmp_path):
    trainer, load = job(pretrained, tmp_path)
    start = every_parameter(trainer)
    use(trainer, dtype="bf16", ema_decay=0.5).train()
    optimizer = halfstep.unwrap_optimizer(trainer.optimizer)
    assert optimizer.backend == "cpu" and next(trainer.model.parameters()).dtype == torch.bfloat16
    if job is jobs.sentences:
        assert (trainer.loss.classifier.weight - start["1.classifier.weight"]).abs().max() > 1e-2
    weights, average = full_weights(trainer), full_weights(trainer, averaged=True)
    assert_has_low_bits(weights)

    trainer.save_model(tmp_path / "saved")
    halfstep.save_pretrained(trainer.model, trainer.optimizer, tmp_path / "average", averaged=True)
    export.main([str(tmp_path / "checkpoint-3"), str(tmp_path / "exported")])
    # What has never had a gradient comes out as training saw it.
    named = trainer.model.named_parameters(remove_duplicate=False)
    idle = {name: param.detach().float() for name, param in named if not optimizer.state.get(param)}
    assert len(idle) <= 2
    for folder, expected in ("saved", weights | idle), ("average", average), ("exported", weights | idle):
        tiny.assert_same_weights(load(tmp_path / folder).state_dict(), expected)


@pytest.mark.parametrize("kept", [(), "*norm"])
def test_dpos_reference_computes_like_the_policy(kept, tmp_path):
    model = tiny.load(tiny.save_language_model(tmp_path / "first", dropout=0.0))
    with torch.no_grad():  # halfway between two bf16 values, where two ways of rounding differ
        for param in model.parameters():
            param.copy_((param.bfloat16().float().view(torch.int32) + 0x8000).view(torch.float32))
    model.save_pretrained(tiny.save_language_model(tmp_path / "base"))
    trainer = use(jobs.dpo(tmp_path / "base", tmp_path)[0], dtype="bf16", keep_fp32=kept)
    tiny.assert_same_weights(trainer.ref_model.state_dict(), trainer.model.state_dict())
    trainer.train()
    assert logged(trainer, "loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert logged(trainer, "rewards/chosen")[0] == 0 != logged(trainer, "rewards/chosen")[1]


def test_reference_scores_of_another_dtype_are_refused(pretrained, tmp_path):
    trainer, _ = jobs.dpo(pretrained, tmp_path, precompute_ref_log_probs=True)
    with pytest.raises(halfstep.ConfigError, match="precompute_ref_log_probs has scored the data in torch"):
        use(trainer, dtype="bf16")


def test_audio_features_work_in_evaluation_and_generation(pretrained, tmp_path):
    trainer, _ = jobs.whisper(pretrained, tmp_path)
    expected = trainer.evaluate()["eval_loss"]
    use(trainer, dtype="bf16")
    result = trainer.predict(trainer.eval_dataset)
    assert result.metrics["test_loss"] == pytest.approx(expected, rel=0.01)
    features = trainer.eval_dataset[0]["input_features"][None]
    generated = trainer.model.generate(features, max_length=4)
    assert torch.equal(generated, trainer.model.generate(features.bfloat16(), max_length=4))


def test_pixels_are_cast_and_labels_are_not(pretrained, tmp_path):
    trainer = use(jobs.resnet(pretrained, tmp_path)[0], dtype="bf16")
    result = trainer.predict(trainer.eval_dataset)
    errors = torch.tensor(result.predictions[:, 0]) - (1001 + torch.arange(8))
    assert result.metrics["test_loss"] == pytest.approx(errors.square().mean().item(), rel=1e-6)


def test_a_language_model_takes_fp32_embeddings(pretrained, tmp_path):
    model = use(jobs.sft(pretrained, tmp_path)[0], dtype="bf16").model.eval()
    embeddings = torch.randn(1, 3, 64)
    assert torch.equal(model(inputs_embeds=embeddings).logits, model(inputs_embeds=embeddings.bfloat16()).logits)
