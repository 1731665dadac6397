"""The command line of `halfstep-plan`."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import math
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from omegaconf import OmegaConf

from halfstep.errors import ConfigError
from halfstep.integrations.planning.plan import RESERVE, Limits, MemoryPlan, Planner
from halfstep.integrations.planning.sizes import format_size, join_units
from halfstep.integrations.saving.reading import check_values
from halfstep.integrations.wrappers import matching_parameters
from halfstep.plugins import load_plugins
from halfstep.version import __version__

_LARGEST_COUNT = 2**24
_SET_ELSEWHERE = ("params", "lr", "max_grad_norm", "seed", "weight_decay")  # the lines to paste could not take them
_PLACES = {"loop": "In your own loop", "use_halfstep": "With Hugging Face's trainers"}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(join_units(sys.argv[1:] if argv is None else argv))
    try:
        answer, plan = _answer(arguments)
    except ConfigError as error:
        raise SystemExit(f"halfstep-plan: {' '.join(str(error).split())}") from None
    print(json.dumps(answer, indent=2) if arguments.json else "\n".join(_describe(answer, plan)))


def _answer(arguments: argparse.Namespace) -> tuple[dict[str, Any], MemoryPlan]:
    limits = Limits.of(arguments.memory, arguments.host_memory, arguments.reserve)
    if importlib.util.find_spec("transformers") is None:
        raise ConfigError("Reading a model's config needs transformers. Install it, or call halfstep.plan_memory.")
    from halfstep.integrations.planning import pretrained, recipes, search

    load_plugins()
    model = pretrained.empty_model(arguments.model)
    frozen = matching_parameters(model, arguments.freeze, "--freeze")
    for param in model.parameters():
        if id(param) in frozen:
            param.requires_grad_(False)
    job = pretrained.job_for(
        model, arguments.batch_size, arguments.sequence_length, arguments.checkpointing, arguments.loss == "chunked"
    )
    ranks = arguments.gpus
    planner = Planner(model, arguments.optimizer, arguments.accumulation > 1, dict(arguments.set), limits)
    stretches, problem = planner.trace(job.loss)
    if problem and job.image:
        job = job._replace(image=None)
        stretches, problem = planner.trace(job.loss)
    plan = planner.plan(stretches, ranks)
    plan.notes += filter(None, [problem, *pretrained.notes_on(model, job), *planner.notes(stretches, ranks)])
    if not (plan.best or problem) and (flags := search.flags_that_fit(planner, model, job, stretches, ranks)):
        plan.notes.append(f"It would fit with {flags}.")
    best = plan.best
    asked = {"optimizer": arguments.optimizer, "frozen": arguments.freeze}
    host = limits.host_for(ranks)
    answer = {
        "model": type(model).__name__,
        "parameters": sum(param.numel() for param in model.parameters()),
        "trained_parameters": sum(param.numel() for param in model.parameters() if param.requires_grad),
        "optimizer": arguments.optimizer,
        "batch_size": job.size,
        "sequence_length": job.length if pretrained.takes_text(model) else None,
        "loss": arguments.loss if pretrained.predicts_tokens(model) else None,
        "accumulation": arguments.accumulation,
        "checkpointing": job.checkpointing,
        "gpus": ranks,
        "memory_bytes": limits.device,
        "host_memory_bytes": None if math.isinf(host) else int(host),
        "reserve_bytes": limits.reserve,
        "activations_counted": problem is None,
        "rows": list(map(dataclasses.asdict, plan)),
        "best": best and plan.index(best),
        "notes": plan.notes,
        "paste": best
        and recipes.lines_to_paste(model, best, job, **asked, batches=arguments.accumulation, ranks=ranks),
    }
    return answer, plan


def _describe(answer: dict[str, Any], plan: MemoryPlan) -> Iterator[str]:
    length = answer["sequence_length"]
    work = [f"{answer['model']}, {answer['parameters']:,} parameters in bf16"]
    if answer["trained_parameters"] < answer["parameters"]:
        work.append(f"{answer['trained_parameters']:,} of them trained")
    work += [answer["optimizer"], f"batches of {answer['batch_size']}" + (f" x {length:,} tokens" if length else "")]
    if answer["accumulation"] > 1:
        work.append(f"{answer['accumulation']} for each step")
    if answer["checkpointing"]:
        work.append("activations checkpointed")
    if answer["loss"]:
        work.append("a chunked loss" if answer["loss"] == "chunked" else "a loss over full logits")
    yield ", ".join(work)
    memory = answer["memory_bytes"]
    host = answer["host_memory_bytes"]
    gpus = f"each of {answer['gpus']} GPUs under FSDP2" if answer["gpus"] > 1 else "one GPU"
    yield (
        f"Memory: {format_size(memory)} = {memory / 2**30:.1f} GiB = {memory:,} bytes on {gpus}"
        + ("" if host is None else f", and {format_size(host)} on the host")
        + f". Each row includes {format_size(answer['reserve_bytes'])} for CUDA's context."
    )
    yield f"\n{plan.table()}\n"
    yield plan.breakdown(_advice(answer))
    yield from plan.notes
    for place, lines in (answer["paste"] or {}).items():
        launch = f", under torchrun --nproc-per-node={answer['gpus']}" if answer["gpus"] > 1 else ""
        loss = ", which must compute the loss in chunks" if (place, answer["loss"]) == ("loop", "chunked") else ""
        yield f"\n{_PLACES[place]}{loss}{launch}. Load `model` as it was saved, and add your rate and clipping:"
        yield textwrap.indent(lines, "  ")


def _advice(answer: dict[str, Any]) -> dict[str, str]:
    """Names the flag for each part, among those that this job does not use yet."""
    smaller = "Lower --batch-size or --sequence-length."
    return {
        "activations": smaller if answer["checkpointing"] else "Try --checkpointing.",
        "logits": smaller if answer["loss"] == "chunked" else "If you use TRL, plan with --loss chunked.",
        "gradients": "Try --freeze for the embeddings and the output layer, or a row that frees gradients.",
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="halfstep-plan",
        usage="%(prog)s MODEL [options]",
        description="List the settings in which training a model fits in a GPU's memory.",
    )
    add = parser.add_argument
    add("--version", action="version", version=f"halfstep {__version__}")
    add("model", metavar="MODEL", help="a Hugging Face name, folder or config.json; only the config is read")
    add("--memory", metavar="SIZE", help="of one GPU, such as 24GB or 22.5GiB (default: this machine's GPU)")
    add("--batch-size", type=_count, default=1, metavar="N", help="on each GPU (default: 1)")
    add("--sequence-length", type=_count, metavar="N", help="(default: 2048, or the model's limit)")
    add("--accumulation", type=_count, default=1, metavar="N", help="batches for each step (default: 1)")
    add("--checkpointing", action="store_true", help="recompute each layer's activations during backward")
    add("--loss", choices=["full", "chunked"], default="full", help="the model's own (default), or TRL's")
    add("--freeze", action="append", default=[], metavar="PATTERN", help="weights to leave, such as '*embed_tokens'")
    add("--gpus", type=_count, default=1, metavar="N", help="that share the model under FSDP2 (default: 1)")
    add("--optimizer", default="adamw", metavar="NAME", help="such as muon, lion or adafactor (default: adamw)")
    add("--set", type=_option, action="append", default=[], metavar="KEY=VALUE", help="an option for every row")
    add("--host-memory", metavar="SIZE", help="that each GPU may use (default: its share of this machine's)")
    add("--reserve", default=RESERVE, metavar="SIZE", help=f"for CUDA's context and libraries (default: {RESERVE})")
    add("--json", action="store_true", help="print the plan for a program to read")
    return parser


def _count(text: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 20 and 1 <= int(text) <= _LARGEST_COUNT):
        raise argparse.ArgumentTypeError(f"give a whole number from 1 to {_LARGEST_COUNT:,}, not {text[:40]!r}")
    return int(text)


def _option(text: str) -> tuple[str, Any]:
    """The value is read as the trainer reads its own."""
    name, equals, value = text.partition("=")
    try:
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={value}"]))
        check_values(parsed)
    except Exception:  # YAML's tags fail in many ways
        parsed = None
    if not (equals and parsed):
        raise argparse.ArgumentTypeError(f"give an option and its value, such as ema_decay=0.999, not {text[:80]!r}")
    name = name.strip().removeprefix("optimizer.")
    if name in _SET_ELSEWHERE:
        raise argparse.ArgumentTypeError(f"{name} makes no difference to the memory, so leave it out")
    return name, parsed["value"]
