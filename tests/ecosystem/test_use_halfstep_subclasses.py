"""A Trainer subclass keeps its groups, rates, extra parameters, clipping and way of saving under use_halfstep."""

import pytest
import torch
from torch import nn

import halfstep
from ecosystem import framework_runs as runs
from ecosystem import tiny_models as tiny
from ecosystem.trainers import assert_ends_alike, assert_has_low_bits, full_weights, logged, make_trainer, use

pytestmark = pytest.mark.integration


def two_rates(how):
    """It trains a head outside the model, at a rate of its own, and leaves the model's attention out."""
    from transformers import Trainer

    class TwoRates(Trainer):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.head = nn.Linear(64, 2)

        def compute_loss(self, model, inputs, **_):
            self.head.zero_grad()
            outputs = model(**inputs, output_hidden_states=True)
            return outputs.loss + self.head(outputs.hidden_states[-1]).square().mean()

        def own_groups(self):
            inner = {name: param for name, param in self.model.named_parameters() if "self_attn" not in name}
            return [
                {"params": [param for name, param in inner.items() if "up_proj" not in name], "weight_decay": 0.3},
                {"params": self.model.model.layers[0].mlp.up_proj.weight, "lr": 2e-2, "weight_decay": 0.3},
                {"params": self.head.parameters(), "lr": 1e-2},
            ]

        def get_optimizer_cls_and_kwargs(self, args, model=None):
            cls, keywords = super().get_optimizer_cls_and_kwargs(args, model)
            return cls, {**keywords, "params": self.own_groups()} if how == "keywords" else keywords

        def create_optimizer(self, model=None):
            if how == "keywords":
                return super().create_optimizer(model)
            cls, keywords = {
                "self": lambda: self.get_optimizer_cls_and_kwargs(self.args),
                "class": lambda: Trainer.get_optimizer_cls_and_kwargs(self.args),
                "torch": lambda: (torch.optim.AdamW, {"lr": 2e-3, "betas": (0.5, 0.9)}),
                "sgd": lambda: (torch.optim.SGD, {}),
            }[how]()
            self.optimizer = cls(self.own_groups(), **keywords)
            return self.optimizer

    return TwoRates


def weights_with_head(trainer):
    return {name: value.clone() for name, value in nn.ModuleList([trainer.model, trainer.head]).state_dict().items()}


def options_by_name(trainer, *keys):
    names = {param: name for name, param in trainer.model.named_parameters()}
    return {
        names.get(param, "outside"): tuple(group.get(key) for key in keys)
        for group in trainer.optimizer.param_groups
        for param in group["params"]
    }


@pytest.mark.parametrize("how", ["keywords", "self", "class", "torch"])
def test_a_subclass_ends_where_it_does_with_stock_adamw(how, pretrained, tmp_path):
    settings = {"cls": two_rates(how), "learning_rate": 1e-3, "max_grad_norm": 0, "save_strategy": "no"}
    stock = make_trainer(tiny.load(pretrained), tmp_path, **settings)
    stock.train()
    ours = make_trainer(tiny.load(pretrained), tmp_path, **settings)
    start = weights_with_head(ours)
    use(ours).train()
    assert type(halfstep.unwrap_optimizer(ours.optimizer)) is halfstep.AdamW
    assert_ends_alike(weights_with_head(ours), weights_with_head(stock), start)


def test_parameters_outside_the_model_resume_too(pretrained, tmp_path):
    ends = []
    for checkpoint in None, str(tmp_path / "checkpoint-2"):
        trainer = use(make_trainer(tiny.load(pretrained), tmp_path, cls=two_rates("self")), dtype="bf16")
        trainer.train(resume_from_checkpoint=checkpoint)
        ends.append(halfstep.full_precision_state_dict(nn.ModuleList([trainer.model, trainer.head]), trainer.optimizer))
    tiny.assert_same_weights(*ends)


def test_an_optimizer_that_cannot_be_replaced_is_refused_before_any_weight_moves(pretrained, tmp_path):
    trainer = use(make_trainer(tiny.load(pretrained), tmp_path, cls=two_rates("sgd")))
    with pytest.raises(halfstep.ConfigError, match=r"TwoRates\.create_optimizer builds a SGD"):
        trainer.train()
    tiny.assert_same_weights(trainer.model.state_dict(), tiny.load(pretrained).state_dict())


def test_muon_sees_the_layers_of_a_subclass_and_keeps_its_groups(pretrained, tmp_path):
    trainer = make_trainer(tiny.load(pretrained), tmp_path, cls=two_rates("self"), learning_rate=1e-3)
    use(trainer, "muon", dtype="bf16", groups={"*.down_proj": {"momentum": 0.8}}).train()
    options = options_by_name(trainer, "algorithm", "initial_lr", "momentum")
    assert options["model.layers.0.mlp.up_proj.weight"] == ("muon", 2e-2, 0.95)
    assert options["model.layers.0.mlp.down_proj.weight"] == ("muon", 1e-3, 0.8)
    assert options["model.embed_tokens.weight"][:2] == ("adamw", 1e-3)
    assert options["outside"][:2] == ("adamw", 1e-2)
    assert not any("self_attn" in name for name in options)
    assert options_by_name(trainer, "weight_decay")["model.norm.weight"] == (0.3,)


def test_groups_give_options_by_name_and_resume(pretrained, tmp_path):
    groups = {"*.embed_tokens.*": {"moments": "int8"}, "*.mlp": {"lr": 1e-2}, "*.up_proj": {"lr": 0.0}}
    results = []
    for run, checkpoint in ("unbroken", None), ("resumed", str(tmp_path / "unbroken" / "checkpoint-2")):
        trainer = make_trainer(tiny.load(pretrained), tmp_path / run, learning_rate=1e-3, weight_decay=0.2)
        use(trainer, dtype="bf16", groups=groups).train(resume_from_checkpoint=checkpoint)
        results.append(full_weights(trainer))
    tiny.assert_same_weights(*results)
    options = options_by_name(trainer, "moments", "initial_lr", "weight_decay")
    assert options["model.embed_tokens.weight"] == ("int8", 1e-3, 0.2)
    assert options["model.layers.0.mlp.down_proj.weight"] == ("fp32", 1e-2, 0.2)
    assert options["model.norm.weight"] == ("fp32", 1e-3, 0)
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(results[0][name], tiny.load(pretrained).state_dict()[name])


@pytest.mark.parametrize("kept", ["*norm", "lm_head", "*.q_proj", "*.mlp"])
def test_layers_kept_in_fp32_train_generate_and_are_saved(kept, pretrained, tmp_path):
    trainer = use(make_trainer(tiny.load(pretrained), tmp_path, save_strategy="no"), dtype="bf16", keep_fp32=kept)
    trainer.train()
    trainer.save_model()
    model, tokens = trainer.model.eval(), torch.tensor([[1, 2, 3]])
    wide = [name for name, param in model.named_parameters() if param.dtype == torch.float32]
    assert len(wide) == {"*norm": 3, "*.mlp": 3}.get(kept, 1)
    assert model(tokens).logits.dtype == (torch.float32 if kept == "lm_head" else torch.bfloat16)
    assert model.generate(tokens, min_new_tokens=2, max_new_tokens=2).shape == (1, 5)
    saved = tiny.load(tmp_path)
    tiny.assert_same_weights(saved.state_dict(), full_weights(trainer))
    with halfstep.in_full_precision(model, trainer.optimizer):
        assert torch.equal(model(tokens).logits, saved(tokens).logits)


def test_a_subclasss_other_models_are_cast_unless_named_or_averages(tmp_path):
    trainer = make_trainer(runs.Regression(), tmp_path, runs.samples())
    trainer.teacher, trainer.judge, trainer.ema_model, *trainer.rewards = (runs.Regression() for _ in range(5))
    use(trainer, dtype="bf16", keep_fp32="judge")
    models = [trainer.model, trainer.teacher, *trainer.rewards, trainer.judge, trainer.ema_model]
    assert [model.layers[0].weight.dtype for model in models] == [torch.bfloat16] * 4 + [torch.float32] * 2


@pytest.mark.parametrize("method", ["_save", "save_model"])
def test_a_subclass_saves_every_bit_in_its_own_way(method, pretrained, tmp_path):
    from transformers import Trainer

    def save(self, output_dir=None, *arguments, **keywords):
        getattr(Trainer, method)(self, output_dir, *arguments, **keywords)
        torch.save(self.model.model.layers.state_dict(), f"{output_dir}/layers.pt")

    trainer = make_trainer(tiny.load(pretrained), tmp_path, cls=type("Own", (Trainer,), {method: save}))
    use(trainer, dtype="bf16").train()
    trainer.save_model(tmp_path / "saved")
    weights, own = full_weights(trainer), torch.load(tmp_path / "saved" / "layers.pt")
    tiny.assert_same_weights(tiny.load(tmp_path / "saved").state_dict(), weights)
    tiny.assert_same_weights(own, {name: weights[f"model.layers.{name}"] for name in own})
    assert_has_low_bits(own)
    assert trainer.model.dtype == torch.bfloat16


def test_a_subclass_clips_in_its_own_way(tmp_path):
    from transformers import Trainer

    class ByValue(Trainer):
        def _clip_grad_norm(self, model):
            nn.utils.clip_grad_value_(model.parameters(), 0.02)
            return torch.tensor(7.0)

    settings = {"cls": ByValue, "data": runs.samples(), "learning_rate": 1e-2, "max_grad_norm": 1e-9}
    stock, ours = (make_trainer(runs.Regression(), tmp_path, **settings) for _ in range(2))
    with pytest.raises(halfstep.ConfigError, match="has its own _clip_grad_norm"):
        use(ours, gradients="int8")
    stock.train()
    use(ours).train()
    runs.assert_follows(ours.model, stock.model.double())
    assert logged(ours, "grad_norm") == [7] * 4
