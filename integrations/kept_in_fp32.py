"""Finds the parameters that a cast to 16 bits must leave in fp32."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.integrations.layer_inputs import STRICT_LAYERS
from halfstep.integrations.wrappers import plain_name

_LARGEST_CONSTANT = 2**16  # elements
_MODEL_PACKAGES = ("transformers.models.", "transformers_modules.")  # the second holds remote code
_ADDED_BY_PEFT = re.compile(r"\.(base_layer|original_module|modules_to_save\.\w+)(?=\.)")


def kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> tuple[set[int], set[int]]:
    """Returns two sets of parameter ids: what `from_pretrained(dtype=dtype)` keeps in fp32, and the other constants.

    A model's own code expects the first kind to be wider than the rest. It may not expect that of the second.
    """
    pinned: set[int] = set()
    constants = set(map(id, _constants(model)))
    for part in _pretrained_parts(model):
        as_built = _parameters_as_built(part, dtype)
        for wrapped_name, param in part.named_parameters():
            name = _ADDED_BY_PEFT.sub("", f".{plain_name(wrapped_name)}")[1:]
            built = as_built.get(name)
            if _is_listed(part, name, dtype) or (built is not None and built.dtype == torch.float32):
                pinned.add(id(param))
            elif built is not None and built.requires_grad:  # the user froze it, as under LoRA
                constants.discard(id(param))
    return pinned, constants - pinned


def _pretrained_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost models of transformers or diffusers. The class is asked, because wrappers forward attributes."""
    if hasattr(type(module), "_keep_in_fp32_modules"):
        yield module
    else:
        for child in module.children():
            yield from _pretrained_parts(child)


def _is_listed(model: Any, name: str, dtype: torch.dtype) -> bool:
    listed = model._keep_in_fp32_modules or []
    listed = [listed] if isinstance(listed, str) else list(listed)
    if not hasattr(model, "_keep_in_fp32_modules_strict"):  # diffusers lists whole parts of a name, for any dtype
        return any(part in listed for part in name.split("."))
    patterns = list(model._keep_in_fp32_modules_strict or [])
    if dtype == torch.float16:
        patterns += listed
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def _parameters_as_built(model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """Builds a transformers model again, without memory. Its constructor may ask for fp32 where no list does."""
    cls: Any = next((cls for cls in type(model).__mro__ if cls.__module__.startswith(_MODEL_PACKAGES)), None)
    if cls is None:
        return {}
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return dict(cls._from_config(copy.deepcopy(model.config), dtype=dtype).named_parameters())
    except Exception:  # then `from_pretrained` cannot build it either
        return {}


def _constants(model: nn.Module) -> Iterator[Tensor]:
    """Small frozen vectors in fp32, such as frequencies. The gains and biases of frozen layers are not among them."""
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            if _is_small_frozen_vector(param) and not _belongs_to_layer(module, name):
                yield param


def _is_small_frozen_vector(param: Tensor) -> bool:
    if param.requires_grad or param.dtype != torch.float32 or nn.parameter.is_lazy(param):
        return False
    return param.numel() <= _LARGEST_CONSTANT and not _is_matrix(param)


def _belongs_to_layer(module: nn.Module, name: str) -> bool:
    """torch's kernels want such a parameter in the dtype of the layer's input."""
    is_norm = any("Norm" in cls.__name__ for cls in type(module).__mro__)
    if name == "bias" or is_norm or isinstance(module, (*STRICT_LAYERS, nn.Embedding)):
        return True
    return "bias" in name and any(_is_matrix(param) for param in module.parameters() if not param.requires_grad)


def _is_matrix(param: Tensor) -> bool:
    return sum(size > 1 for size in param.shape) > 1
