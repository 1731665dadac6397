"""What each parameter is to its model: a bias or norm, part of an embedding or the output layer, or a hidden matrix.

A parametrization, such as weight normalisation, and an adapter, such as LoRA, keep their parameters in modules of
their own. Those count as the parameters of the layer that they modify, unless `see_through` is false.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

# The last part of a name, without ".weight".
_EMBEDDING = re.compile(r"(^|_)(emb|embed|embeds|embeddings?|wte|wpe|pos|positions?|tokens?)(_|\d|$)|^shared$")
_OUTPUT = re.compile(r"(^|_)(head|classifier|score|unembed|logits|outputs?)$")
_NORM_CLASS = re.compile(r"Norm(\dd)?$")  # most libraries define their own RMSNorm, so no base class will do
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# What torch's parametrizations and PEFT's adapters make of a name, and how to undo that.
_RENAMINGS = [
    (re.compile(r"\bparametrizations\.(\w+)\..*"), r"\1"),
    (re.compile(r"\bweight_(g|v|orig)$"), "weight"),
    (re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\b"), ""),
    (re.compile(r"\.(lora_embedding|trainable_tokens)_.*"), ".embedding"),
    (re.compile(r"\.lora_[AB]\b.*"), ".weight"),
]


@dataclass(frozen=True)
class Role:
    #: "edge" is an embedding, an output layer, or a vector in more dimensions, such as a class token of (1, 1, 768).
    kind: Literal["bias_or_norm", "edge", "hidden"]
    is_conv1d: bool = False  # its three dimensions are one matrix, and not a stack of them
    outputs_in_columns: bool = False


@dataclass(frozen=True)
class _Use:
    """One place where a model has a parameter."""

    holder: nn.Module  # the module that registers it
    layer: nn.Module  # the holder, or the module that the holder modifies
    layer_name: str


def roles_in(model: nn.Module, see_through: bool = True) -> Iterator[tuple[str, Tensor, Role]]:
    """Each trainable parameter, with its name and its role."""
    uses = _uses_in(model, see_through)
    outputs = _output_parameters(model, uses)
    for name, param in model.named_parameters():
        if not param.requires_grad:
            continue
        plain = _unwrapped(name) if see_through else name
        modules = [module for use in uses[id(param)] for module in (use.holder, use.layer)]
        if _is_bias_or_norm(plain, param, uses[id(param)]):
            yield name, param, Role("bias_or_norm")
        elif id(param) in outputs or any(map(_is_embedding, modules)) or not is_matrix(plain, param):
            yield name, param, Role("edge")
        elif layer := next((module for module in modules[:2] if isinstance(module, _LAYERS)), None):
            is_conv1d = len(getattr(layer, "kernel_size", ())) == 1
            yield name, param, Role("hidden", is_conv1d and _dims(param) != 2)
        else:
            guess = role_by_name(name, param, see_through)
            # GPT-2's layers in transformers keep their outputs in columns.
            by_columns = any(kind.__name__ == "Conv1D" for kind in type(modules[1]).__mro__)
            yield name, param, Role(guess.kind, guess.is_conv1d, by_columns)


def biases_and_norms(model: nn.Module) -> set[int]:
    """The ids of the parameters whose role is "bias_or_norm", which recipes spare from weight decay."""
    uses = _uses_in(model, see_through=True)
    named = model.named_parameters()
    return {id(param) for name, param in named if _is_bias_or_norm(_unwrapped(name), param, uses[id(param)])}


def role_by_name(name: str | None, param: Any, see_through: bool = True) -> Role:
    """A guess, for a parameter whose module is not known."""
    name = _unwrapped(name or "") if see_through else name or ""
    if _is_bias(name) or not isinstance(param, Tensor) or _dims(param) in (0, 1):
        return Role("bias_or_norm")
    parts = [part for part in name.lower().split(".") if part != "weight"] or [""]
    own = next((part for part in reversed(parts) if not part.isdigit()), "")
    if not is_matrix(name, param) or _EMBEDDING.search(own) or (_OUTPUT.search(own) and not _is_in_block(parts)):
        return Role("edge")
    return Role("hidden", "conv" in own and _dims(param) == 3)


def is_matrix(name: str, param: Any) -> bool:
    """Whether two of its dimensions are longer than 1. A lazy parameter has only its name to go by."""
    if _is_bias(name) or not isinstance(param, Tensor):
        return False
    return is_lazy(param) or sum(size != 1 for size in param.shape) >= 2


def _uses_in(model: nn.Module, see_through: bool) -> dict[int, list[_Use]]:
    """By the id of each parameter."""
    uses = defaultdict(list)
    modules = dict(model.named_modules())
    for path, holder in modules.items():
        layer_name, layer = _modified_layer(path, modules) if see_through else (path, holder)
        for param in holder.parameters(recurse=False):
            uses[id(param)].append(_Use(holder, layer, layer_name))
    return uses


def _modified_layer(path: str, modules: Mapping[str, nn.Module]) -> tuple[str, nn.Module]:
    """The layer, and its name, that the module at `path` is a part of. For most modules that is the module itself."""
    parts = path.split(".")
    for depth, part in enumerate(parts):
        name = ".".join(parts[:depth])
        outer = modules[name]
        is_container = depth == len(parts) - 1 and isinstance(modules[path], nn.ParameterDict | nn.ParameterList)
        if _base_of(outer) is not outer or is_container or (part == "parametrizations" and is_parametrized(outer)):
            return _unwrapped(name), _base_of(outer)
    return _unwrapped(path), _base_of(modules[path])


def _base_of(module: nn.Module) -> nn.Module:
    base = getattr(module, "base_layer", None)
    return _base_of(base) if isinstance(base, nn.Module) else module


def _output_parameters(model: nn.Module, uses: Mapping[int, list[_Use]]) -> set[int]:
    """Of the layers that the model declares, ties to an embedding or names so; or else of its last outside a block."""
    layers: dict[str, set[int]] = defaultdict(set)
    for key, places in uses.items():
        for use in places:
            if isinstance(use.layer, _LAYERS):
                layers[use.layer_name].add(key)
    embedded = {key for key, places in uses.items() if any(_is_embedding(use.layer) for use in places)}
    loose = {name: keys for name, keys in layers.items() if not _is_in_block(name.split("."))}
    getters = [module.get_output_embeddings for module in model.modules() if hasattr(module, "get_output_embeddings")]
    declared = [layer for getter in getters if isinstance(layer := getter(), nn.Module)]  # type: ignore[operator]
    found = [set(map(id, layer.parameters())) for layer in declared]
    found += [keys for keys in layers.values() if keys & embedded]
    found += [keys for name, keys in loose.items() if _OUTPUT.search(name.rpartition(".")[2].lower())]
    return set().union(*found or (list(loose.values())[-1:] if len(layers) > 1 else []))


def _unwrapped(name: str) -> str:
    for pattern, replacement in _RENAMINGS:
        name = pattern.sub(replacement, name)
    return name


def _is_in_block(parts: list[str]) -> bool:
    """True for "layers.3.mlp", and false for the layer "3" of a Sequential."""
    return any(map(str.isdigit, parts[:-1]))


def _is_bias_or_norm(name: str, param: Tensor, uses: list[_Use]) -> bool:
    kinds = (kind for use in uses for module in (use.holder, use.layer) for kind in type(module).__mro__)
    return _is_bias(name) or _dims(param) in (0, 1) or any(_NORM_CLASS.search(kind.__name__) for kind in kinds)


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def _is_bias(name: str) -> bool:
    own = name.rpartition(".")[2]
    return own.startswith("bias") or own.endswith("bias")


def _dims(param: Tensor) -> int | None:
    return None if is_lazy(param) else param.dim()
