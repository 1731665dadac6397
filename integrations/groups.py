"""A model's parameters as an optimizer's groups."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from halfstep.errors import ConfigError
from halfstep.integrations.wrappers import matching_parameters, plain_model, plain_name
from halfstep.optimizers.common.layers import biases_and_norms


def parameter_groups(
    model: nn.Module, weight_decay: float = 0.1, *, no_decay: str | Iterable[str] = ()
) -> list[dict[str, Any]]:
    """The trainable parameters with their names, in a group that decays and one that does not.

    Biases, norms and other vectors do not decay, nor what `no_decay` names, such as `"*.embed_tokens"`.
    A tied weight is listed once, and an empty group is left out.
    """
    model = plain_model(model)
    exempt = matching_parameters(model, no_decay, "no_decay") | biases_and_norms(model)
    groups = []
    for decays in True, False:
        members = {
            plain_name(name): param
            for name, param in model.named_parameters()
            if param.requires_grad and (id(param) not in exempt) == decays
        }
        if members:
            decay = weight_decay if decays else 0.0
            groups.append({"params": list(members.values()), "param_names": list(members), "weight_decay": decay})
    if not groups:
        raise ConfigError(f"This {type(model).__name__} has no parameter with requires_grad=True.")
    return groups
