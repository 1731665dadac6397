"""Finds all the modules and parameters of a trainer's job: the model's, a reference model's, a loss's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from halfstep.errors import ConfigError
from halfstep.integrations.wrappers import is_named_by, plain_model, plain_name


def other_modules(trainer: Any) -> Iterator[tuple[str, nn.Module]]:
    """What a subclass holds beside its model, such as TRL's `ref_model`, or sentence-transformers' `loss`."""
    for name, value in vars(trainer).items():
        members = {name: value}
        if isinstance(value, dict | list | tuple):
            # The first member tells a few models from a data set.
            items = value.items() if isinstance(value, dict) else enumerate(value)
            if callable(next(iter(value.values() if isinstance(value, dict) else value), None)):
                members = {f"{name}.{key}": member for key, member in items}
        if name not in ("model", "model_wrapped"):
            yield from ((key, plain_model(member)) for key, member in members.items() if isinstance(member, nn.Module))


class Parameters:
    """The model's have their own names. Those of other modules begin with the trainer's attribute, as "loss."."""

    def __init__(self, trainer: Any, model: nn.Module) -> None:
        named = [(plain_name(name), p) for name, p in plain_model(model).named_parameters(remove_duplicate=False)]
        self._in_model = {id(param) for _, param in named}
        for prefix, module in other_modules(trainer):
            named += [(name, p) for name, p in module.named_parameters(prefix) if id(p) not in self._in_model]
        self._named = named
        self._names: dict[int, list[str]] = {}
        for name, param in named:
            self._names.setdefault(id(param), []).append(name)

    def in_model(self, param: Tensor) -> bool:
        return id(param) in self._in_model

    def names_of(self, param: Tensor) -> list[str]:
        """A tied weight has several, and one that no module holds has none."""
        return self._names.get(id(param), [])

    def matching(self, pattern: str, argument: str) -> set[int]:
        """The ids of the parameters that a shell-style pattern names, or whose module it names."""
        found = {id(param) for name, param in self._named if is_named_by(name, pattern)}
        if not found:
            examples = ", ".join(name for name, _ in self._named[:3])
            raise ConfigError(f"{argument} has {pattern!r}, which names no parameter. Their names begin: {examples}.")
        return found
