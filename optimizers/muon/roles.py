"""Tells a model's hidden matrices from its embeddings, output layer, biases and norms."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.parameter import is_lazy

from halfstep.optimizers.common.options import Group

# The last part of a name, without ".weight".
_EMBEDDING = re.compile(r"(^|_)(emb|embed|embeds|embeddings?|wte|wpe|pos|positions?|tokens?)(_|\d|$)|^shared$")
_OUTPUT = re.compile(r"(^|_)(head|classifier|score|unembed|logits|outputs?)$")
_NORM_CLASS = re.compile(r"Norm(\dd)?$")
_LAYERS = (nn.Linear, _ConvNd)


def by_shape_and_name(name: str | None, param: Any) -> Group:
    """The group options for a parameter whose module is not known."""
    parts = [part for part in (name or "").lower().split(".") if part != "weight"] or [""]
    own = next((part for part in reversed(parts) if not part.isdigit()), "")
    is_output = _OUTPUT.search(own) and not _is_in_block(parts)
    if not is_matrix(name or "", param) or _EMBEDDING.search(own) or is_output:
        return {"algorithm": "adamw"}
    return {"algorithm": "muon", **({"flatten": True} if "conv" in own and _dims(param) == 3 else {})}


def in_model(model: nn.Module) -> Iterator[tuple[str, Tensor, Group]]:
    """Each trainable parameter with its name and its group options. Biases and norms do not decay."""
    owners: dict[int, list[nn.Module]] = {}
    for module in model.modules():
        for param in module.parameters(recurse=False):
            owners.setdefault(id(param), []).append(module)
    outputs = {id(param) for layer in _output_layers(model, owners) for param in layer.parameters()}
    for name, param in model.named_parameters():
        if not param.requires_grad:
            continue
        modules = owners[id(param)]
        is_norm = any(_NORM_CLASS.search(kind.__name__) for kind in type(modules[0]).__mro__)
        if is_norm or _is_bias(name) or _dims(param) in (0, 1):
            yield name, param, {"algorithm": "adamw", "weight_decay": 0.0}
        elif id(param) in outputs or any(map(_is_embedding, modules)) or not is_matrix(name, param):
            yield name, param, {"algorithm": "adamw"}
        elif isinstance(modules[0], _LAYERS):
            is_conv1d = len(getattr(modules[0], "kernel_size", ())) == 1
            yield name, param, {"algorithm": "muon", **({"flatten": True} if is_conv1d else {})}
        else:
            # GPT-2's layers in transformers keep their outputs in columns.
            by_columns = {"split_dim": 1} if type(modules[0]).__name__ == "Conv1D" else {}
            yield name, param, {**by_shape_and_name(name, param), **by_columns}


def _output_layers(model: nn.Module, owners: dict[int, list[nn.Module]]) -> list[nn.Module]:
    """Those that the model declares, ties to an embedding or names so. Failing that, its last layer outside a block."""
    layers: dict[str, nn.Module] = {name: layer for name, layer in model.named_modules() if isinstance(layer, _LAYERS)}
    loose = {name: layer for name, layer in layers.items() if not _is_in_block(name.split("."))}
    getters = [module.get_output_embeddings for module in model.modules() if hasattr(module, "get_output_embeddings")]
    found = [layer for getter in getters if isinstance(layer := getter(), nn.Module)]  # type: ignore[operator]
    found += [layer for layer in layers.values() if any(map(_is_embedding, owners.get(id(layer.weight), ())))]
    found += [layer for name, layer in loose.items() if _OUTPUT.search(name.rpartition(".")[2].lower())]
    return found or (list(loose.values())[-1:] if len(layers) > 1 else [])


def _is_in_block(parts: list[str]) -> bool:
    """As "layers.3.mlp" is, and the layer "3" of a Sequential is not."""
    return any(map(str.isdigit, parts[:-1]))


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def _is_bias(name: str) -> bool:
    own = name.rpartition(".")[2]
    return own.startswith("bias") or own.endswith("bias")


def is_matrix(name: str, param: Any) -> bool:
    """A tensor such as (1, 1, 768) is a vector in all but shape. A lazy parameter has only its name to go by."""
    if _is_bias(name) or not isinstance(param, Tensor):
        return False
    return is_lazy(param) or sum(size != 1 for size in param.shape) >= 2


def _dims(param: Tensor) -> int | None:
    return None if is_lazy(param) else param.dim()
