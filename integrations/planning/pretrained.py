"""A Hugging Face model without its weights, and a job to run it on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from halfstep.errors import ConfigError
from halfstep.integrations.planning.chunked_loss import chunked_loss
from halfstep.integrations.planning.configs import model_class, read_config

MOST_TENSORS = 10_000
MOST_PARAMETERS = 10**13
_ATTENTION = "halfstep_plan"
_DEFAULT_IMAGE_SIZE = 224
_USUAL_LENGTH = 2048


def empty_model(name: str) -> Any:
    """Builds it on the meta device, from the name of a model, its folder or its config.json."""
    tensors = itertools.count(1)

    def count_tensor(*_: Any) -> None:
        if next(tensors) > MOST_TENSORS:
            raise ConfigError(f"It has over {MOST_TENSORS:,} weight tensors, the most that can be planned.")

    try:
        config = read_config(name)
        cls = model_class(config.architectures)
        with torch.device("meta"), register_module_parameter_registration_hook(count_tensor):
            model = (
                cls(config) if cls else transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
            )
        if sum(param.numel() for param in model.parameters()) > MOST_PARAMETERS:
            raise ConfigError(f"It has over {MOST_PARAMETERS:,} parameters, the most that can be planned.")
    except Exception as error:  # transformers has no one kind of error for a bad config
        raise ConfigError(f"Cannot build a model from {name}: {str(error)[:400] or type(error).__name__}") from error
    transformers.AttentionInterface.register(_ATTENTION, _fused_attention)
    if model.config._attn_implementation == "sdpa":
        model.set_attn_implementation(_ATTENTION)
    return model.float().train()


def _fused_attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
    """A GPU's attention keeps no square of the sequence's length. A mask or dropout on fake CPU tensors would."""
    options.update(attention_mask=None, dropout=0.0)
    return sdpa_attention_forward(module, query, key, value, **options)


def takes_text(model: Any) -> bool:
    return bool(model.main_input_name == "input_ids")


def predicts_tokens(model: Any) -> bool:
    return takes_text(model) and isinstance(model.get_output_embeddings(), nn.Linear)


def longest_sequence(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def encoders_beside_text(model: Any) -> list[str]:
    """Returns the other inputs that a model of text has encoders for: "image", "audio" or "video"."""
    declared = getattr(model, "input_modalities", ())
    kinds = {declared} if isinstance(declared, str) else set(declared)
    for kind, part in ("image", "vision_config"), ("audio", "audio_config"):
        if getattr(model.config, part, None) is not None:
            kinds.add(kind)
    return [kind for kind in ("image", "audio", "video") if kind in kinds and takes_text(model)]


def image_shape(config: Any, default: int | None = None) -> tuple[int, ...] | None:
    """Returns the channels, height and width that the config states."""
    side = getattr(config, "image_size", None) or default
    sides = (side, side) if isinstance(side, int) else side
    return sides and (getattr(config, "num_channels", 3), *sides)


class Job(NamedTuple):
    """What one batch is, and how its loss is computed."""

    size: int
    length: int
    checkpointing: bool
    chunked: bool
    image: tuple[int, ...] | None = None  # the shape of the one that goes with each sequence

    def loss(self, model: Any) -> Tensor:
        if self.checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        if model.main_input_name == "pixel_values":
            return model(self._images(image_shape(model.config, _DEFAULT_IMAGE_SIZE)))[0].float().mean()
        if not takes_text(model):
            raise ValueError(f"it takes {model.main_input_name}, for which halfstep.plan_memory needs your own loss")
        if self.image is None:
            return self._text_loss(model)
        # The encoder runs first, so that its activations last through the backward pass of the text.
        encoded = model.get_image_features(pixel_values=self._images(self.image))
        features = getattr(encoded, "pooler_output", encoded)
        return sum(part.mean() for part in ([features] if torch.is_tensor(features) else features)) + self._text_loss(
            model
        )

    def _images(self, shape: Any) -> Tensor:
        return torch.zeros(self.size, *shape, dtype=torch.bfloat16)

    def _text_loss(self, model: Any) -> Tensor:
        tokens = torch.zeros(self.size, self.length, dtype=torch.long)
        if model.get_output_embeddings() is None:
            return model(tokens)[0].float().mean()
        options = {"use_cache": False} if model.can_generate() else {}
        if self.chunked:
            return chunked_loss(model.base_model(tokens, **options)[0], model.get_output_embeddings().weight)
        return model(tokens, labels=tokens, **options).loss


def job_for(model: Any, size: int, length: int | None, checkpointing: bool, chunked: bool) -> Job:
    """Returns the job that was asked for, with an image for each sequence if the model says how large one is."""
    name = type(model).__name__
    if checkpointing and not model.supports_gradient_checkpointing:
        raise ConfigError(f"{name} cannot checkpoint its activations. Leave out --checkpointing.")
    if chunked and (model.config.is_encoder_decoder or not predicts_tokens(model)):
        raise ConfigError(f"--loss chunked is for causal language models, and {name} is none.")
    image = image_shape(getattr(model.config, "vision_config", None)) if takes_text(model) else None
    length = length or min(_USUAL_LENGTH, longest_sequence(model) or _USUAL_LENGTH)
    if length < 1:
        raise ConfigError(f"The config's max_position_embeddings is {length}. Correct it, or give --sequence-length.")
    return Job(size, length, checkpointing, chunked, image)


def notes_on(model: Any, job: Job) -> Iterator[str]:
    """Yields what the plan takes for granted about this model, or leaves out."""
    if getattr(model.config, "quantization_config", None):
        yield "The config is that of a quantized model. This plan trains all its weights in bf16."
    if job.image:
        yield f"Each sequence has one image of {job.image[1]} x {job.image[2]} pixels. More images need more memory."
    if left_out := [kind for kind in encoders_beside_text(model) if not (kind == "image" and job.image)]:
        yield (
            f"The activations of {' and '.join(left_out)} inputs are not counted, only their encoders' weights and "
            "state. To count them, give halfstep.plan_memory your own loss."
        )
