"""Before format version 2, a moment of 8 or 4 bits was never relative to a root.

Both kinds of codes have the same keys, shapes and dtypes, so only a group's version tells them apart. A group keeps
its old version, and so its old formats, until the next step upgrades it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from halfstep.ops.rule import Rule
from halfstep.optimizers.common.options import Group, moments_name

VERSION = 2


def is_old(group: Group) -> bool:
    return bool(group.get("format_version", VERSION) < VERSION)


def rule_as_stored(rule: Rule, group: Group) -> Rule:
    """The rule whose formats are those of this group's state. The group may be a saved one."""
    return _absolute(rule) if is_old(group) else rule


def version_after_loading(saved_group: Group, group: Group) -> float:
    """Old codes stay as they are, unless loading has to convert them anyway."""
    moments = moments_name(group["moments"])
    kept = moments in ("int8", "int4") and saved_group.get("moments") == moments
    return saved_group["format_version"] if kept and is_old(saved_group) else VERSION


def holds_relative_codes(group: Group, rule: Rule, entries: Iterable[Mapping[str, Any]]) -> bool:
    """`entries` are the states of the group's parameters."""
    names = [moment.name for moment in rule_as_stored(rule, group).moments if moment.relative_to]
    values = (entry.get(name) for entry in entries for name in names)
    has_codes = any(isinstance(value, Tensor) and not value.is_floating_point() for value in values)
    # A distributed checkpoint may keep only one rank's groups, and that rank may have no codes itself.
    return has_codes or (bool(names) and moments_name(group["moments"]) in ("int8", "int4"))


@functools.lru_cache(maxsize=256)
def _absolute(rule: Rule) -> Rule:
    if not any(moment.relative_to for moment in rule.moments):
        return rule
    return replace(rule, moments=tuple(replace(moment, relative_to=None) for moment in rule.moments))
