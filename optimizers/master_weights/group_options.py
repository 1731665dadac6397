"""Keeps the options of two lists of parameter groups equal, whichever of them a scheduler or a user edits."""

from __future__ import annotations

from halfstep.optimizers.common.options import Group


class OptionMirror:
    def __init__(self) -> None:
        self._agreed: list[Group] = []

    def __reduce__(self) -> tuple[type[OptionMirror], tuple[()]]:
        return OptionMirror, ()

    def sync(self, outer_groups: list[Group], inner_groups: list[Group]) -> None:
        """An inner option wins if it has changed since the last call, and an outer one otherwise."""
        self._agreed += [{} for _ in inner_groups[len(self._agreed) :]]
        for outer, inner, agreed in zip(outer_groups, inner_groups, self._agreed, strict=True):
            outer.update({key: v for key, v in _options(inner).items() if key not in agreed or agreed[key] is not v})
            agreed.update(_options(outer))
            inner.update(agreed)


def _options(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}
