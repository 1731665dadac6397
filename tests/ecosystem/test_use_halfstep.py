"""use_halfstep takes its settings from the Trainer, and loses no bit in the Trainer's files."""

import pytest
import torch

import halfstep
from ecosystem import framework_runs as runs
from ecosystem import tiny_models as tiny
from ecosystem.trainers import KEEP_THE_FIRST, THREE_BYTES, full_weights, logged, make_trainer, on, use

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("clip", [runs.CLIP, 0])
def test_the_run_and_its_logged_norms_are_those_of_stock_adamw_in_float64(clip, tmp_path):
    settings = {"learning_rate": 3e-3, "adam_beta1": 0.7, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "weight_decay": 0.5}
    settings |= {"max_grad_norm": clip, "gradient_accumulation_steps": 2, "data": runs.samples()}
    stock = make_trainer(runs.Regression().double(), tmp_path, optim="adamw_torch", **settings)
    stock.train()
    ours = use(make_trainer(runs.Regression(), tmp_path, **settings))
    ours.train()
    runs.assert_follows(ours.model, stock.model)
    assert logged(ours, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), rel=1e-4)
    assert min(logged(ours, "grad_norm")) > runs.CLIP


@pytest.mark.parametrize("how", ["dtype", "cast_model", "model_init"])
def test_an_fp32_model_comes_back_from_a_bf16_run_at_lr_zero_with_every_bit(how, pretrained, tmp_path):
    def build():
        model = tiny.load(pretrained)
        model.model.layers[0].mlp.requires_grad_(False)
        return halfstep.cast_model(model) if how == "cast_model" else model

    source = {"model": None, "model_init": build} if how == "model_init" else {"model": build()}
    trainer = make_trainer(folder=tmp_path, learning_rate=0, **source)
    use(trainer, moments="int8", dtype=None if how == "cast_model" else torch.bfloat16).train()
    trainer.save_model(tmp_path / "saved")
    assert trainer.model.dtype == torch.bfloat16
    expected = tiny.load(pretrained)
    tiny.assert_same_weights(full_weights(trainer), expected.state_dict())
    expected.model.layers[0].mlp.bfloat16().float()  # the file has frozen weights as training saw them
    tiny.assert_same_weights(tiny.load(tmp_path / "saved").state_dict(), expected.state_dict())


@pytest.mark.parametrize(("gradients", "batches"), [("fp32", 2), ("int8", 2), ("release", 1)])
@pytest.mark.parametrize("clip", [0.5, 0])
def test_each_gradient_mode_follows_the_native_one(gradients, batches, clip, pretrained, tmp_path):
    moved, norms, modes = [], [], []
    for mode in "native", gradients:
        trainer = make_trainer(tiny.load(pretrained), tmp_path, gradient_accumulation_steps=batches, max_grad_norm=clip)
        trainer.add_callback(on("on_step_end", lambda _, run=trainer: modes.append(run.optimizer.optimizer.gradients)))
        use(trainer, dtype="bf16", gradients=mode).train()
        moved.append(runs.flat(full_weights(trainer).values()) - runs.flat(tiny.load(pretrained).state_dict().values()))
        norms.append(logged(trainer, "grad_norm"))
    assert modes == ["native"] * 4 + [gradients] * 4
    assert norms[1] == pytest.approx(norms[0], rel=0.01) and min(norms[0]) > 0.5
    # Clipping by shares weighs the first steps differently, tensor by tensor.
    assert (moved[1] - moved[0]).norm() < (0.25 if gradients == "release" and clip else 0.05) * moved[0].norm()


RESUMED = [
    ("adamw", {"moments": "int8", "weights": "split8"}),
    ("adamw", {"moments": "int4", "gradients": "int8", "ema_decay": 0.9}),
    ("adamw", {"gradients": "release"}),
    ("lamb", {"weights": "native"}),
    ("muon", {"moments": "int8", "gradients": "release"}),
    ("lion", {"betas": (0.9, 0.99)}),
    ("sgd", {"momentum": 0.9}),
    ("adamw", {**THREE_BYTES, "offload": True}),
    ("adafactor", {"weights": "split4", "gradients": "int8"}),
]


@pytest.mark.parametrize(("name", "options"), RESUMED, ids=str)
def test_a_resumed_run_saves_what_the_unbroken_one_does(name, options, pretrained, tmp_path):
    for run, checkpoint in ("unbroken", None), ("resumed", str(tmp_path / "unbroken" / "checkpoint-2")):
        trainer = use(make_trainer(tiny.load(pretrained), tmp_path / run), name, dtype="bf16", **options)
        trainer.train(resume_from_checkpoint=checkpoint)
        trainer.save_model()
    assert logged(trainer, "grad_norm")[-1] > 0
    assert tiny.load(tmp_path / "unbroken" / "checkpoint-2").dtype == torch.bfloat16
    saved = tiny.load(tmp_path / "unbroken").state_dict()
    tiny.assert_same_weights(saved, full_weights(trainer))
    tiny.assert_same_weights(saved, tiny.load(tmp_path / "resumed").state_dict())
    assert not torch.equal(saved["lm_head.weight"], tiny.load(pretrained).lm_head.weight.bfloat16().float())


@pytest.mark.parametrize("only_model", [False, True])
def test_weights_that_transformers_renames_as_it_saves_are_loaded_again(only_model, tmp_path):
    first = make_trainer(tiny.mixture_of_experts(), tmp_path, save_only_model=only_model)
    use(first, dtype="bf16").train()
    second = use(make_trainer(tiny.mixture_of_experts(), tmp_path), dtype="bf16")
    second.train(resume_from_checkpoint=str(tmp_path / ("checkpoint-4" if only_model else "checkpoint-2")))
    tiny.assert_same_weights(full_weights(second), full_weights(first))


def test_muon_sees_the_layers_and_its_adamw_takes_the_trainers_settings(pretrained, tmp_path):
    settings = {"learning_rate": 3e-3, "adam_beta2": 0.9, "adam_epsilon": 1e-5, "weight_decay": 0.2}
    trainer = use(make_trainer(tiny.load(pretrained), tmp_path, **settings), "muon", adamw="*.down_proj")
    trainer.train()
    groups = {name: group for group in trainer.optimizer.param_groups for name in group["param_names"]}
    keys = ("algorithm", "initial_lr", "weight_decay", "eps")
    for name, expected in {
        "model.layers.0.mlp.up_proj.weight": ["muon", 3e-3, 0.2, 1e-7],
        "model.layers.0.mlp.down_proj.weight": ["adamw", 3e-3, 0.2, 1e-5],
        "model.embed_tokens.weight": ["adamw", 3e-3, 0.2, 1e-5],
        "model.norm.weight": ["adamw", 3e-3, 0, 1e-5],
    }.items():
        assert [groups[name][key] for key in keys] == expected and groups[name]["betas"] == (0.9, 0.9)
    assert logged(trainer, "loss")[-1] < logged(trainer, "loss")[0]


def test_bf16_adapters_resume_exactly_and_are_saved_in_full(pretrained, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    results = []
    for run, checkpoint in ("unbroken", None), ("resumed", str(tmp_path / "unbroken" / "checkpoint-2")):
        torch.manual_seed(len(run))
        model = get_peft_model(tiny.load(pretrained), LoraConfig(r=16, target_modules="all-linear"))
        trainer = use(make_trainer(model, tmp_path / run), dtype="bf16", moments="bf16")
        trainer.train(resume_from_checkpoint=checkpoint)
        trainer.save_model()
        results += [
            full_weights(trainer),
            PeftModel.from_pretrained(tiny.load(pretrained), tmp_path / run).state_dict(),
        ]
    for result in results[1:]:
        tiny.assert_same_weights(result, results[0])


@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_adapters_come_back_with_every_bit(only_model, pretrained, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    model = get_peft_model(tiny.load(pretrained), LoraConfig(modules_to_save=["norm"], use_dora=True))
    weights, trainer = [], make_trainer(model, tmp_path, save_only_model=only_model, **KEEP_THE_FIRST)
    use(trainer, dtype="bf16").add_callback(on("on_save", lambda _: weights.append(full_weights(trainer))))
    trainer.train()
    trainer.save_model()
    tiny.assert_same_weights(PeftModel.from_pretrained(tiny.load(pretrained), tmp_path).state_dict(), weights[0])


def test_a_trainer_that_goes_back_to_its_checkpoint_still_trains_the_adapters(pretrained, tmp_path):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(tiny.load(pretrained), LoraConfig(modules_to_save=["norm"]))
    trainer = use(make_trainer(model, tmp_path), dtype="bf16")
    trainer.train()
    unbroken = full_weights(trainer)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    tiny.assert_same_weights(full_weights(trainer), unbroken)


@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_comes_back_with_its_own_low_bits_and_average(only_model, averaged, pretrained, tmp_path):
    def note(state):
        weights[state.global_step] = full_weights(trainer), full_weights(trainer, averaged=True)

    weights, trainer = {}, make_trainer(tiny.load(pretrained), tmp_path, save_only_model=only_model, **KEEP_THE_FIRST)
    use(trainer, dtype="bf16", ema_decay=0.5, averaged=averaged).add_callback(on("on_save", note))
    trainer.train()
    trainer.save_model()
    assert trainer.state.best_global_step == 2
    tiny.assert_same_weights(tiny.load(tmp_path).state_dict(), weights[2][averaged])
    # Without the optimizer's file, the average starts again from the weights that were loaded.
    tiny.assert_same_weights(full_weights(trainer, averaged=True), weights[2][averaged or not only_model])
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


def test_the_trainer_evaluates_and_predicts_with_the_average_and_trains_on_without_it(pretrained, tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "learning_rate": 1e-2, "save_strategy": "no"}
    plain = make_trainer(tiny.load(pretrained), tmp_path, **settings)
    use(plain, dtype="bf16", ema_decay=0.8).train()
    ours = make_trainer(tiny.load(pretrained), tmp_path, **settings)
    use(ours, dtype="bf16", ema_decay=0.8, averaged=True).train()
    tiny.assert_same_weights(full_weights(ours), full_weights(plain))
    with halfstep.unwrap_optimizer(plain.optimizer).averaged_weights(plain.model):
        expected = plain.evaluate()["eval_loss"]
        plain.save_model(tmp_path / "held")
    assert logged(ours, "eval_loss")[-1] == expected != logged(plain, "eval_loss")[1]
    assert ours.predict(ours.eval_dataset).metrics["test_loss"] == expected
    assert ours.evaluate({"a": ours.eval_dataset, "b": ours.eval_dataset})["eval_b_loss"] == expected
    tiny.assert_same_weights(tiny.load(tmp_path / "held").state_dict(), full_weights(plain, averaged=True))


def test_a_stock_fp32_checkpoint_continues_in_bf16_with_every_bit_and_todays_clip(pretrained, tmp_path):
    make_trainer(tiny.load(pretrained), tmp_path).train()
    checkpoint = tmp_path / "checkpoint-4"
    trainer = use(make_trainer(tiny.load(pretrained), tmp_path, max_grad_norm=0.3), dtype="bf16")
    trainer.train(resume_from_checkpoint=str(checkpoint))  # the schedule has ended, so nothing moves
    tiny.assert_same_weights(full_weights(trainer), tiny.load(checkpoint).state_dict())
    assert trainer.optimizer.optimizer.max_grad_norm == 0.3


def test_a_bitsandbytes_run_continues_as_it_would_have(pretrained, tmp_path):
    settings = {"save_steps": 9, "max_steps": 10, "optim": "adamw_bnb_8bit"}
    theirs = make_trainer(tiny.load(pretrained), tmp_path, **settings)
    theirs.train()
    checkpoint = tmp_path / "checkpoint-9"
    ours = use(make_trainer(tiny.load(pretrained), tmp_path / "ours", **settings), moments="int8")
    ours.train(resume_from_checkpoint=str(checkpoint))
    start, wanted = runs.flat(tiny.load(checkpoint).parameters()), runs.flat(theirs.model.parameters())
    assert (runs.flat(ours.model.parameters()) - wanted).norm() < 0.05 * (wanted - start).norm()


def test_a_skipped_step_holds_the_schedule_back_and_is_logged(tmp_path, caplog):
    data = runs.samples()[:16]
    data[0]["labels"] = torch.full((2,), torch.inf)
    trainer = use(make_trainer(runs.Regression(), tmp_path, data))
    trainer.train()
    assert trainer.lr_scheduler.last_epoch == 3
    assert runs.flat(trainer.model.parameters()).isfinite().all()
    assert caplog.text.count("was skipped. The norms that rose most: layers.") == 1


def test_fp16_weights_follow_fp32_with_a_loss_scaler_and_are_refused_without_one(tmp_path):
    settings = {"data": runs.samples(), "learning_rate": 1e-2, "save_strategy": "no"}
    exact, scaled, unscaled = (make_trainer(runs.Regression(), tmp_path, **settings) for _ in range(3))
    exact.train()
    scaled.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)  # as fp16=True does on a GPU
    use(scaled, dtype="fp16").train()
    assert logged(scaled, "grad_norm") == pytest.approx(logged(exact, "grad_norm"), rel=0.01)
    with pytest.raises(halfstep.ConfigError, match="fp16 weights have no loss scaler"):
        use(unscaled, dtype="fp16")
    unscaled.model.half()
    with pytest.raises(halfstep.ConfigError, match="fp16 weights have no loss scaler"):
        use(unscaled)


@pytest.mark.parametrize("gradients", ["native", "release"])
def test_a_spike_is_logged_with_the_tensor_behind_it(gradients, tmp_path, caplog):
    trainer = make_trainer(runs.Regression(), tmp_path, runs.samples(), max_steps=8, save_strategy="no")
    trainer.model.layers[0].bias.register_hook(lambda grad: grad * (1000 if trainer.state.global_step == 6 else 1))
    use(trainer, gradients=gradients).train()
    (report,) = [message for message in caplog.messages if "rose most" in message]
    assert report.startswith("Step 7 had") and "rose most: layers.0.bias (" in report


def test_the_three_byte_setting_learns_as_much_as_stock_adamw(tmp_path):
    base, sizes = tiny.save_language_model(tmp_path / "base", width=128), []
    ours, stock = (make_trainer(tiny.load(base), tmp_path, learning_rate=1e-3, save_strategy="no") for _ in range(2))
    ours.add_callback(on("on_step_end", lambda _: sizes.append(ours.optimizer.optimizer.bytes_per_param())))
    start = stock.evaluate()["eval_loss"]
    stock.train()
    use(ours, dtype="bf16", **THREE_BYTES).train()
    gains = [start - trainer.evaluate()["eval_loss"] for trainer in (ours, stock)]
    assert 3 < max(sizes) < 3.11 and gains[0] > 0.8 * gains[1] > 0


def test_accelerate_does_not_move_the_low_bits_to_the_device(tmp_path, monkeypatch):
    monkeypatch.setattr("accelerate.optimizer.move_to_device", lambda *_: pytest.fail("the state was moved"))
    trainer = use(make_trainer(runs.Regression(), tmp_path, runs.samples()), dtype="bf16", offload=True)
    trainer.train()
    assert all(group["offload"] for group in trainer.optimizer.param_groups)


@pytest.mark.parametrize("subclassed", [False, True])
def test_offloaded_state_is_loaded_on_the_host_when_there_are_several_gpus(subclassed, tmp_path, monkeypatch):
    from transformers import Trainer

    class Own(Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)

    settings = {"data": runs.samples(), "cls": Own if subclassed else Trainer}
    first, second = (use(make_trainer(runs.Regression(), tmp_path, **settings), offload=True) for _ in range(2))
    first.train()
    second.create_optimizer_and_scheduler(first.state.max_steps)
    monkeypatch.setattr(type(second.args), "world_size", 2)
    monkeypatch.setattr(type(second.args), "device", torch.device("cuda", 0))
    second._load_optimizer_and_scheduler(str(tmp_path / f"checkpoint-{first.state.max_steps}"))
    torch.testing.assert_close(second.optimizer.state_dict()["state"], first.optimizer.state_dict()["state"])
    assert second.lr_scheduler.last_epoch == first.state.max_steps


def test_16_bit_files_can_be_asked_for(pretrained, tmp_path):
    use(make_trainer(tiny.load(pretrained), tmp_path), dtype="bf16", save_full_precision=False).save_model()
    assert tiny.load(tmp_path).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({}, {"lr": 1e-4}, "Set learning_rate in the TrainingArguments"),
        ({}, {"momnets": "int8"}, "Did you mean 'moments'"),
        ({}, {"optimizer": "adamx"}, "Unknown optimizer"),
        ({}, {"optimizer": torch.optim.SGD}, "fused optimizer"),
        ({"gradient_accumulation_steps": 2}, {"gradients": "release"}, "cannot accumulate"),
        ({"fp16": True}, {"gradients": "int8"}, "GradScaler"),
        ({"auto_find_batch_size": True}, {"gradients": "release"}, "auto_find_batch_size"),
        ({"optim": "adagrad"}, {}, "lacks the rule of optim='adagrad'"),
        ({"fp16_full_eval": True}, {}, "fp16_full_eval would cast the model for good"),
        ({}, {"averaged": True}, "Pass ema_decay"),
        ({}, {"keep_fp32": 5}, "takes patterns"),
        ({}, {"keep_fp32": ["layers.0", "*.norm"]}, r"keep_fp32 has '\*.norm', which names no parameter"),
        ({}, {"groups": {"*.norm": {"lr": 1}}}, "names no parameter"),
        ({}, {"groups": {"*.bias": {"momnets": "int8"}}}, "Did you mean 'moments'"),
        ({}, {"groups": {"*.bias": {"lr": -1}}}, "lr"),
        ({}, {"groups": {"*.bias": {"gradients": "int8"}}}, "one for all parameters"),
        ({}, {"groups": [{"params": []}]}, "maps patterns to options"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_changes(arguments, options, message, tmp_path):
    trainer = make_trainer(runs.Regression(), tmp_path, **arguments)
    with pytest.raises(halfstep.ConfigError, match=message):
        use(trainer, dtype="bf16", **options)
    assert trainer.model.layers[0].weight.dtype == torch.float32
    trainer.args.fp16_full_eval = False  # which is refused for an fp32 model too
    with pytest.raises(halfstep.ConfigError, match="already been called"):
        use(use(trainer, "adamw"))


@pytest.mark.parametrize("method", ["_clip_grad_norm", "_maybe_log_save_evaluate", "_save", "_load_best_model"])
def test_a_transformers_that_lacks_an_overridden_method_is_refused(method, tmp_path, monkeypatch):
    trainer = make_trainer(runs.Regression(), tmp_path)
    monkeypatch.delattr(type(trainer), method)
    with pytest.raises(halfstep.ConfigError, match=f"needs Trainer.{method},"):
        use(trainer)
