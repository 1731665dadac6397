"""Hugging Face's Trainer and Accelerate train, clip, save and resume with halfstep's optimizers."""

import pytest
import torch

import halfstep
from ecosystem import framework_runs as runs

pytestmark = pytest.mark.integration
each_setting = pytest.mark.parametrize("setting", runs.SETTINGS, ids=str)
each_clipper = pytest.mark.parametrize("clipper", ["framework", "optimizer"])


def options_for(setting, clipper):
    clip = runs.CLIP if clipper == "optimizer" else None
    return {"lr": runs.LR, "max_grad_norm": clip, **setting.options, **runs.CPU_KERNELS}


def make_trainer(folder, model, options, by_class, **arguments):
    from transformers import Trainer, TrainingArguments

    class InOrder(Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    arguments = {
        "output_dir": folder,
        "max_steps": runs.STEPS,
        "per_device_train_batch_size": runs.BATCH,
        "max_grad_norm": 0 if options["max_grad_norm"] else runs.CLIP,
        "weight_decay": 0.01,
        "save_steps": 3,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        **arguments,
    }
    if by_class:
        choice = {"optimizer_cls_and_kwargs": (halfstep.AdamW, options)}
    else:
        choice = {"optimizers": (halfstep.AdamW(model.parameters(), **options), None)}
    return InOrder(model, TrainingArguments(**arguments), train_dataset=runs.samples(), **choice)


@each_setting
@each_clipper
def test_trainer_resumes_to_the_unbroken_run(setting, clipper, tmp_path):
    options = options_for(setting, clipper)
    unbroken = make_trainer(tmp_path / "unbroken", runs.Regression().to(setting.dtype), options, by_class=False)
    unbroken.train()
    runs.assert_trained(unbroken.model, unbroken.optimizer.optimizer, setting)

    resumed = make_trainer(tmp_path / "resumed", runs.Regression(seed=5).to(setting.dtype), options, by_class=False)
    resumed.train(resume_from_checkpoint=str(tmp_path / "unbroken" / "checkpoint-3"))
    runs.assert_same_run(unbroken.model, unbroken.optimizer, resumed.model, resumed.optimizer)


def test_trainer_builds_the_optimizer_and_accumulates_under_autocast(tmp_path):
    options = options_for(runs.SETTINGS[1], "optimizer")
    arguments = {"bf16": True, "per_device_train_batch_size": runs.BATCH // 2, "gradient_accumulation_steps": 2}
    unbroken = make_trainer(tmp_path / "unbroken", runs.Regression(), options, by_class=True, **arguments)
    unbroken.train()
    optimizer = unbroken.optimizer.optimizer
    assert optimizer.backend == "cpu"
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.01, 0]
    start, wanted = runs.flat(runs.Regression().parameters()), runs.flat(runs.reference().parameters())
    assert (runs.flat(unbroken.model.parameters()) - wanted).norm() < 0.05 * (wanted - start).norm()

    resumed = make_trainer(tmp_path / "resumed", runs.Regression(seed=5), options, by_class=True, **arguments)
    resumed.train(resume_from_checkpoint=str(tmp_path / "unbroken" / "checkpoint-6"))
    runs.assert_same_run(unbroken.model, unbroken.optimizer, resumed.model, resumed.optimizer)


def make_accelerator(scaler=None):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    if scaler is not None:  # as mixed_precision="fp16" does on a GPU, the only place where Accelerate offers it
        accelerator.scaler, accelerator.native_amp = scaler, True
        accelerator.state._mixed_precision = "fp16"
    return accelerator


def accelerate_run(setting, clipper, save_to=None, load_from=None, scaler=None):
    accelerator = make_accelerator(scaler)
    model = runs.Regression(seed=5 if load_from else 0).to(setting.dtype)
    optimizer = halfstep.AdamW(model.parameters(), **options_for(setting, clipper))
    wrapped, loader, scheduler = accelerator.prepare(optimizer, runs.loader(), runs.linear_decay(optimizer))
    if scaler is None:  # with one, prepare() would turn on autocast, and the run would leave the reference
        model = accelerator.prepare(model)
    first = 0
    if load_from:
        accelerator.load_state(load_from)
        first = 3
    for step, batch in enumerate(accelerator.skip_first_batches(loader, first), start=first + 1):
        accelerator.backward(model(**batch)["loss"])
        if clipper == "framework":
            accelerator.clip_grad_norm_(model.parameters(), runs.CLIP)
        elif step % 2:
            accelerator.unscale_gradients()  # as the Trainer does, to log the norm
        wrapped.step()
        scheduler.step()
        wrapped.zero_grad()
        if save_to and step == 3:
            accelerator.save_state(save_to)
    return model, optimizer


@each_setting
@each_clipper
def test_accelerate_resumes_to_the_unbroken_run(setting, clipper, tmp_path):
    unbroken = accelerate_run(setting, clipper, save_to=tmp_path)
    runs.assert_trained(*unbroken, setting)
    runs.assert_same_run(*unbroken, *accelerate_run(setting, clipper, load_from=tmp_path))


@each_clipper
def test_accelerate_unscales_once_before_clipping(clipper):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=3)
    model, optimizer = accelerate_run(runs.FP32, clipper, scaler=scaler)
    runs.assert_trained(model, optimizer, runs.FP32)
    assert scaler.get_scale() == 4096
    if clipper == "optimizer":
        assert runs.CLIP < optimizer.last_step.grad_norm < 100


@each_clipper
def test_an_overflow_skips_the_step_under_accelerate(clipper):
    accelerator = make_accelerator(torch.amp.GradScaler("cpu"))
    param = torch.ones(3, requires_grad=True)
    optimizer = halfstep.AdamW([param], **options_for(runs.FP32, clipper))
    wrapped = accelerator.prepare(optimizer)
    accelerator.backward(param.sum() * torch.inf)
    wrapped.step()
    assert param.tolist() == [1, 1, 1]
    assert accelerator.scaler.get_scale() == 2**15
    assert wrapped.step_was_skipped if clipper == "framework" else optimizer.last_step.skipped
