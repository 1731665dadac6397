"""use_halfstep under the Trainer's DDP and FSDP2. Starting ranks is slow, so each test has several cases."""

import gc
import os
import signal
import weakref

import pytest
import torch
import torch.distributed as dist
from distributed.gloo_ranks import assert_same, assert_same_on_all_ranks, on_ranks, run_ranks

import halfstep
from ecosystem import fsdp_on_gloo
from ecosystem import library_jobs as jobs
from ecosystem import tiny_models as tiny
from ecosystem.recipes import follow
from ecosystem.test_use_halfstep_defaults import assert_many_batches_sum_exactly, assert_reference_follows, routed_model
from ecosystem.test_use_halfstep_subclasses import two_rates
from ecosystem.trainers import (
    KEEP_THE_FIRST,
    THREE_BYTES,
    assert_has_low_bits,
    full_weights,
    logged,
    make_trainer,
    on,
    use,
)
from halfstep.ops.tensors.sharding import local_part
from halfstep.optimizers.gradients.placeholder import Placeholder
from halfstep.training.checkpoint import export

pytestmark = pytest.mark.integration


@on_ranks(2)
def test_under_ddp(pretrained, tmp_path):
    fsdp_on_gloo.tell_accelerate_of_ranks()
    replicas_agree_in_every_bit_and_resume_exactly(pretrained, tmp_path / "resume")
    replicas_that_drew_other_weights_stay_equal(pretrained, tmp_path / "drawn")
    assert_many_batches_sum_exactly(tmp_path / "sums", count=2, ddp_backend="gloo")
    for gradients in "int8", "release":
        trainer = make_trainer(tiny.load(pretrained), tmp_path, ddp_backend="gloo")
        with pytest.raises(halfstep.ConfigError, match=r"before DDP .* TrainingArguments\(fsdp=True, fsdp_config="):
            use(trainer, gradients=gradients)


def replicas_agree_in_every_bit_and_resume_exactly(pretrained, folder):
    for run, checkpoint in ("unbroken", None), ("resumed", str(folder / "unbroken" / "checkpoint-2")):
        trainer = make_trainer(tiny.load(pretrained), folder / run, gradient_accumulation_steps=2, ddp_backend="gloo")
        use(trainer, dtype="bf16", moments="int8").train(resume_from_checkpoint=checkpoint)
        trainer.save_model()
        dist.barrier()
        assert type(trainer.model_wrapped).__name__ == "DistributedDataParallel"
        assert_same_on_all_ranks([full_weights(trainer), logged(trainer, "grad_norm")])
    assert_same(tiny.load(folder / "unbroken").state_dict(), full_weights(trainer))


def replicas_that_drew_other_weights_stay_equal(pretrained, folder):
    """One of those is in the model, and one in a head that DDP does not know of."""
    trainer = make_trainer(tiny.load(pretrained), folder, cls=two_rates("self"), ddp_backend="gloo", max_grad_norm=0.1)
    torch.manual_seed(dist.get_rank())
    trainer.model.model.layers[0].mlp.down_proj.reset_parameters()
    trainer.head.reset_parameters()
    use(trainer, dtype="bf16").train()
    head = halfstep.full_precision_state_dict(trainer.head, trainer.optimizer)
    assert_same_on_all_ranks([full_weights(trainer), head, logged(trainer, "grad_norm")])


def sharded_trainer(model, folder, state_dicts="SHARDED", fsdp=(), **arguments):
    config = {"version": 2, "state_dict_type": f"{state_dicts}_STATE_DICT", **dict(fsdp)}
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    arguments = {"use_cpu": False, "dataloader_pin_memory": False, "learning_rate": 1e-3, **arguments}
    trainer = make_trainer(model, folder, fsdp=True, fsdp_config=config, **arguments)
    assert trainer.is_fsdp_enabled
    return trainer


def start_sharding():
    fsdp_on_gloo.tell_accelerate_of_ranks()
    fsdp_on_gloo.take_cpus_for_gpus()


def int8_run(pretrained, folder):
    trainer = sharded_trainer(tiny.load(pretrained), folder, gradient_accumulation_steps=2)
    return use(trainer, dtype="bf16", gradients="int8", moments="int8")


def killed_in_the_fourth_step(pretrained, folder):
    def kill(state):
        if state.global_step == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    start_sharding()
    trainer = int8_run(pretrained, folder)
    trainer.add_callback(on("on_substep_end", kill))
    trainer.train()


def after_the_kill(pretrained, folder):
    start_sharding()
    unbroken = int8_run(pretrained, folder / "unbroken")
    unbroken.train()
    resumed, steps = int8_run(pretrained, folder / "killed"), []
    resumed.add_callback(on("on_step_end", lambda state: steps.append(state.global_step)))
    resumed.train(resume_from_checkpoint=True)
    resumed.save_model()
    dist.barrier()
    assert steps == [3, 4] and halfstep.unwrap_optimizer(resumed.optimizer).backend == "cpu"
    assert_same(full_weights(resumed), full_weights(unbroken))
    assert_same(tiny.load(folder / "killed").state_dict(), full_weights(unbroken))
    assert_has_low_bits(full_weights(resumed))

    for state_dicts, name, options in [
        ("FULL", "adamw", {"gradients": "release", "weights": "split8"}),
        ("SHARDED", "muon", {"gradients": "release", "offload": True}),
        ("FULL", "muon", {"gradients": "int8", "moments": "int8"}),
        ("SHARDED", "adamw", THREE_BYTES),
        ("SHARDED", "adafactor", {}),
    ]:
        resumes_saves_and_exports(pretrained, folder / f"{state_dicts}-{name}", state_dicts, name, options)
    for case in (
        no_whole_weight_or_gradient_outlives_sharding,
        every_bit_survives_loading_on_one_rank,
        the_best_average_is_saved,
        adapters_are_saved,
        dpo_starts_at_ln_2,
        the_synced_reference_follows,
        many_batches_are_summed_in_fp32,
        trained_routers_in_fp32_are_refused,
        the_recipe_runs,
    ):
        case(pretrained, folder / case.__name__)


def test_under_fsdp2(pretrained, tmp_path):
    with pytest.raises(pytest.fail.Exception, match=str(-signal.SIGKILL)):
        run_ranks(2, killed_in_the_fourth_step, pretrained=pretrained, folder=tmp_path / "killed")
    run_ranks(2, after_the_kill, pretrained=pretrained, folder=tmp_path)


def resumes_saves_and_exports(pretrained, folder, state_dicts, name, options):
    ends = []
    for run, checkpoint in ("unbroken", None), ("resumed", str(folder / "unbroken" / "checkpoint-2")):
        as_zero_2 = {"reshard_after_forward": False} if state_dicts == "FULL" else {}
        trainer = sharded_trainer(tiny.load(pretrained), folder / run, state_dicts, as_zero_2)
        use(trainer, name, dtype="bf16", ema_decay=0.5, **options).train(resume_from_checkpoint=checkpoint)
        ends.append([full_weights(trainer), full_weights(trainer, averaged=True)])
        dist.barrier()
    assert_same(*ends)
    assert logged(trainer, "loss")[-1] < logged(trainer, "loss")[0]
    halfstep.save_pretrained(trainer.model, trainer.optimizer, folder / "saved")
    assert_same(tiny.load(folder / "saved").state_dict(), ends[0][0])
    if dist.get_rank() == 0:
        export.main([str(folder / "resumed"), str(folder / "exported"), "--averaged"])
        assert_same(tiny.load(folder / "exported").state_dict(), ends[0][1])


def with_gradients():
    """FSDP2's gathered parameters are not in the model between its passes. A placeholder has no storage."""
    tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
    leaves = [tensor for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    return {tensor for tensor in leaves if not isinstance(local_part(tensor.grad), Placeholder)}


def no_whole_weight_or_gradient_outlives_sharding(pretrained, folder):
    def count(_):
        gc.collect()
        alive.append(sum(weight() is not None for weight in unsharded) + len(with_gradients() - others))

    for gradients, event, batches in ("release", "on_pre_optimizer_step", 1), ("int8", "on_substep_end", 2):
        settings = {"gradient_accumulation_steps": batches, "max_steps": 1, "save_strategy": "no"}
        trainer = use(sharded_trainer(tiny.load(pretrained), folder, **settings), dtype="bf16", gradients=gradients)
        others = with_gradients()
        alive, unsharded = [], list(map(weakref.ref, trainer.model.parameters()))
        trainer.add_callback(on(event, count))
        trainer.train()
        assert alive == [0]


def every_bit_survives_loading_on_one_rank(pretrained, folder):
    model = tiny.load(pretrained)
    for param in model.parameters() if dist.get_rank() else ():
        param.data.zero_()
    trainer = sharded_trainer(model, folder, fsdp={"cpu_ram_efficient_loading": True}, learning_rate=0, max_steps=1)
    use(trainer, dtype="bf16").train()
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    assert_same(full_weights(trainer), tiny.load(pretrained).state_dict())


def the_best_average_is_saved(pretrained, folder):
    trainer, averages = sharded_trainer(tiny.load(pretrained), folder, **KEEP_THE_FIRST), []
    trainer.add_callback(on("on_save", lambda _: averages.append(full_weights(trainer, averaged=True))))
    use(trainer, dtype="bf16", ema_decay=0.5, averaged=True).train()
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
    trainer.save_model()
    dist.barrier()
    assert_same(tiny.load(folder).state_dict(), averages[0])


def adapters_are_saved(pretrained, folder):
    from peft import LoraConfig, PeftModel, get_peft_model

    model = get_peft_model(tiny.load(pretrained), LoraConfig(target_modules="all-linear"))
    trainer = use(sharded_trainer(model, folder), dtype="bf16")
    trainer.train()
    trainer.save_model()
    weights = full_weights(trainer)
    if dist.get_rank() == 0:
        export.main([str(folder), str(folder / "exported")])
        for saved in folder, folder / "exported":
            assert_same(PeftModel.from_pretrained(tiny.load(pretrained), saved).state_dict(), weights)


def dpo_starts_at_ln_2(pretrained, folder):
    base = tiny.save_language_model(folder / "base", dropout=0.0)  # the first rank writes it
    dist.barrier()
    trainer, _ = jobs.dpo(base, folder, fsdp=True, dataloader_pin_memory=False, save_strategy="no")
    assert trainer.is_fsdp_enabled
    use(trainer, dtype="bf16", gradients="release").train()
    assert logged(trainer, "rewards/chosen")[0] == 0 != logged(trainer, "rewards/chosen")[1]


def the_synced_reference_follows(pretrained, folder):
    assert_reference_follows(pretrained, folder, fsdp=True, dataloader_pin_memory=False)


def many_batches_are_summed_in_fp32(pretrained, folder):
    trainer = sharded_trainer(tiny.load(pretrained), folder, gradient_accumulation_steps=8, max_steps=1)
    dtypes = set()
    trainer.add_callback(
        on("on_substep_end", lambda _: dtypes.update(p.grad.dtype for p in trainer.model.parameters()))
    )
    use(trainer, dtype="bf16").train()
    assert dtypes == {torch.float32}


def trained_routers_in_fp32_are_refused(pretrained, folder):
    trainer = sharded_trainer(routed_model("Glm4Moe"), folder, max_steps=1, save_strategy="no")
    with pytest.raises(halfstep.ConfigError, match=r"keeps model\.layers\.0\.mlp\.gate\.weight in fp32"):
        use(trainer, dtype="bf16")
    trainer.model.model.layers[0].mlp.gate.requires_grad_(False)
    use(trainer, dtype="bf16").train()
    assert logged(trainer, "grad_norm")[0] > 0


def the_recipe_runs(pretrained, folder):
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    names = {thing.__name__: thing for thing in (AutoModelForCausalLM, Trainer, TrainingArguments)}
    names |= {"use_halfstep": use, "model_name": pretrained, "tokenized": tiny.token_samples()}
    trainer = follow("Several GPUs", **names)["trainer"]
    dist.barrier()
    assert trainer.is_fsdp_enabled
    assert_same(tiny.load("sharded").state_dict(), full_weights(trainer))
