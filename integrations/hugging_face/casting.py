"""Casts every model of a trainer's job, and lets their layers take inputs of another float dtype."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel
from transformers import PreTrainedModel, Trainer
from transformers.pytorch_utils import Conv1D

from halfstep.integrations.casting import Cast, apply_cast, has_float_weights, is_plain_float, plan_cast
from halfstep.integrations.hugging_face import references
from halfstep.integrations.hugging_face.parameters import Parameters, other_modules
from halfstep.integrations.hugging_face.resizing import resize_heads_in_place
from halfstep.integrations.hugging_face.setup import Setup
from halfstep.integrations.layer_inputs import STRICT_LAYERS, cast_inputs, cast_inputs_of, like_weights, mark_once
from halfstep.integrations.wrappers import is_named_by, plain_model, plain_name

# Pickled models name their hooks: this one, `_cast_output` and `_cast_embeddings`.
_cast_inputs = cast_inputs


class CastsModels(Trainer):
    halfstep_setup: Setup

    def call_model_init(self, *arguments: Any, **keywords: Any) -> nn.Module:
        model = super().call_model_init(*arguments, **keywords)
        cast_job(self, model, self.halfstep_setup, plan_model_cast(self, model, self.halfstep_setup))
        return model


def plan_model_cast(trainer: Any, model: Any, setup: Setup) -> Cast:
    if setup.dtype is None:
        return Cast({})
    model = plain_model(model)
    return plan_cast(model, setup.dtype, _named_to_keep(Parameters(trainer, model), model, setup))


def cast_job(trainer: Any, model: Any, setup: Setup, cast: Cast) -> None:
    """`cast` is the plan for the trained model."""
    resize_heads_in_place(model)
    if setup.dtype is None:
        return
    model = plain_model(model)
    names = Parameters(trainer, model)
    apply_cast(model, cast, keep_low_bits=True)
    _cast_at_layers(model, _named_to_keep(names, model, setup))
    synced = references.synced_models(trainer)
    for name, module in other_modules(trainer):
        if _is_average(name, module):
            continue
        kept = _named_to_keep(names, module, setup)
        # The low bits of a model that never changes, such as a teacher, would only fill the host.
        changes = module.training or module in synced
        apply_cast(module, _like_policy(module, plan_cast(module, setup.dtype, kept), model, kept), changes)
        _cast_at_layers(module, kept)


def _named_to_keep(names: Parameters, module: nn.Module, setup: Setup) -> set[int]:
    """The ids of the module's parameters that `keep_fp32` names. A reference model has the policy's names."""
    in_job = {key for pattern in setup.keep_fp32 for key in names.matching(pattern, "keep_fp32")}
    return {
        id(param)
        for name, param in module.named_parameters()
        if id(param) in in_job or any(is_named_by(plain_name(name), pattern) for pattern in setup.keep_fp32)
    }


def _like_policy(module: nn.Module, cast: Cast, policy: nn.Module, kept: set[int]) -> Cast:
    """A frozen copy of the trained model must compute as that does, so not all its vectors count as constants."""
    originals = {plain_name(name): param for name, param in policy.named_parameters()}
    dtypes = dict(cast.dtypes)
    for name, param in module.named_parameters():
        original = originals.get(plain_name(name))
        if original is None or not original.requires_grad or original.itemsize != 2:
            continue
        if id(param) not in kept and is_plain_float(param) and param.dtype != original.dtype:
            dtypes[id(param)] = original.dtype
    return Cast(dtypes, cast.keeps_constants)


def _is_average(name: str, module: nn.Module) -> bool:
    """A subclass's own moving average of the model would stop moving in 16 bits."""
    return isinstance(module, AveragedModel) or "ema" in name.lower().split("_")


def _cast_at_layers(model: nn.Module, kept: set[int]) -> None:
    """`kept` has the ids of the parameters that `keep_fp32` names, which the model's code does not expect in fp32."""
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    # Their layers only ever see each other's outputs, and hooks on them all would slow generation.
    of_text = [] if kept else [part for part in parts if _reads_only_text(part)]
    inside = {id(layer) for part in of_text for layer in part.modules()}
    heads = {id(part.get_output_embeddings()) for part in parts}
    narrow = next((layer for layer in model.modules() if _is_leaf_of(layer, 2)), None)
    for layer in model.modules():
        if isinstance(layer, PreTrainedModel):
            if mark_once(layer, "_halfstep_casts_embeddings"):
                layer.register_forward_pre_hook(_cast_embeddings, with_kwargs=True)
        elif narrow is not None and _is_leaf_of(layer, 4) and not kept.isdisjoint(map(id, layer.parameters())):
            cast_inputs_of(layer)
            if id(layer) not in heads and mark_once(layer, "_halfstep_casts_output"):  # the logits stay in fp32
                layer.register_forward_hook(functools.partial(_cast_output, narrow))
        elif id(layer) not in inside and isinstance(layer, (*STRICT_LAYERS, Conv1D)) and has_float_weights(layer):
            cast_inputs_of(layer)


def _reads_only_text(model: PreTrainedModel) -> bool:
    is_stock = type(model).__module__.startswith("transformers.")
    modalities = getattr(model, "input_modalities", None)
    return is_stock and model.main_input_name == "input_ids" and modalities in ("text", ("text",), ["text"])


def _is_leaf_of(layer: nn.Module, itemsize: int) -> bool:
    is_leaf = next(layer.children(), None) is None and has_float_weights(layer)
    return is_leaf and all(param.itemsize == itemsize for param in layer.parameters())


def _cast_output(narrow_layer: nn.Module, layer: nn.Module, inputs: Any, output: Any) -> Any:
    return like_weights(output, narrow_layer)


def _cast_embeddings(model: Any, inputs: Any, keywords: dict[str, Any]) -> Any:
    if keywords.get("inputs_embeds") is None:
        return None
    return inputs, {**keywords, "inputs_embeds": like_weights(keywords["inputs_embeds"], model)}
