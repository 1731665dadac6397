"""With default settings, use_halfstep does what the Trainer's own arguments ask for, or refuses."""

import pytest
import torch
from torch import nn

import halfstep
from ecosystem import framework_runs as runs
from ecosystem import library_jobs as jobs
from ecosystem import tiny_models as tiny
from ecosystem.trainers import full_weights, logged, make_trainer, on, use

pytestmark = pytest.mark.integration


def routed_model(kind):
    """A mixture of experts whose router transformers keeps in fp32."""
    import transformers

    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    if kind == "Ernie4_5_Moe":
        sizes |= {"moe_num_experts": 4, "moe_k": 2, "moe_layer_start_index": 0, "moe_layer_end_index": 0}
    else:
        sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "first_k_dense_replace": 0}
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{kind}Config")(**sizes))


@pytest.mark.parametrize(
    "rule",
    [
        {"optim": "sgd", "optim_args": "momentum=0.9, nesterov=true"},
        {"optim": "adafactor"},
        {"optim": "lion_32bit", "adam_beta2": 0.9},
    ],
    ids=lambda rule: rule["optim"],
)
def test_the_rule_of_optim_ends_where_the_trainers_own_does(rule, tmp_path):
    settings = {"data": runs.samples(), "learning_rate": 1e-2, "weight_decay": 0.1, "save_strategy": "no", **rule}
    stock = make_trainer(runs.Regression(), tmp_path, **settings)
    stock.train()
    ours = use(make_trainer(runs.Regression(), tmp_path, **settings))
    ours.train()
    runs.assert_follows(ours.model, stock.model.double())


@pytest.mark.parametrize(
    ("optim", "options", "cls", "moments"),
    [
        ("adamw_8bit", {}, halfstep.AdamW, "int8"),
        ("adamw_torch_4bit", {}, halfstep.AdamW, "int4"),
        ("paged_lion_8bit", {}, halfstep.Lion, "int8"),
        ("adamw_8bit", {"optimizer": "adamw"}, halfstep.AdamW, "int8"),
        ("adamw_8bit", {"moments": "bf16"}, halfstep.AdamW, "bf16"),
        ("adamw_8bit", {"optimizer": "lamb"}, halfstep.LAMB, "fp32"),
        ("adagrad", {"optimizer": "adamw"}, halfstep.AdamW, "fp32"),
    ],
)
def test_the_format_of_optim_is_kept_unless_another_is_named(optim, options, cls, moments, tmp_path):
    trainer = use(make_trainer(runs.Regression(), tmp_path, optim=optim), **options)
    optimizer = trainer.create_optimizer()
    assert (type(optimizer), optimizer.defaults["moments"], trainer.args.optim) == (cls, moments, optim)


def test_another_rule_that_a_subclass_asks_for_is_not_replaced_unasked(tmp_path):
    from transformers import Trainer

    cls = type("Own", (Trainer,), {"get_optimizer_cls_and_kwargs": lambda *_: (torch.optim.RMSprop, {})})
    with pytest.raises(halfstep.ConfigError, match="asks for RMSprop"):
        use(make_trainer(runs.Regression(), tmp_path, cls=cls)).create_optimizer()
    assert type(use(make_trainer(runs.Regression(), tmp_path, cls=cls), "adamw").create_optimizer()) is halfstep.AdamW


@pytest.mark.parametrize("how", ["use_halfstep", "AdafactorSchedule"])
def test_adafactors_own_rate_moves_and_is_logged_as_with_transformers(how, tmp_path):
    from transformers.optimization import Adafactor, AdafactorSchedule

    def scheduled(cls):
        trainer = make_trainer(runs.Regression(), tmp_path, runs.samples())
        trainer.optimizer = cls(trainer.model.parameters())
        trainer.lr_scheduler = AdafactorSchedule(trainer.optimizer)
        return trainer

    stock = scheduled(Adafactor)
    stock.train()
    if how == "use_halfstep":
        ours = make_trainer(runs.Regression(), tmp_path, runs.samples())
        use(ours, "adafactor", relative_step=True, scale_parameter=True)
    else:
        ours = scheduled(halfstep.Adafactor)
    ours.train()
    runs.assert_follows(ours.model, stock.model.double())
    assert logged(ours, "learning_rate") == pytest.approx(logged(stock, "learning_rate"), rel=0.01)
    if how == "use_halfstep":
        ours.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        runs.assert_follows(ours.model, stock.model.double())


class Slope(nn.Module):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4))

    def forward(self, inputs):
        return {"loss": (self.weight * inputs).sum()}


def travelled(folder, count=1, options=(), **arguments):
    """Two steps of SGD, each with a mean gradient of 0.75. A bf16 sum of its 384 batches would stop at 0.5."""
    data = [{"inputs": torch.full((4,), 0.75)}] * (768 * count)
    arguments |= {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 384, "max_steps": 2}
    trainer = use(make_trainer(Slope(), folder, data, save_strategy="no", **arguments), dtype="bf16", **dict(options))
    trainer.train()
    return -full_weights(trainer)["weight"].mean().item()


def assert_many_batches_sum_exactly(folder, **arguments):
    assert travelled(folder, **arguments) == pytest.approx(1.5, rel=0.01)


def test_many_batches_are_summed_in_fp32_unless_native_is_asked_for(tmp_path):
    assert_many_batches_sum_exactly(tmp_path)
    assert travelled(tmp_path, options={"gradients": "native"}) == pytest.approx(1.0, rel=0.01)


def assert_reference_follows(pretrained, folder, **arguments):
    mixing = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.01}
    trainer, _ = jobs.dpo(pretrained, folder, save_strategy="no", **mixing, **arguments)
    expected = tiny.load(pretrained).state_dict()

    def mix(_):
        for name, value in full_weights(trainer).items():
            expected[name] = expected[name].lerp(value, 0.01)

    trainer.add_callback(on("on_step_end", mix))
    use(trainer, dtype="bf16").train()
    assert trainer.ref_model.dtype == torch.bfloat16
    reference = halfstep.full_precision_state_dict(trainer.ref_model, gather=True)
    torch.testing.assert_close(dict(reference), dict(expected), rtol=1e-6, atol=1e-9)
    assert not torch.equal(reference["model.norm.weight"], torch.ones(64))


def test_trls_synced_reference_follows_the_policy_in_fp32(pretrained, tmp_path):
    assert_reference_follows(pretrained, tmp_path)


def test_other_copies_that_would_stall_in_16_bits_are_refused(tmp_path):
    from trl import BEMACallback

    trainer = make_trainer(runs.Regression(), tmp_path)
    trainer.args.sync_ref_model = True
    with pytest.raises(halfstep.ConfigError, match="syncs its reference model in its own way"):
        use(trainer, dtype="bf16")
    trainer = make_trainer(runs.Regression(), tmp_path)
    trainer.add_callback(BEMACallback())
    with pytest.raises(halfstep.ConfigError, match="BEMACallback averages"):
        use(trainer, dtype="bf16")


def test_bf16_full_eval_changes_nothing_in_a_bf16_model(pretrained, tmp_path):
    trainer = make_trainer(tiny.load(pretrained), tmp_path, bf16_full_eval=True, save_strategy="no")
    use(trainer, dtype="bf16", keep_fp32="*norm").train()
    learnt = full_weights(trainer)
    assert trainer.evaluate()["eval_loss"] > 0
    tiny.assert_same_weights(full_weights(trainer), learnt)
    assert trainer.model.model.rotary_emb.inv_freq.dtype == torch.float32
    trainer.args.fp16_full_eval = True
    with pytest.raises(halfstep.ConfigError, match="fp16_full_eval"):
        trainer.evaluate()


def test_full_eval_may_not_round_an_fp32_model(pretrained, tmp_path):
    with pytest.raises(halfstep.ConfigError, match="bf16_full_eval"):
        use(make_trainer(tiny.load(pretrained), tmp_path, bf16_full_eval=True))


@pytest.mark.parametrize("options", [{}, {"dtype": "bf16", "save_full_precision": False}], ids=["fp32", "16 bits"])
def test_a_failed_save_that_widens_nothing_leaves_the_earlier_model(options, pretrained, tmp_path, small_disk):
    earlier = tiny.load(pretrained)
    earlier.save_pretrained(tmp_path / "model", max_shard_size=5000)
    trainer = use(make_trainer(tiny.load(pretrained), tmp_path, save_strategy="no"), **options)
    with small_disk(), pytest.raises(Exception, match="File too large"):
        trainer.save_model(tmp_path / "model")
    tiny.assert_same_weights(tiny.load(tmp_path / "model").state_dict(), earlier.state_dict())


def test_an_old_transformers_is_refused_by_its_version(tmp_path, monkeypatch):
    trainer = make_trainer(runs.Regression(), tmp_path)
    monkeypatch.setattr("halfstep.integrations.hugging_face.checks.transformers.__version__", "4.57.6")
    with pytest.raises(halfstep.ConfigError, match=r"needs transformers 5\.3 or later, and this is 4\.57\.6"):
        use(trainer)
