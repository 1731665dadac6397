"""`train()` starts and ends clean, and a later stage starts from all that was learnt."""

import pytest
import torch

import halfstep
from ecosystem import framework_runs as runs
from ecosystem import tiny_models as tiny
from ecosystem.trainers import assert_has_low_bits, full_weights, logged, make_trainer, on, use

pytestmark = pytest.mark.integration


def fail_in_backward(model, error, when):
    """Once the last layer has its gradients. `when` is given the size of the batch."""

    def check(gradient):
        if when(len(gradient)):
            raise error

    return model.layers[1].register_forward_hook(lambda _, __, output: output.register_hook(check) and None)


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("gradients", ["native", "fp32", "int8", "release"])
def test_after_training_backward_gives_gradients_and_changes_no_weight(gradients, ending, tmp_path):
    trainer = make_trainer(runs.Regression(), tmp_path, runs.samples(), lr_scheduler_type="constant")
    model = use(trainer, dtype="bf16", gradients=gradients).model
    if ending:
        with fail_in_backward(model, ending(), lambda _: trainer.state.global_step == 1), pytest.raises(ending):
            trainer.train()
    else:
        trainer.train()
    assert all(param.grad is None for param in model.parameters())
    before = full_weights(trainer)
    model(**runs.samples()[0])["loss"].backward()
    assert all(param.grad.dtype == torch.bfloat16 for param in model.parameters())
    tiny.assert_same_weights(full_weights(trainer), before)

    # Neither that gradient nor the failed batch joins the next run.
    fresh = make_trainer(runs.Regression(), tmp_path, runs.samples())
    fresh.model.load_state_dict(before)
    for run in trainer, use(fresh, dtype="bf16", gradients=gradients):
        run.train()
    noise = 0.005 if gradients == "int8" else 0  # its rounding depends on the step count
    assert logged(trainer, "grad_norm")[0] == pytest.approx(logged(fresh, "grad_norm")[0], rel=noise)


@pytest.mark.parametrize("gradients", ["fp32", "int8"])
def test_a_batch_that_ran_out_of_memory_is_not_part_of_the_retry(gradients, tmp_path):
    results = []
    for size in 5, 4:
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 2, "auto_find_batch_size": True}
        trainer = use(make_trainer(runs.Regression(), tmp_path, runs.samples(), **settings), gradients=gradients)
        fail_in_backward(trainer.model, torch.OutOfMemoryError("CUDA out of memory."), lambda size: size > 4)
        trainer.train()
        results.append(full_weights(trainer))
    tiny.assert_same_weights(*results)


@pytest.mark.parametrize("gradients", ["native", "release"])
def test_a_second_trainer_starts_from_every_bit_of_the_first(gradients, pretrained, tmp_path):
    first = use(make_trainer(tiny.load(pretrained).bfloat16(), tmp_path), dtype="bf16", gradients=gradients)
    first.train()
    learnt = full_weights(first)
    assert_has_low_bits(learnt)
    second = use(make_trainer(first.model, tmp_path, learning_rate=0), dtype="bf16", gradients=gradients)
    for stage in "before", "after":
        second.save_model(tmp_path / stage)
        tiny.assert_same_weights(tiny.load(tmp_path / stage).state_dict(), learnt)
        second.train()


@pytest.mark.parametrize(("rows", "tied"), [(200, True), (300, True), (300, False)])
@pytest.mark.parametrize("when", ["before", "after"])
def test_resized_embeddings_keep_their_low_bits_and_train(when, rows, tied, pretrained, tmp_path):
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(pretrained, tie_word_embeddings=tied)
    trainer = use(make_trainer(model, tmp_path), dtype="bf16", moments="int8", ema_decay=0.9)
    if when == "after":
        trainer.train()
    old = full_weights(trainer)["lm_head.weight"]
    trainer.model.resize_token_embeddings(rows, mean_resizing=False)
    expected = torch.cat([old[:rows], trainer.model.lm_head.weight[len(old) :].detach().float()])
    trainer.save_model()
    assert torch.equal(tiny.load(tmp_path).lm_head.weight, expected)
    trainer.args.learning_rate = 1e-6
    for group in trainer.optimizer.param_groups if when == "after" else ():
        group["initial_lr"] = 1e-6
    trainer.train()
    assert 0 < (full_weights(trainer)["lm_head.weight"] - expected).abs().max() < 1e-5


def test_accelerates_clipping_is_refused_if_the_optimizer_has_taken_the_gradients(tmp_path):
    trainer = use(make_trainer(runs.Regression(), tmp_path, runs.samples(), max_grad_norm=0), gradients="int8")
    trainer.add_callback(
        on("on_pre_optimizer_step", lambda _: trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), 1.0))
    )
    with pytest.raises(halfstep.ConfigError, match="To clip, pass max_grad_norm"):
        trainer.train()
