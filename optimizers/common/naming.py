"""How error messages name a parameter."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch.nn.parameter import is_lazy


def parameter_names(param_groups: Sequence[dict[str, Any]]) -> list[str]:
    """By position, or none at all if the optimizer was not given them."""
    named = all(len(group.get("param_names", ())) == len(group["params"]) for group in param_groups)
    return list(chain.from_iterable(group.get("param_names", ()) for group in param_groups)) if named else []


def describe_parameter(param_groups: Sequence[dict[str, Any]], index: int) -> str:
    """The parameter at this position among all groups: by name, if the optimizer was given `named_parameters()`."""
    for number, group in enumerate(param_groups):
        if index < len(group["params"]):
            name = repr(group["param_names"][index]) if "param_names" in group else f"{index} of group {number}"
            param = group["params"][index]
            return f"parameter {name}" if is_lazy(param) else f"parameter {name} (shape {tuple(param.shape)})"
        index -= len(group["params"])
    raise IndexError("The optimizer has no such parameter.")
