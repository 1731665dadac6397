"""Rewrites the tables of keys in configuration.md from the config dataclasses: `python docs/update_keys.py`."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import halfstep.conf  # noqa: F401  (registers the built-in options)
from halfstep.training.settings.dotted import REGISTRIES, plain_sections

PAGE = Path(__file__).with_name("configuration.md")
MARKER = "<!-- docs/update_keys.py writes everything below. -->\n"

# The trainer's own keys carry their meanings. These belong to classes that are also used without it.
MEANINGS = {
    "optimizer.moments": "How the moments are stored. See [Choosing a precision](precision.md)",
    "optimizer.weights": "How a 16-bit weight's low bits are kept. See [Choosing a precision](precision.md)",
    "optimizer.gradients": "`native`, `fp32`, `int8` or `release`. Null is [automatic](recipes.md#larger-batches)",
    "optimizer.ema_decay": "Keeps a [moving average](recipes.md#a-moving-average-of-the-weights) of the weights",
    "optimizer.ema_storage": "`fp32`, or `offset` in two bytes",
    "optimizer.second_moment": "`full`, or `factored` into rows and columns",
    "optimizer.offload": "Keeps the state in the host's memory",
    "optimizer.offload_buffer_mb": "The most GPU memory that it passes through",
    "optimizer.rounding": "`stochastic` or `nearest`",
    "optimizer.backend": "`fused` insists on the kernels, `portable` uses torch's operations, and `auto` chooses",
    "optimizer.adam_betas": "The constructor's `betas`",
    "optimizer.adam_eps": "The constructor's `eps`",
    "optimizer.weight_decay": "Applies to every parameter, unless a [group](recipes.md#parameter-groups) differs",
    "optimizer.use_old_adam": "Short for `optimizer.backend=portable`",
    "optimizer.fp16_adam_stats": "Short for `optimizer.moments=fp16`",
    "scaler.init_scale": "The first loss scale",
    "scaler.scale_window": "Clean steps before the scale grows. At most 1,000,000,000,000",
    "scaler.min_scale": "The scale never falls below this",
}


def updated_page() -> str:
    lines = []
    for section, schema in plain_sections().items():
        lines += ["", f"### {section}", "", *table(section, {"": schema})]
    for registry in REGISTRIES:
        built_in = [name for name in registry.names() if registry[name].built_in]
        choices = ", ".join(f"`{name}`" for name in built_in)
        lines += ["", f"### {registry.group}", "", f"`{registry.group}=` takes {choices}.", ""]
        lines += table(registry.group, {name: registry[name].dataclass for name in built_in})
    return PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + "\n".join(lines) + "\n"


def table(section: str, schemas: dict[str, type]) -> Iterator[str]:
    fields: dict[str, dict[str, dataclasses.Field[Any]]] = {}
    for option, schema in schemas.items():
        for field in dataclasses.fields(schema):
            if field.name != "_name":
                fields.setdefault(f"{section}.{field.name}", {})[option] = field
    yield from ("| Key | Default | Meaning |", "|---|---|---|")
    for key, by_option in sorted(fields.items(), key=lambda item: -len(item[1])):
        metadata = next(iter(by_option.values())).metadata
        meaning = metadata.get("meaning") or MEANINGS.get(key, "")
        limit = f". At most {metadata['most']:,}" if metadata.get("most") else ""
        yield f"| `{key}` | {defaults(by_option, set(schemas))} | {meaning}{limit} |"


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
