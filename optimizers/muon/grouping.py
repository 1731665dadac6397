"""Divides a model, parameters or groups into groups that each have one algorithm, and shows the result."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from halfstep.errors import ConfigError
from halfstep.optimizers.common import layers
from halfstep.optimizers.common.options import Group, parse_flag
from halfstep.optimizers.muon.matrices import Split, parse_split, treatment_of
from halfstep.optimizers.state.matching import without_wrappers

Member = tuple[Any, Any, Group]  # a parameter's name or None, the parameter, and the options that it needs

logger = logging.getLogger(__name__)


class Division(NamedTuple):
    groups: list[Group]
    chose: bool  # whether the choice between the algorithms was made here
    is_new: bool  # whether a release that knew no parametrizations, adapters or "use_muon" divided them otherwise


def divide(
    params: Any, adamw: str | Iterable[str] = (), splits: Mapping[str, Split] | None = None, see_through: bool = True
) -> Division:
    if isinstance(params, Tensor):
        raise TypeError("Muon takes a model, or an iterable of parameters or of groups, not one tensor.")
    divided = isinstance(params, nn.Module)
    if divided:
        given: list[tuple[Group, list[Member]]] = [({}, members_in(params, see_through))]
        if not given[0][1]:
            raise ConfigError(f"This {type(params).__name__} has no parameter with requires_grad=True.")
        earlier = members_in(params, see_through=False)
    else:
        groups = list(params)
        groups = groups if not groups or isinstance(groups[0], dict) else [{"params": groups}]
        if stray := [group for group in groups if not isinstance(group, dict)]:
            raise TypeError(f"A parameter group must be a dict, not {type(stray[0]).__name__}.")
        earlier = [member for group in groups for member in _judged(group, see_through=False)]
        for group in groups:
            settle_algorithm(group)
        given = [(group, _judged(group, see_through)) for group in groups]
    everyone = [member for _, members in given for member in members]
    is_new = [member[2] for member in everyone] != [member[2] for member in earlier]
    for pattern in [adamw] if isinstance(adamw, str) else adamw:
        for options in _matching(everyone, pattern, "adamw"):
            options["algorithm"] = "adamw"
    for pattern, split in (splits or {}).items():
        for options in _matching(everyone, pattern, "split"):
            options["split"] = parse_split(split)
    open_choices = (options for group, members in given if "algorithm" not in group for *_, options in members)
    divided |= any(options["algorithm"] == "adamw" for options in open_choices)
    if divided:
        _warn_of_doubts(everyone, saw_modules=isinstance(params, nn.Module))
    return Division([part for group, members in given for part in _parts(group, members)], divided, is_new)


def members_in(model: nn.Module, see_through: bool = True) -> list[Member]:
    """Each trainable parameter with its name and its group options. Biases and norms do not decay."""
    return [
        (name, param, {**_options_for(role), **({"weight_decay": 0.0} if role.kind == "bias_or_norm" else {})})
        for name, param, role in layers.roles_in(model, see_through)
    ]


def settle_algorithm(group: Group) -> None:
    """Turns "use_muon", the key of Muon's reference implementation, into the group's "algorithm"."""
    if "use_muon" not in group:
        return
    algorithm = "muon" if parse_flag("use_muon", group["use_muon"]) else "adamw"
    if group.setdefault("algorithm", algorithm) != algorithm:
        raise ConfigError(f"A group has both use_muon={group['use_muon']} and algorithm={group['algorithm']!r}.")


def members_of(group: Group) -> list[tuple[Any, Any]]:
    """Each parameter with its name or None. A generator in the group is replaced, so that it can be read again."""
    if isinstance(group["params"], set):
        raise TypeError("Parameters must come in an order that is the same in every run, which a set does not have.")
    params = group["params"] = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    names = group.get("param_names") or [None] * len(params)
    return [param if isinstance(param, tuple) else (name, param) for name, param in zip(names, params, strict=True)]


def describe(groups: Sequence[Group]) -> str:
    rows = [("parameter", "shape", "algorithm", "decay", "matrices")]
    for group in groups:
        for name, param in members_of(dict(group)):
            shape = "lazy" if is_lazy(param) else _times(param.shape)
            matrices = ""
            if group["algorithm"] == "muon" and not is_lazy(param) and param.numel():
                views = treatment_of(group).matrices_in(torch.empty((1, *param.shape), device="meta"))
                matrices = ", ".join(f"{len(view)} of {_times(view.shape[1:])}" for view in views)
            rows.append((name or str(len(rows) - 1), shape, group["algorithm"], f"{group['weight_decay']:g}", matrices))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _times(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _judged(group: Group, see_through: bool) -> list[Member]:
    chosen = {"algorithm": group["algorithm"]} if "algorithm" in group else {}
    return [
        (name, param, {**_options_for(layers.role_by_name(name, param, see_through)), **chosen})
        for name, param in members_of(group)
    ]


def _options_for(role: layers.Role) -> Group:
    if role.kind != "hidden":
        return {"algorithm": "adamw"}
    layout = {"flatten": role.is_conv1d, "split_dim": int(role.outputs_in_columns)}
    return {"algorithm": "muon", **{key: value for key, value in layout.items() if value}}


def _matching(members: Sequence[Member], pattern: str, argument: str) -> list[Group]:
    """The options of the parameters that a shell-style pattern names, or whose module it names."""
    named = [(without_wrappers(name), options) for name, _, options in members if name is not None]
    if not named:
        raise ConfigError(f"{argument} goes by name, so give Muon the model or its named_parameters().")
    wanted = without_wrappers(pattern)
    found = [options for name, options in named if fnmatchcase(name, wanted) or fnmatchcase(name, f"{wanted}.*")]
    if not found:
        first = ", ".join(name for name, _ in named[:3])
        raise ConfigError(f"{argument} has {pattern!r}, which names no trainable parameter. The first are: {first}.")
    return found


def _parts(group: Group, members: Sequence[Member]) -> list[Group]:
    """Cuts a group by its members' options, Muon's parts first. The group's own options win over theirs."""
    kinds: dict[tuple[Any, ...], list[tuple[Any, Any]]] = {}
    for name, param, options in sorted(members, key=_rank):
        if options["algorithm"] == "adamw":
            options = {key: value for key, value in options.items() if key in ("algorithm", "weight_decay")}
        elif "split" not in options:
            options = {key: value for key, value in options.items() if key != "split_dim"}
        own = {key: value for key, value in options.items() if key == "algorithm" or key not in group}
        kinds.setdefault(tuple(sorted(own.items())), []).append((name, param))
    if len(kinds) <= 1 and "params" in group:
        group.update(next(iter(kinds), [("algorithm", group.get("algorithm", "muon"))]))
        return [group]
    shared = {key: value for key, value in group.items() if key != "param_names"}
    return [
        {**shared, **dict(kind), "params": [param if name is None else (name, param) for name, param in pairs]}
        for kind, pairs in kinds.items()
    ]


def _rank(member: Member) -> tuple[bool, bool]:
    return member[2]["algorithm"] != "muon", "weight_decay" in member[2]


def _warn_of_doubts(members: Sequence[Member], saw_modules: bool) -> None:
    of_matrices = {options["algorithm"] for name, param, options in members if layers.is_matrix(name or "", param)}
    if "muon" not in of_matrices:
        logger.warning("Muon found no hidden matrix among these parameters, so AdamW trains them all.")
    elif "adamw" not in of_matrices and not saw_modules:
        logger.warning(
            "Muon recognises no embedding or output layer among these parameters, and takes every matrix for a "
            "hidden one. Pass the model itself, or give each group its 'algorithm'."
        )
