"""Rewrites the tables of keys in keys.md from the config dataclasses: `python docs/update_keys.py`."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import halfstep.conf  # noqa: F401  (registers the built-in options)
from halfstep.training.settings.dotted import REGISTRIES, plain_sections

PAGE = Path(__file__).with_name("keys.md")
MARKER = "<!-- docs/update_keys.py writes everything below. -->\n"

# The trainer's own keys carry their meanings. These belong to classes that are also used without it.
# Each is under its section, or under the name of the one option for which it holds.
MEANINGS = {
    "optimizer.moments": "How the [moments](precision.md#moments) are stored",
    "optimizer.weights": "How a 16-bit weight's [low bits](precision.md#weights) are kept",
    "optimizer.gradients": "`native`, `fp32`, `int8` or `release`. Null is [automatic](recipes.md#larger-batches)",
    "optimizer.ema_decay": "Keeps a [moving average](averaging.md) of the weights, and validates it too",
    "optimizer.ema_storage": "`fp32`, or `offset` in two bytes",
    "optimizer.ema_warmup": "Starts that average with a [lower decay](averaging.md), so that it follows a short run",
    "optimizer.second_moment": "`full`, or `factored` into rows and columns. The Adams can be factored",
    "optimizer.offload": "Keeps the state in the host's memory",
    "optimizer.offload_buffer_mb": "The most GPU memory, in megabytes, that offloaded state passes through",
    "optimizer.rounding": "How values are rounded to a narrow format: `stochastic` or `nearest`",
    "optimizer.backend": "`fused` insists on the kernels, `portable` uses torch's operations, and `auto` chooses",
    "optimizer.weight_decay": "Applies to every parameter, unless a [group](recipes.md#parameter-groups) differs",
    "optimizer.adam_betas": "How slowly the averages of the gradient and of its square forget: `betas` in Python",
    "optimizer.adam_eps": "Is added to the divisor, so that it is never zero: `eps` in Python",
    "optimizer.use_old_adam": "Short for `optimizer.backend=portable`",
    "optimizer.fp16_adam_stats": "Short for `optimizer.moments=fp16`",
    "optimizer.cautious_decay": "Decays a weight only where its step also moves it toward zero",
    "optimizer.amsgrad": "Divides by the largest second moment so far",
    "optimizer.maximize": "Steps up the gradient instead of down",
    "optimizer.bias_correction": "Makes up for the moments' start at zero",
    "optimizer.momentum": "How much of the last step's direction is kept",
    "optimizer.nesterov": "Uses Nesterov's form of the momentum",
    "anyprecision_adamw.use_kahan_summation": "Keeps a 16-bit weight's low bits, as `optimizer.weights=kahan` does",
    "anyprecision_adamw.momentum_dtype": "The dtype of the first moment, unless `optimizer.moments` is set",
    "anyprecision_adamw.variance_dtype": "The dtype of the second moment, unless `optimizer.moments` is set",
    "anyprecision_adamw.compensation_buffer_dtype": "The dtype in which Kahan summation keeps the low bits",
    "jukebox_adam.eps_inside_sqrt": "Adds `optimizer.adam_eps` before the square root, not after it",
    "lamb.adam_w_mode": "Adds the weight decay to the step. If false, it is added to the gradient",
    "lamb.grad_averaging": "If false, the gradient enters the first moment in full, without the factor 1 - beta1",
    "lamb.use_nvlamb": "Scales each tensor's step by its norm even where there is no weight decay",
    "adafactor.eps": "The first is added to the squared gradient. The second is the least scale of `scale_parameter`",
    "adafactor.clip_threshold": "The largest root mean square of a tensor's step, before the learning rate",
    "adafactor.decay_rate": "Sets the second moment's beta at update t to 1 - t^decay_rate",
    "adafactor.beta1": "The decay of an average of the steps. Null keeps none",
    "adafactor.scale_parameter": "Multiplies the learning rate by the root mean square of each tensor",
    "adafactor.relative_step": "Uses the rate min(0.01, 1 / sqrt(t)) at update t, and ignores `optimization.lr`",
    "adafactor.warmup_init": "Replaces that 0.01 with t / 1,000,000",
    "lion.betas": "The momentum's share of each step, and how slowly the momentum forgets",
    "sgd.dampening": "The share of each gradient that is left out of the momentum",
    "muon.ns_coefficients": "The three numbers of the iteration that orthogonalises a step, or `polar_express`",
    "muon.ns_steps": "How many times that iteration runs",
    "muon.row_beta": "Divides each row of the step by its recent size, averaged with this decay (NorMuon)",
    "muon.eps": "The least norm that the momentum is divided by",
    "muon.adjust_lr_fn": "How a matrix's shape scales its step: `original`, or `match_rms_adamw`, which null means",
    "muon.matmul_dtype": "The dtype of the iteration: `bf16`, `fp32`, or `auto` for bf16 where that is fast",
    "muon.split": "Cuts fused weights into their matrices, as in `{'*.qkv': 3}`",
    "muon.see_through": "Gives an adapter or a parametrization the algorithm of the layer that it belongs to",
    "muon.adamw": "Patterns of the matrices that AdamW trains, besides embeddings, the output layer and vectors",
    "muon.adamw_lr": "AdamW's peak learning rate. Null means `optimization.lr`",
    "muon.betas": "AdamW's `betas`",
    "muon.adam_eps": "AdamW's `eps`",
    "scaler.init_scale": "The first loss scale",
    "scaler.scale_window": "Clean steps before the scale grows. At most 1,000,000,000,000",
    "scaler.min_scale": "The scale never falls below this",
    "scaler.scale_factor": "Multiplies the scale when it grows. `fairseq` also divides by it",
    "scaler.tolerance": "The share of steps that must overflow before the scale falls",
    "scaler.threshold": "An overflow does not lower the scale below this",
    "scaler.hysteresis": "How many overflows it takes to halve the scale",
    "scaler.consecutive_hysteresis": "Counts only overflows that come in a row",
}

FAIRSEQ_ADAMS = ["adam", "fused_adam", "legacy_adam", "tpu_adam"]
ADAMS = [*FAIRSEQ_ADAMS, "adamw", "anyprecision_adamw", "jukebox_adam"]
# A key stands in the first table whose optimizers all have it.
FAMILIES = {"The Adams and lamb": [*ADAMS, "lamb"], "The Adams": ADAMS, ", ".join(FAIRSEQ_ADAMS): FAIRSEQ_ADAMS}

Fields = dict[str, dict[str, dataclasses.Field[Any]]]  # by key, and then by option


def updated_page() -> str:
    lines = []
    for section, schema in plain_sections().items():
        lines += ["", f"## {section}", "", *table(section, fields_of({"": schema}), [""])]
    for registry in REGISTRIES:
        built_in = [name for name in registry.names() if registry[name].built_in]
        choices = ", ".join(f"`{name}`" for name in built_in)
        lines += ["", f"## {registry.group}", "", f"`{registry.group}=` takes {choices}."]
        fields = fields_of({name: registry[name].dataclass for name in built_in})
        if registry.group == "optimizer":
            lines += optimizer_tables(fields, built_in)
        else:
            lines += ["", *table(registry.group, fields, built_in)]
    return PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + "\n".join(lines) + "\n"


def fields_of(schemas: dict[str, type]) -> Fields:
    fields: Fields = {}
    for option, schema in schemas.items():
        for field in dataclasses.fields(schema):
            if field.name != "_name":
                fields.setdefault(field.name, {})[option] = field
    return fields


def optimizer_tables(fields: Fields, names: list[str]) -> Iterator[str]:
    for title, members in {"Every optimizer": names, **FAMILIES, **{name: [name] for name in names}}.items():
        shared = [key for key, by_option in fields.items() if by_option.keys() >= set(members)]
        own = {key: {name: fields[key].pop(name) for name in members} for key in shared}
        if own:
            yield from ("", f"### {title}", "", *table("optimizer", own, members))


def table(section: str, fields: Fields, options: list[str]) -> Iterator[str]:
    yield from ("| Key | Default | Meaning |", "|---|---|---|")
    for name, by_option in sorted(fields.items(), key=lambda item: -len(item[1])):
        option, field = next(iter(by_option.items()))
        meaning = field.metadata.get("meaning") or MEANINGS.get(f"{option}.{name}") or MEANINGS[f"{section}.{name}"]
        limit = f". At most {field.metadata['most']:,}" if field.metadata.get("most") else ""
        yield f"| `{section}.{name}` | {defaults(by_option, set(options))} | {meaning}{limit} |"


def defaults(by_option: dict[str, dataclasses.Field[Any]], everyone: set[str]) -> str:
    """Names the options that have each default. If all have the key, the most common default needs no names."""
    options: dict[str, list[str]] = {}
    for option, field in by_option.items():
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        text = "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
        options.setdefault(f"`{text}`", []).append(option)
    ordered = sorted(options.items(), key=lambda item: -len(item[1]))
    parts = [f"{value} for {listed(names, everyone)}" for value, names in ordered]
    return "; ".join([ordered[0][0], *parts[1:]] if by_option.keys() == everyone else parts)


def listed(names: list[str], everyone: set[str]) -> str:
    others = sorted(everyone - set(names))
    return f"all but {', '.join(others)}" if len(others) + 2 < len(names) else ", ".join(names)


if __name__ == "__main__":
    PAGE.write_text(updated_page(), encoding="utf-8")
