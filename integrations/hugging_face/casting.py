"""Casts every model of a trainer's job, and lets their layers take inputs of another float dtype."""

from __future__ import annotations

import functools
import glob
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.optim.swa_utils import AveragedModel
from transformers import PreTrainedModel, Trainer
from transformers.pytorch_utils import Conv1D

from halfstep.integrations.casting import cast_model, is_plain_float
from halfstep.integrations.hugging_face.parameters import Parameters, other_modules
from halfstep.integrations.hugging_face.resizing import resize_heads_in_place
from halfstep.integrations.hugging_face.setup import Setup
from halfstep.integrations.wrappers import is_named_by, plain_model, plain_name

# These fail on an input whose dtype is not their weight's, so casting it there changes nothing that worked. Casting the
# whole batch would also round labels, advantages and timestamps.
_STRICT_LAYERS = (
    *(nn.Linear, nn.Bilinear, Conv1D, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase, nn.PReLU),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.LayerNorm, nn.GroupNorm),
)
_HOOKED = "_halfstep_casts_inputs"


class CastsModels(Trainer):
    halfstep_setup: Setup

    def call_model_init(self, *arguments: Any, **keywords: Any) -> nn.Module:
        model = super().call_model_init(*arguments, **keywords)
        cast_job(self, model, self.halfstep_setup)
        return model


def cast_job(trainer: Any, model: Any, setup: Setup) -> None:
    resize_heads_in_place(model)
    if setup.dtype is None:
        return
    names = Parameters(trainer, model)
    kept = {key for pattern in setup.keep_fp32 for key in names.matching(pattern, "keep_fp32")}
    modules = [
        plain_model(model),
        *(module for name, module in other_modules(trainer) if not _is_average(name, module)),
    ]
    for module in modules:
        # A reference model has the policy's names, and must compute as it does.
        in_fp32 = [
            glob.escape(plain_name(name))
            for name, param in module.named_parameters()
            if id(param) in kept or any(is_named_by(plain_name(name), pattern) for pattern in setup.keep_fp32)
        ]
        # Nothing trains or saves a reference, teacher or reward model, so their low bits would only fill the host.
        is_trained = module is modules[0] or module.training
        cast_model(module, setup.dtype, keep_fp32=in_fp32, keep_low_bits=is_trained)
        _cast_at_layers(module, mixed=bool(in_fp32))


def _is_average(name: str, module: nn.Module) -> bool:
    """A subclass's own moving average of the model would stop moving in 16 bits."""
    return isinstance(module, AveragedModel) or "ema" in name.lower().split("_")


def _cast_at_layers(model: nn.Module, mixed: bool) -> None:
    """`mixed` says that `keep_fp32` names some of its layers."""
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    # Their layers only ever see each other's outputs, and hooks on them all would slow generation.
    of_text = [] if mixed else [part for part in parts if _reads_only_text(part)]
    inside = {id(layer) for part in of_text for layer in part.modules()}
    heads = {id(part.get_output_embeddings()) for part in parts}
    narrow = next((layer for layer in model.modules() if _is_leaf_of(layer, 2)), None)
    for layer in model.modules():
        if vars(layer).get(_HOOKED):
            continue
        if isinstance(layer, PreTrainedModel):
            layer.register_forward_pre_hook(_cast_embeddings, with_kwargs=True)
        elif mixed and narrow is not None and _is_leaf_of(layer, 4):
            layer.register_forward_pre_hook(_cast_inputs)
            if id(layer) not in heads:  # the logits stay in fp32
                layer.register_forward_hook(functools.partial(_cast_output, narrow))
        elif id(layer) not in inside and isinstance(layer, _STRICT_LAYERS) and _has_float_weights(layer):
            layer.register_forward_pre_hook(_cast_inputs)
        else:
            continue
        vars(layer)[_HOOKED] = True


def _reads_only_text(model: PreTrainedModel) -> bool:
    is_stock = type(model).__module__.startswith("transformers.")
    modalities = getattr(model, "input_modalities", None)
    return is_stock and model.main_input_name == "input_ids" and modalities in ("text", ("text",), ["text"])


def _has_float_weights(layer: nn.Module) -> bool:
    params = list(layer.parameters())
    return bool(params) and all(map(is_plain_float, params))


def _is_leaf_of(layer: nn.Module, itemsize: int) -> bool:
    is_leaf = next(layer.children(), None) is None and _has_float_weights(layer)
    return is_leaf and all(param.itemsize == itemsize for param in layer.parameters())


def _like_weights(value: Any, layer: nn.Module) -> Any:
    """The dtype is looked up at each call, so a later `model.float()` is followed."""
    if isinstance(value, Tensor) and value.is_floating_point() and not torch.is_autocast_enabled(value.device.type):
        return value.to(next(layer.parameters()).dtype)
    return value._replace(data=_like_weights(value.data, layer)) if isinstance(value, PackedSequence) else value


def _cast_inputs(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(_like_weights(value, layer) for value in inputs)


def _cast_output(narrow_layer: nn.Module, layer: nn.Module, inputs: Any, output: Any) -> Any:
    return _like_weights(output, narrow_layer)


def _cast_embeddings(model: Any, inputs: Any, keywords: dict[str, Any]) -> Any:
    if keywords.get("inputs_embeds") is None:
        return None
    return inputs, {**keywords, "inputs_embeds": _like_weights(keywords["inputs_embeds"], model)}
