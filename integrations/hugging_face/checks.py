"""Refuses what cannot work, while the trainer is still as it was."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import nn
from transformers import Trainer

from halfstep.errors import ConfigError
from halfstep.integrations.casting import Cast, is_plain_float, parse_dtype
from halfstep.integrations.hugging_face import references
from halfstep.integrations.hugging_face.parameters import Parameters
from halfstep.integrations.hugging_face.setup import Setup
from halfstep.integrations.wrappers import plain_model

OLDEST_TRANSFORMERS = "5.3"  # the first whose Trainer clips in a method of its own
_FROM_ARGUMENTS = {"lr": "learning_rate", "weight_decay": "weight_decay", "max_grad_norm": "max_grad_norm"}
_NAMING_PARAMETERS = ("adamw", "split")  # Muon's options that need the real model
_OF_THE_WHOLE_OPTIMIZER = {"gradients", "max_grad_norm", "params"}


def check_trainer(trainer: Any, mixins: Sequence[type]) -> None:
    if Version(transformers.__version__).release < Version(OLDEST_TRANSFORMERS).release:
        raise ConfigError(
            f"use_halfstep needs transformers {OLDEST_TRANSFORMERS} or later, and this is {transformers.__version__}. "
            "Upgrade it with: pip install 'halfstep[transformers]'"
        )
    if not isinstance(trainer, Trainer):
        raise TypeError(f"use_halfstep takes a transformers.Trainer that has been built, not {trainer!r}.")
    # An override that the Trainer no longer calls would fail in silence. Every method of a mixin is an override.
    overridden = [name for mixin in mixins for name, member in vars(mixin).items() if inspect.isfunction(member)]
    if missing := [name for name in overridden if not hasattr(Trainer, name) and not name.startswith("__")]:
        raise ConfigError(
            f"use_halfstep needs Trainer.{missing[0]}, which this version of transformers lacks. "
            "It is tested with transformers 5.27."
        )
    if isinstance(trainer, tuple(mixins)):
        raise ConfigError("use_halfstep has already been called on this trainer.")
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise ConfigError("This trainer has an optimizer already. Leave out optimizers and optimizer_cls_and_kwargs.")


def parse_patterns(argument: str, given: Any) -> tuple[str, ...]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    patterns = tuple(given) if is_list else () if given is None else (given,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError(f"{argument} takes patterns of parameter names, such as '*.router', not {given!r}.")
    return patterns


def check_options(trainer: Any, setup: Setup) -> None:
    if taken := sorted(setup.options.keys() & _FROM_ARGUMENTS.keys()):
        raise ConfigError(f"Set {_FROM_ARGUMENTS[taken[0]]} in the TrainingArguments, not {taken[0]} here.")
    if not (isinstance(setup.groups, Mapping) and all(isinstance(own, Mapping) for own in setup.groups.values())):
        raise ConfigError(f"groups maps patterns to options, as {{'*.bias': {{'lr': 1e-4}}}}. Got {setup.groups!r}.")
    parse_patterns("groups", setup.groups)
    names = Parameters(trainer, trainer.model)
    keywords = {
        name: value for name, value in setup.keywords(trainer.args, {}).items() if name not in _NAMING_PARAMETERS
    }
    defaults = _try_optimizer(setup, {}, keywords)
    for pattern, own in setup.groups.items():
        names.matching(pattern, "groups")
        if shared := sorted(own.keys() & _OF_THE_WHOLE_OPTIMIZER):
            raise ConfigError(f"groups cannot give {pattern!r} its own {shared[0]}: there is one for all parameters.")
        # A group may carry any key, so those that none has by default are tried as keywords, which may not.
        _try_optimizer(setup, own, {**keywords, **{key: own[key] for key in own.keys() - defaults.keys()}})
    for pattern in setup.keep_fp32:
        names.matching(pattern, "keep_fp32")
    if setup.keep_fp32 and setup.dtype is None:
        raise ConfigError("keep_fp32 exempts parameters from the cast, so give a dtype too, such as dtype='bf16'.")
    if setup.averaged and not any(own.get("ema_decay") for own in (setup.options, *setup.groups.values())):
        raise ConfigError("averaged=True needs a moving average. Pass ema_decay too, such as ema_decay=0.999.")
    if getattr(trainer.args, "precompute_ref_log_probs", False) and setup.dtype is not None:
        used = next(plain_model(trainer.model).parameters()).dtype
        if used.is_floating_point and used != parse_dtype(setup.dtype):
            raise ConfigError(
                f"precompute_ref_log_probs has scored the data in {used}, which a cast policy would not reproduce. "
                "Call halfstep.cast_model on the model before you build the trainer, and pass that model."
            )


def check_arguments(trainer: Any, setup: Setup, cast: Cast) -> None:
    """They can change after `use_halfstep`, so this runs again before training. `cast` is still to be applied."""
    args, mode = trainer.args, f"gradients={setup.gradients!r}"
    if setup.gradients == "release" and args.gradient_accumulation_steps > 1:
        raise ConfigError(
            f"{mode} updates the weights during each backward pass, so it cannot accumulate. "
            "Set gradient_accumulation_steps=1, or use gradients='int8'."
        )
    if setup.gradients == "release" and args.auto_find_batch_size:
        raise ConfigError(
            f"With {mode}, a batch that runs out of memory has already updated some weights, so "
            "auto_find_batch_size cannot take it back. Turn that off, or use gradients='int8'."
        )
    if setup.frees_gradients and args.fp16:
        raise ConfigError(
            f"fp16=True uses torch's GradScaler, which needs the .grad that {mode} frees. "
            "Use bf16, or gradients='native'."
        )
    if setup.frees_gradients and setup.overrides("_clip_grad_norm"):
        raise ConfigError(
            f"{setup.trainer_class.__name__} has its own _clip_grad_norm, which needs the .grad that {mode} frees. "
            "Use gradients='native'."
        )
    if trainer.is_deepspeed_enabled:
        raise ConfigError(f"DeepSpeed keeps its own master weights and clips by itself. {_use_fsdp2(args)}")
    if setup.frees_gradients and uses_ddp(trainer) and not setup.stream_weights:
        raise ConfigError(f"{mode} frees each gradient before DDP can average it. {_use_fsdp2(args)}")
    if trainer.is_fsdp_enabled and getattr(trainer.accelerator.state.fsdp_plugin, "fsdp_version", 1) != 2:
        raise ConfigError("The first FSDP hides its shards from the optimizer. Set fsdp_config={'version': 2}.")
    if trainer.is_fsdp_enabled and setup.dtype is not None and trainer.accelerator.mixed_precision != "no":
        raise ConfigError(
            "Under FSDP with bf16=True or fp16=True, Accelerate casts the weights back to fp32. "
            "Turn that setting off to train 16-bit weights, or leave dtype out."
        )
    _check_dtypes(trainer, setup, cast)
    skips_full_eval_cast(trainer, cast)


def _check_dtypes(trainer: Any, setup: Setup, cast: Cast) -> None:
    named = plain_model(trainer.model).named_parameters()
    trained = {name: cast.dtype_of(param) for name, param in named if param.requires_grad}
    if torch.float16 in trained.values() and trainer.accelerator.scaler is None:
        raise ConfigError(
            "These fp16 weights have no loss scaler, so small gradients would round to zero. "
            "Use dtype='bf16', or on a GPU set fp16=True in the TrainingArguments."
        )
    if setup.dtype is None or parse_dtype(setup.dtype) == torch.float32:
        return
    references.check_followers(trainer)
    wide = [name for name, dtype in trained.items() if dtype == torch.float32]
    if trainer.is_fsdp_enabled and 0 < len(wide) < len(trained):
        raise ConfigError(
            f"FSDP2 needs one dtype for all the trained weights of a block, but the model or keep_fp32 keeps {wide[0]} "
            f"in fp32, and {len(wide) - 1} more. Freeze those, use DDP, or leave dtype out and train in fp32."
        )


def skips_full_eval_cast(trainer: Any, cast: Cast) -> bool:
    """Whether `fp16_full_eval` or `bf16_full_eval` asks for the dtype that the weights have. Refuses a harmful cast."""
    args = trainer.args
    if not (args.fp16_full_eval or args.bf16_full_eval):
        return False
    name = "fp16" if args.fp16_full_eval else "bf16"
    dtypes = {cast.dtype_of(param) for param in trainer.model.parameters() if is_plain_float(param)}
    narrow = {dtype for dtype in dtypes if dtype.itemsize == 2}
    if narrow == {parse_dtype(name)}:
        return True
    raise ConfigError(
        f"{name}_full_eval would cast the model for good, and drop much of what it has learnt. "
        "Turn it off, to evaluate in the dtype of training."
    )


def uses_ddp(trainer: Any) -> bool:
    sharded = trainer.is_fsdp_enabled or getattr(trainer, "is_distributed_loading_by_transformers", False)
    return (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and (trainer.args.world_size > 1 and not sharded)
    )


def _use_fsdp2(args: Any) -> str:
    if args.fsdp:
        return "fsdp=True has had no effect, because Accelerate shards only on accelerators. Use gradients='native'."
    return (
        "Shard the model instead, with TrainingArguments(fsdp=True, fsdp_config={'version': 2, "
        "'state_dict_type': 'SHARDED_STATE_DICT'}, bf16=False)."
    )


def _try_optimizer(setup: Setup, group: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """So that a misspelt option stops the program now. Returns the defaults."""
    param = nn.Parameter(torch.zeros(2, 2, dtype=torch.bfloat16))
    return setup.optimizer_class([{**group, "params": [param]}], **keywords).defaults  # type: ignore[call-arg]
