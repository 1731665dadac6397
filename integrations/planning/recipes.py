"""A planned job as the lines to paste into a plain loop or a Hugging Face script. Both start from `model`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import halfstep.optimizers
from halfstep.integrations.accumulation import plan_accumulation
from halfstep.integrations.planning.plan import PlannedSetting
from halfstep.integrations.planning.pretrained import Job
from halfstep.integrations.streaming.units import find_layers
from halfstep.optimizers import OPTIMIZERS, Muon


def lines_to_paste(
    model: Any, row: PlannedSetting, job: Job, *, optimizer: str, frozen: Sequence[str], batches: int, ranks: int
) -> dict[str, str]:
    """Returns the code for each place. `frozen` has the patterns of `--freeze`."""
    freezing = list(_freezing(model, frozen))
    return {
        "loop": "\n".join([*freezing, *_loop(model, row, job, optimizer, ranks)]),
        "use_halfstep": "\n".join([*freezing, *_trainer(row, job, optimizer, batches, ranks)]),
    }


def _freezing(model: Any, frozen: Sequence[str]) -> Iterator[str]:
    if frozen:
        yield "import fnmatch"
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for pattern in (each for given in frozen for each in (given, f"{given}.*")):
        if any(fnmatchcase(name, pattern) for name in names):
            yield f"for name in fnmatch.filter(dict(model.named_parameters(remove_duplicate=False)), {pattern!r}):"
            yield "    model.get_parameter(name).requires_grad_(False)"


def _loop(model: Any, row: PlannedSetting, job: Job, optimizer: str, ranks: int) -> Iterator[str]:
    yield "halfstep.cast_model(model).train()"
    if job.checkpointing:
        yield 'model.gradient_checkpointing_enable({"use_reentrant": False})'
    if row.stream_weights:
        yield "halfstep.stream_weights(model)"
    elif ranks > 1:
        kinds = sorted({type(layer).__name__ for layer in find_layers(model)})
        yield f"for unit in [*(m for m in model.modules() if type(m).__name__ in {json.dumps(kinds)}), model]:"
        yield "    torch.distributed.fsdp.fully_shard(unit)"
    else:
        yield "model.cuda()"
    cls = OPTIMIZERS[optimizer].cls
    params = "model" if issubclass(cls, Muon) else "model.parameters()"
    if getattr(halfstep.optimizers, cls.__name__, None) is cls:
        yield _call(f"optimizer = halfstep.{cls.__name__}", [params], row.options)
    else:
        yield _call("optimizer = halfstep.build_optimizer", [_python(optimizer), params], row.options)


def _trainer(row: PlannedSetting, job: Job, optimizer: str, batches: int, ranks: int) -> Iterator[str]:
    yield "from halfstep.integrations.hugging_face import use_halfstep"
    arguments: dict[str, Any] = {"per_device_train_batch_size": job.size, "gradient_checkpointing": job.checkpointing}
    options = {"dtype": "bf16", **row.options}
    if batches > 1:
        arguments["gradient_accumulation_steps"] = batches
    if "gradients" not in options and plan_accumulation(None, batches).is_exact:
        options["gradients"] = "native"  # or it would sum in fp32, which this row has no room for
    if row.stream_weights:
        options["stream_weights"] = True
        yield "halfstep.stream_weights(halfstep.cast_model(model))  # or the trainer would move it to the GPU"
    elif ranks > 1:
        arguments.update(fsdp=True, fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}, bf16=False)
    if job.chunked:
        yield _call("arguments = SFTConfig", ['"output"'], {**arguments, "max_length": job.length})
    else:
        yield _call("arguments = TrainingArguments", ['"output"'], arguments)
    yield f"trainer = {'SFTTrainer' if job.chunked else 'Trainer'}(model, arguments, train_dataset=dataset)"
    yield _call("use_halfstep", ["trainer"] if optimizer == "adamw" else ["trainer", _python(optimizer)], options)


def _call(function: str, arguments: Sequence[str], keywords: Mapping[str, Any]) -> str:
    named = [f"{name}={_python(value)}" for name, value in keywords.items()]
    return f"{function}({', '.join([*arguments, *named])})"


def _python(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)
