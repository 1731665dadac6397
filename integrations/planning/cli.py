"""The command line of `halfstep-plan`."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from omegaconf import OmegaConf
from yaml import YAMLError

from halfstep.errors import ConfigError
from halfstep.integrations.planning.plan import RESERVE, Limits, MemoryPlan, Planner
from halfstep.integrations.planning.recipes import lines_to_paste
from halfstep.integrations.planning.sizes import format_size, join_units
from halfstep.integrations.planning.tracing import Stretch
from halfstep.plugins import load_plugins

_USUAL_LENGTH, _SHORTEST = 2048, 64
_SET_ELSEWHERE = ("lr", "max_grad_norm", "seed", "weight_decay")  # the lines to paste could not take them


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(join_units(sys.argv[1:] if argv is None else argv))
    try:
        answer, plan = _answer(arguments)
    except ConfigError as error:
        raise SystemExit(f"halfstep-plan: {error}") from None
    print(json.dumps(answer, indent=2) if arguments.json else "\n".join(_describe(answer, plan)))


def _answer(arguments: argparse.Namespace) -> tuple[dict[str, Any], MemoryPlan]:
    limits = Limits.of(arguments.memory, arguments.host_memory, arguments.reserve)
    if importlib.util.find_spec("transformers") is None:
        raise ConfigError("Reading a model's config needs transformers. Install it, or call halfstep.plan_memory.")
    from halfstep.integrations.planning import pretrained

    load_plugins()
    model = pretrained.empty_model(arguments.model)
    length = arguments.sequence_length or min(_USUAL_LENGTH, pretrained.longest_sequence(model) or _USUAL_LENGTH)
    batch, ranks = pretrained.Batch(arguments.batch_size, length, arguments.checkpointing), arguments.gpus
    if batch.checkpointing and not model.supports_gradient_checkpointing:
        raise ConfigError(f"{type(model).__name__} cannot checkpoint its activations. Leave out --checkpointing.")
    planner = Planner(model, arguments.optimizer, arguments.accumulation > 1, dict(arguments.set), limits)
    stretches, problem = planner.trace(batch.loss)
    plan = planner.plan(stretches, ranks)
    plan.notes += filter(None, [problem, *planner.shortfall(stretches, ranks)])
    if getattr(model.config, "quantization_config", None):
        plan.notes.insert(0, "The config is that of a quantized model. This plan trains all its weights in bf16.")
    if not (plan.best or problem) and (flags := _flags_that_fit(planner, model, batch, stretches, ranks)):
        plan.notes.append(f"It would fit with {flags}.")
    best = plan.best
    paste = best and lines_to_paste(
        arguments.optimizer, best.options, arguments.accumulation, batch.checkpointing, ranks
    )
    answer = {
        "model": type(model).__name__,
        "parameters": sum(param.numel() for param in model.parameters()),
        "optimizer": arguments.optimizer,
        "batch_size": batch.size,
        "sequence_length": batch.length if pretrained.takes_text(model) else None,
        "accumulation": arguments.accumulation,
        "checkpointing": batch.checkpointing,
        "gpus": ranks,
        "memory_bytes": limits.device,
        "host_memory_bytes": limits.host,
        "reserve_bytes": limits.reserve,
        "activations_counted": problem is None,
        "rows": list(map(dataclasses.asdict, plan)),
        "best": best and plan.index(best),
        "notes": plan.notes,
        "paste": paste,
    }
    return answer, plan


def _flags_that_fit(planner: Planner, model: Any, batch: Any, stretches: Sequence[Stretch], ranks: int) -> str | None:
    """A smaller batch on these GPUs, or else the leanest batch on more, if that takes fewer than this batch would."""
    if smaller := _batch_that_fits(planner, model, batch, stretches, ranks):
        return _flags(smaller, batch)
    lean = batch._replace(size=1, checkpointing=bool(model.supports_gradient_checkpointing))
    if lean == batch:
        return None
    lean_stretches, problem = planner.trace(lean.loss)
    count = None if problem else planner.ranks_that_fit(lean_stretches, ranks)
    if count in (None, planner.ranks_that_fit(stretches, ranks)):
        return None
    return f"--gpus {count} {_flags(lean, batch)}"


def _batch_that_fits(planner: Planner, model: Any, batch: Any, stretches: Sequence[Stretch], ranks: int) -> Any:
    """Tries what costs only time first. A trace takes seconds, so sizes that are bound to fail are passed over."""
    share = planner.room_for(stretches, ranks)
    while 0 < share < 1:
        if model.supports_gradient_checkpointing and not batch.checkpointing:
            batch = batch._replace(checkpointing=True)
        elif batch.size > 1:
            batch = batch._replace(size=max(int(batch.size * share), 1))
        elif model.main_input_name == "input_ids" and batch.length * share >= _SHORTEST:
            batch = batch._replace(length=int(batch.length * share) // _SHORTEST * _SHORTEST)
        else:
            return None
        stretches, problem = planner.trace(batch.loss)
        share = 0 if problem else planner.room_for(stretches, ranks)
    return batch if share > 0 else None


def _flags(batch: Any, given: Any) -> str:
    flags = ("--batch-size {}", "--sequence-length {}", "--checkpointing")
    return " ".join(flag.format(new) for flag, new, old in zip(flags, batch, given, strict=True) if new != old)


def _describe(answer: dict[str, Any], plan: MemoryPlan) -> Iterator[str]:
    length, memory, host = answer["sequence_length"], answer["memory_bytes"], answer["host_memory_bytes"]
    work = [f"batches of {answer['batch_size']}" + (f" x {length:,} tokens" if length else "")]
    work += [f"{answer['accumulation']} for each step"] * (answer["accumulation"] > 1)
    work += ["activations checkpointed"] * answer["checkpointing"]
    yield f"{answer['model']}, {answer['parameters']:,} parameters in bf16, {answer['optimizer']}, {', '.join(work)}"
    gpus = f"each of {answer['gpus']} GPUs under FSDP2" if answer["gpus"] > 1 else "one GPU"
    yield (
        f"Memory: {format_size(memory)} = {memory / 2**30:.1f} GiB = {memory:,} bytes on {gpus}"
        + ("" if host is None else f", and {format_size(host)} on the host")
        + f". Each row includes {format_size(answer['reserve_bytes'])} for CUDA's context."
    )
    yield f"\n{plan}"
    if best := plan.best:
        parts = ", ".join(f"{name} {format_size(size)}" for name, size in best.parts.items() if size)
        offloaded = f" It needs {format_size(best.host_bytes)} on the host." if best.host_bytes else ""
        yield f"\nThe first that fits: {parts}.{offloaded}"
        yield "To use it, with your own learning rate and clipping:"
        yield from (f"  {where + ':':<14}{line}" for where, line in answer["paste"].items())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="halfstep-plan", description="List the settings in which training a model fits in a GPU's memory."
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, folder or config.json; only the config is read")
    add("--memory", metavar="SIZE", help="of one GPU, such as 24GB or 22.5GiB (default: this machine's GPU)")
    add("--batch-size", type=_count, default=1, metavar="N", help="on each GPU (default: 1)")
    add("--sequence-length", type=_count, metavar="N", help=f"(default: {_USUAL_LENGTH}, or the model's limit)")
    add("--accumulation", type=_count, default=1, metavar="N", help="batches for each step (default: 1)")
    add("--checkpointing", action="store_true", help="recompute each layer's activations during backward")
    add("--gpus", type=_count, default=1, metavar="N", help="that share the model under FSDP2 (default: 1)")
    add("--optimizer", default="adamw", metavar="NAME", help="such as muon, lion or adafactor (default: adamw)")
    add("--set", type=_option, action="append", default=[], metavar="KEY=VALUE", help="an option for every row")
    add("--host-memory", metavar="SIZE", help="that each GPU may offload to (default: no limit)")
    add("--reserve", default=RESERVE, metavar="SIZE", help=f"for CUDA's context and libraries (default: {RESERVE})")
    add("--json", action="store_true", help="print the plan for a program to read")
    return parser


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a positive whole number, not {text!r}")
    return int(text)


def _option(text: str) -> tuple[str, Any]:
    """The value is read as the trainer reads its own."""
    name, equals, value = text.partition("=")
    try:
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={value}"]))
    except YAMLError:
        parsed = None
    if not (equals and parsed):
        raise argparse.ArgumentTypeError(f"give an option and its value, such as ema_decay=0.999, not {text!r}")
    name = name.strip().removeprefix("optimizer.")
    if name in _SET_ELSEWHERE:
        raise argparse.ArgumentTypeError(f"{name} makes no difference to the memory, so leave it out")
    return name, parsed["value"]
