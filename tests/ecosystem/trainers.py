"""A tiny Hugging Face Trainer, and what the tests ask of it."""

import torch

import halfstep
from ecosystem import tiny_models as tiny

QUIET = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
THREE_BYTES = {"moments": "int4", "second_moment": "factored", "weights": "split4", "gradients": "release"}
# The highest loss counts as the best, so the Trainer goes back to its first checkpoint.
KEEP_THE_FIRST = {
    **{"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True},
    **{"eval_strategy": "steps", "eval_steps": 2, "learning_rate": 1e-3},
}


def make_trainer(model, folder, data=None, model_init=None, cls=None, **arguments):
    from transformers import Trainer, TrainingArguments

    usual = {"max_steps": 4, "per_device_train_batch_size": 4, "save_steps": 2, "logging_steps": 1, **QUIET}
    data = data or tiny.token_samples()
    arguments = TrainingArguments(folder, **{**usual, **arguments})
    return (cls or Trainer)(model, arguments, train_dataset=data, eval_dataset=data, model_init=model_init)


def use(trainer, *arguments, **options):
    from halfstep.integrations.hugging_face import use_halfstep

    return use_halfstep(trainer, *arguments, backend="fused", **options)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def full_weights(trainer, averaged=False):
    return halfstep.full_precision_state_dict(trainer.model, trainer.optimizer, averaged, gather=True)


def on(event, action):
    """A callback that calls `action(state)`."""
    from transformers import TrainerCallback

    def react(self, args, state, control, **_):
        action(state)

    return type("Watch", (TrainerCallback,), {event: react})()


def assert_has_low_bits(weights):
    assert any(not torch.equal(value, value.bfloat16().to(value.dtype)) for value in weights.values())


def assert_ends_alike(ours, stock, start):
    """Each parameter is where stock AdamW took it, to a thousandth of the way."""
    assert ours.keys() == stock.keys() == start.keys()
    moved = {name: (stock[name] - start[name]).norm() for name in start}
    assert max(moved.values()) > 1e-3
    for name, value in ours.items():
        rounding = 4 * torch.finfo(torch.float32).eps * max(value.norm(), *moved.values())
        assert (value - stock[name]).norm() <= 1e-3 * moved[name] + rounding, name
