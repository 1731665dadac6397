"""Loads a checkpoint's optimizer state by parameter name, so that the groups may differ from the saved ones."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor

from halfstep.optimizers.common.parameters import parameters_of
from halfstep.optimizers.state.saved import BOOKKEEPING
from halfstep.training.checkpoint.store import Checkpoint
from halfstep.training.optimization.param_groups import SPELLINGS
from halfstep.training.optimization.updater import Updater
from halfstep.training.settings.dotted import GROUPS_PREFIX

Group = dict[str, Any]

_MEMBERSHIP = ("params", "param_names")


def names_by_group(updater: Updater) -> list[list[str]]:
    names = {param: name for name, param in updater.params.items()}
    return [[names.get(param, "") for param in group["params"]] for group in updater.optimizer.param_groups]


def is_regrouped(changes: Collection[str]) -> bool:
    return any(key.startswith((GROUPS_PREFIX, "optimization.decay_biases_and_norms")) for key in changes)


def load_optimizer(updater: Updater, checkpoint: Checkpoint, saved: dict[str, Any], changes: Collection[str]) -> None:
    """The options that this run configures win over the saved ones. `changes` has the settings that differ."""
    regrouped = is_regrouped(changes)
    optimizer, ours = updater.optimizer, names_by_group(updater)
    theirs = _saved_names(checkpoint, saved, updater)
    kept = {*updater.configured_keys, *(_group_options(updater, checkpoint) if regrouped else ())}
    kept -= {*_MEMBERSHIP, *BOOKKEEPING}
    if checkpoint.contents.get("averaged") and not any(key.endswith(".ema_warmup") for key in changes):
        kept.discard("ema_warmup")  # an average of an earlier release goes on without it
    configured = [{key: group[key] for key in kept & group.keys()} for group in optimizer.param_groups]
    _require_same_algorithms(
        zip(saved["param_groups"], theirs, strict=True), zip(optimizer.param_groups, ours, strict=True)
    )
    if theirs == ours:
        sources, keys = saved["param_groups"], parameters_of(saved["param_groups"])
    else:
        sources, keys = _regrouped(saved["param_groups"], theirs, ours)

    optimizer.state.clear()  # so that the old state and the new never add up
    state = {}
    for index, (key, param) in enumerate(zip(keys, parameters_of(optimizer.param_groups), strict=True)):
        if (entry := saved["state"].get(key)) is not None:
            cut = dict.fromkeys(_keys_to_cut(param, entry) if updater.adapter.is_fused else entry, param)
            state[index] = checkpoint.fetch(f"optimizer.state.{key}", entry, cut)
    groups, first = [], 0
    for source, names, settings in zip(sources, ours, configured, strict=True):
        rest = {key: value for key, value in source.items() if key not in kept}
        groups.append({**rest, **settings, "params": list(range(first, first + len(names)))})
        first += len(names)
    optimizer.load_state_dict({**saved, "state": state, "param_groups": groups})
    for group, settings in zip(optimizer.param_groups, configured, strict=True):
        group.update(settings)


def _group_options(updater: Updater, checkpoint: Checkpoint) -> set[str]:
    """The options that the saved groups may have set. Other optimizers also keep running values in their defaults."""
    if updater.adapter.is_fused:
        return set(updater.optimizer.defaults)
    typed = (key.rpartition(".")[2] for key in checkpoint.contents["settings"] if key.startswith(GROUPS_PREFIX))
    return {"lr", "weight_decay", *(SPELLINGS.get(key, key) for key in typed)}


def _require_same_algorithms(*sides: Iterable[tuple[Group, list[str]]]) -> None:
    theirs, ours = ({name: group.get("algorithm") for group, names in side for name in names} for side in sides)
    if name := next((name for name in ours if theirs.get(name, ours[name]) != ours[name]), None):
        raise ValueError(
            f"{name} was trained by {theirs[name]}, whose state {ours[name]} cannot use. Use "
            "checkpoint.finetune_from_model, or optimizer.see_through=false for the split of earlier releases."
        )


def _saved_names(checkpoint: Checkpoint, saved: dict[str, Any], updater: Updater) -> list[list[str]]:
    groups, ours = saved["param_groups"], names_by_group(updater)
    if "optimizer_names" in checkpoint.contents:
        return checkpoint.contents["optimizer_names"]
    # The first release recorded names only where the optimizer did, and made one group in the model's order.
    if all("param_names" in group for group in groups):
        return [list(group["param_names"]) for group in groups]
    return [list(updater.params)] if len(groups) == 1 and len(ours) > 1 else ours


def _regrouped(groups: list[Group], theirs: list[list[str]], ours: list[list[str]]) -> tuple[list[Group], list[Any]]:
    """For each of our groups the saved one that it continues, and for each of our parameters its saved key."""
    places = {
        name: (group, key)
        for group, names in zip(groups, theirs, strict=True)
        for name, key in zip(names, group["params"], strict=True)
    }
    if name := min(places.keys() ^ {name for names in ours for name in names}, default=None):
        there, here = ("trained", "frozen") if name in places else ("frozen", "trained")
        raise ValueError(f"{name} was {there} there, and is {here} here. Use checkpoint.finetune_from_model.")
    records = {
        name: record
        for group, names in zip(groups, theirs, strict=True)
        for name, record in zip(names, group.get("state_formats") or (), strict=False)
    }
    sources = []
    for names in ours:
        homes = [places[name][0] for name in names]
        source = dict(homes[0])
        if "format_version" in source:  # these say what the saved tensors mean, so they follow their parameters
            source["format_version"] = max(home["format_version"] for home in homes)
            source["state_formats"] = [records.get(name, "") for name in names]
        sources.append({**source, "param_names": names} if "param_names" in source else source)
    return sources, [places[name][1] for names in ours for name in names]


def _keys_to_cut(param: Tensor, entry: dict[str, Any]) -> list[str]:
    """The tensors of which a rank needs only its own rows. Every rank needs all of a matrix's column sums."""
    tensors = {key: value for key, value in entry.items() if isinstance(value, Tensor) and value.dim()}
    keys = [key for key, value in tensors.items() if not (key.endswith("_col") and value.dim() == 1)]
    # A long vector that was saved unsharded has block scales. The optimizer decodes it whole, and then cuts it.
    return keys if all(tensors[key].shape[:1] == param.shape[:1] for key in keys) else []
