"""All that is needed for what earlier releases saved, and the format versions by which they refuse newer state.

Before version 2, a moment of 8 or 4 bits was never relative to a root. Both kinds of codes have the same keys, shapes
and dtypes, so only a group's version tells them apart. A group keeps its old version, and so its old formats, until
the next step upgrades it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.formats.average import KEY, with_released_offset
from halfstep.ops.formats.moments import scaled_formats
from halfstep.ops.memo import cached_on_rule
from halfstep.ops.rule import Rule
from halfstep.optimizers.common.options import Group, hyper_of
from halfstep.optimizers.state.entry import State
from halfstep.optimizers.state.moment_values import overwrite_moments, read_moment

VERSION = 2
_OLD_CODES = 1.2
# A group has no room for a new key, so its version also says whether its average warms up.
_WARMING_UP = {_OLD_CODES: 1.3, VERSION: 2.1}
_VERSIONS = 1, 1.1, 1.2, 1.3, 2, 2.1


def version_to_save(group: Group) -> float:
    version = _OLD_CODES if is_old(group) else VERSION
    return _WARMING_UP[version] if group.get("ema_decay") is not None and group.get("ema_warmup") else version


def options_after_loading(saved_group: Group, group: Group) -> Group:
    """What the saved group's version means for the group that continues it."""
    version = saved_group.get("format_version", VERSION)
    if version not in _VERSIONS:
        raise ValueError(
            f"The optimizer state has format version {version}, but this halfstep reads only versions "
            f"{', '.join(map(str, _VERSIONS))}. Upgrade halfstep."
        )
    # Old codes stay as they are, unless loading has to convert them anyway.
    keeps_codes = group["moments"] in ("int8", "int4") and saved_group.get("moments") == group["moments"]
    options = {"format_version": min(version, VERSION) if keeps_codes else VERSION}
    if saved_group.get("ema_decay") is not None:
        options["ema_warmup"] = version in _WARMING_UP.values()
    return options


def is_old(group: Group) -> bool:
    return group.get("format_version", VERSION) < VERSION


def rule_as_stored(rule: Rule, group: Group) -> Rule:
    """The rule whose formats are those of this group's state. The group may be a saved one."""
    return _absolute(rule) if is_old(group) else rule


def make_codes_relative(state: State, param: Tensor, recipe: Any, group: Group) -> None:
    storage = recipe.storage_for(param)
    rule = recipe.rule
    for form in storage.relative:
        value = read_moment(state, scaled_formats(form.key, squared=False)[form.name], param)
        if rule.ratio_betas:  # the old codes of a quiet element could be far too large for its root
            betas: Any = [getattr(hyper_of(group, rule), name) for name in rule.ratio_betas]
            value = form.limited(value, read_moment(state, form.divisor, param).sqrt(), betas, state["step"].to(value))
        overwrite_moments(state, storage, {form.key: value}, param)


def restored_average(entry: Mapping[str, Any], saved_group: Group) -> Any:
    """A saved entry with its average under the key, and in the dtype, of its format."""
    if not isinstance(stored := entry.get(KEY), Tensor):
        return entry
    has_only_offsets = saved_group.get("format_version", VERSION) < 1.2
    recorded = next((signature for signature in saved_group.get("state_formats") or () if KEY in signature), "")
    if not (has_only_offsets or f"{KEY}=float16" in recorded) or f"{KEY}=float32" in recorded:
        return entry
    if stored.dtype == torch.float32:  # a distributed checkpoint has cast it to the dtype of the loader's own
        return {**entry, KEY: stored.half()}
    return with_released_offset(entry) if has_only_offsets else entry


@cached_on_rule
def _absolute(rule: Rule) -> Rule:
    return replace(rule, moments=tuple(replace(moment, relative_to=None) for moment in rule.moments))
