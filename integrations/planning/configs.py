"""Reads a Hugging Face model's config without running any code of its own, and refuses one of an absurd size."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import transformers

from halfstep.errors import ConfigError
from halfstep.integrations.saving.reading import read_json

MOST_LAYERS = 256
# transformers makes lists and tables of some of these sizes, even for a model on the meta device.
_LIMITS = {
    re.compile(r"((n|num)_(\w+_)?(layer|block)s?|\w+coder_layers|depths?)"): MOST_LAYERS,
    re.compile(r"\w*(labels|heads?|experts)"): 2**20,
    re.compile(r"\w*(size|dim|embeddings|positions|channels|n_embd|d_model)s?"): 2**24,
}
# Each of these can name code on the Hub, which transformers would download and run.
_NAMING_CODE = re.compile(r"auto_map|custom_pipelines|_?(attn|experts)_implementation\w*")


def read_config(name: str) -> Any:
    """Returns the config of a model's name, its folder or its config.json."""
    path = Path(name).expanduser()
    if path.exists() or path.suffix == ".json" or path.is_absolute() or name.startswith("."):
        values = read_json(path / "config.json" if path.is_dir() else path)
    else:
        values = transformers.PreTrainedConfig.get_config_dict(name)[0]
    kind = values.get("model_type")
    if not isinstance(kind, str):
        raise ConfigError("It has no model_type, so it is not the config.json of a model.")
    is_known = kind in transformers.CONFIG_MAPPING
    if values.get("auto_map") and not (is_known and model_class(values.get("architectures"))):
        raise ConfigError(
            "It needs code of its own, which halfstep-plan never runs. Build the model on the meta device yourself, "
            "and call halfstep.plan_memory."
        )
    if not is_known:
        raise ConfigError(
            f"transformers does not know the model_type {kind!r}. Check its spelling, upgrade transformers, or build "
            "the model on the meta device yourself and call halfstep.plan_memory."
        )
    return transformers.CONFIG_MAPPING[kind].from_dict(_cleaned("", values))


def model_class(architectures: Any) -> Any:
    """Returns the first of these models that transformers has, or None."""
    members = (getattr(transformers, name, None) for name in architectures or ())
    return next(
        (cls for cls in members if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)), None
    )


def _cleaned(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _cleaned(name, part) for name, part in value.items() if not _NAMING_CODE.fullmatch(name)}
    if isinstance(value, list):
        return [_cleaned(key, part) for part in value]
    limit = next((limit for pattern, limit in _LIMITS.items() if pattern.fullmatch(key)), None)
    if limit is not None and isinstance(value, (int, float)) and value > limit:
        raise ConfigError(f"Its {key} is over {limit:,}, the most that can be planned.")
    return value
