"""A Hugging Face model without its weights, and a batch to run it on."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from halfstep.errors import ConfigError

_ATTENTION = "halfstep_plan"
_DEFAULT_IMAGE_SIZE = 224


def empty_model(name: str) -> Any:
    """On the meta device, from the name of a model, its folder or its config.json."""
    try:
        config = _read_config(name)
        known = [getattr(transformers, each, None) for each in config.architectures or ()]
        cls = next(filter(None, known), None)
        with torch.device("meta"):
            model = cls(config) if cls else transformers.AutoModelForCausalLM.from_config(config)
    except json.JSONDecodeError as error:
        raise ConfigError(f"The config of {name} is not valid JSON. {error}.") from None
    except Exception as error:  # transformers has no one kind of error for a bad config
        cause = " ".join(str(error).split())[:400]
        raise ConfigError(f"Cannot build a model from {name}: {cause}") from error
    transformers.AttentionInterface.register(_ATTENTION, _fused_attention)
    if model.config._attn_implementation == "sdpa":
        model.set_attn_implementation(_ATTENTION)
    return model.float().train()


def _read_config(name: str) -> Any:
    path = Path(name).expanduser()
    if not (path.exists() or path.suffix == ".json" or path.is_absolute() or name.startswith(".")):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    values = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
    if not isinstance(values, dict) or "model_type" not in values:
        raise ValueError("It has no model_type, so it is not the config.json of a model.")
    if (kind := values["model_type"]) not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers does not know the model_type {kind!r}. Check its spelling, upgrade transformers, or build "
            "the model on the meta device yourself and call halfstep.plan_memory."
        )
    return transformers.CONFIG_MAPPING[kind].from_dict(values)


def _fused_attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
    """A GPU's attention keeps no square of the sequence's length. A mask or dropout on fake CPU tensors would."""
    options.update(attention_mask=None, dropout=0.0)
    return sdpa_attention_forward(module, query, key, value, **options)


def takes_text(model: Any) -> bool:
    return bool(model.main_input_name == "input_ids")


def longest_sequence(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


class Batch(NamedTuple):
    size: int
    length: int
    checkpointing: bool

    def loss(self, model: Any) -> Tensor:
        if self.checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        if model.main_input_name == "pixel_values":
            side = getattr(model.config, "image_size", _DEFAULT_IMAGE_SIZE)
            sides = (side, side) if isinstance(side, int) else side
            images = torch.zeros(self.size, model.config.num_channels, *sides, dtype=torch.bfloat16)
            return model(images)[0].float().mean()
        if not takes_text(model):
            raise ValueError(f"it takes {model.main_input_name}, for which halfstep.plan_memory needs your own loss")
        tokens = torch.zeros(self.size, self.length, dtype=torch.long)
        if model.get_output_embeddings() is None:
            return model(tokens)[0].float().mean()
        return model(tokens, labels=tokens, **({"use_cache": False} if model.can_generate() else {})).loss
