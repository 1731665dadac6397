"""Loads a state dict, ours or another library's, into a fused optimizer. Nothing changes unless all of it fits."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from halfstep.ops.formats.average import KEY, with_released_offset
from halfstep.ops.rule import Rule
from halfstep.optimizers.common.options import Group, clip_norm_of, parse_option
from halfstep.optimizers.state import arrival, convert, low_bits, migrate, seeds
from halfstep.optimizers.state.allocate import Layout
from halfstep.optimizers.state.entry import Entry, State, StateError
from halfstep.optimizers.state.matching import aligned, is_keyed_by_name
from halfstep.optimizers.state.saved import BOOKKEEPING, UNSAVED_OPTIONS
from halfstep.optimizers.state.store import Member, StateStore
from halfstep.torch_compat import optimizer_hooks

# What torch's optimizers call their moments.
_OTHER_MOMENTS = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "row_var", "variance"}
# Options that only one family of rules has: the Adams and Lion, SGD, Muon, RMSprop and Adafactor.
_FAMILY_OPTIONS = {"betas", "dampening", "ns_steps", "centered", "decay_rate"}


@contextmanager
def load_hooks(optimizer: Optimizer, state_dict: State) -> Iterator[State]:
    """Yields the state dict as the users' pre-hooks leave it, and runs their post-hooks if it was loaded."""
    for pre_hook in optimizer_hooks(optimizer, "load_state_dict", "pre"):
        state_dict = pre_hook(optimizer, shallow := dict(state_dict)) or shallow
    yield state_dict
    for post_hook in optimizer_hooks(optimizer, "load_state_dict", "post"):
        post_hook(optimizer)


@torch.no_grad()
def load(store: StateStore, state_dict: State) -> None:
    """Checks everything first, and then replaces one parameter's state at a time, so that two never add up."""
    store.refuse_while_averaged()
    saved_groups = aligned(state_dict, store.groups)["param_groups"]
    groups = [_merged_group(saved, current, store) for saved, current in zip(saved_groups, store.groups, strict=True)]
    clip_norm_of(groups)
    extras = _extra_entries(state_dict["state"], saved_groups)
    filled_in = arrival.was_filled_in(store.template, state_dict)
    jobs: list[Any] = []  # each parameter's entry, and the rule as it was stored
    for saved_group, group, current in zip(saved_groups, groups, store.groups, strict=True):
        entries = [_entry(state_dict["state"].get(key) or {}, saved_group) for key in saved_group["params"]]
        recipe = store.rules.recipe_for(group)
        rule = migrate.rule_as_stored(recipe.rule, saved_group)
        signatures = arrival.saved_signatures(saved_group, group, entries)
        for param, entry, signature in zip(group["params"], entries, signatures, strict=True):
            try:
                if _holds_moments(entry, param, rule):
                    arrival.refuse_cast(entry, signature, param, rule, saved_group)
                    _refuse_other_moments(entry, rule)
                    convert.recognised(entry, param, rule, recipe.storage_for(param))
            except StateError as error:
                raise ValueError(f"The saved state of {store.describe(len(jobs))} {error}.") from None
            jobs.append((entry, rule))
        _refuse_other_options(saved_group, current)
        _report_missing(saved_group, group, entries, filled_in)
    store.require_host_memory()

    _adopt_groups(store.groups, groups)
    for key in store.states.keys() - set(store.params):
        del store.states[key]
    store.states.update(extras)
    arriving = {id(value) for entry, _ in jobs for value in entry.values()}
    for member, (entry, rule) in zip(store.members(), jobs, strict=True):
        _load_entry(store, member, entry, rule, arriving)


def adopt_unpickled(store: StateStore, unstepped: Mapping[int, State], is_before_offloading: bool) -> None:
    """Tells the weights of a copied or unpickled optimizer of their low bits."""
    for position, param, _, _ in store.members():
        if position in unstepped:
            low_bits.restore(param, unstepped[position])
        if type(state := store.states.get(param)) is dict:
            state = store.states[param] = Entry(with_released_offset(state) if is_before_offloading else state)
            if low_bits.key_in(state):
                low_bits.record_of(param).assign(param, state)


def _merged_group(saved: Group, current: Group, store: StateStore) -> Group:
    """The saved hyperparameters win, as in torch. The formats stay as the optimizer was built."""
    ignored = {"params", "step", "master_weights_version", *BOOKKEEPING, *UNSAVED_OPTIONS, *store.rules.built_options}
    if "format_version" not in saved:
        ignored.add("max_grad_norm")  # other libraries clip elsewhere, or save a 0 that they never use
    if saved.get("ema_decay") is None:
        ignored.add("ema_decay")  # an optimizer that was built with an average goes on keeping one
    group = current | {key: copy.deepcopy(value) for key, value in saved.items() if key not in ignored}
    for key in store.rules.defaults.keys() & group.keys():
        group[key] = parse_option(key, group[key], store.rules.defaults[key])
    return group | migrate.options_after_loading(saved, group)


def _adopt_groups(groups: list[Group], loaded: list[Group]) -> None:
    """In place, because wrappers and schedulers hold on to the groups, and users to a tensor lr or beta."""
    filled: dict[Tensor, float] = {}

    def refilled(old: Any, new: Any) -> Any:
        if not isinstance(old, Tensor):
            return new
        value = float(new)
        # Groups that share a tensor must part if their saved values differ.
        return old.fill_(value) if filled.setdefault(old, value) == value else torch.full_like(old, value)

    for group, new in zip(groups, loaded, strict=True):
        new["lr"] = refilled(group["lr"], new["lr"])
        if "betas" in group and len(group["betas"]) == len(new["betas"]):
            new["betas"] = tuple(map(refilled, group["betas"], new["betas"]))
        group.update(new)


def _entry(saved: State, saved_group: Group) -> State:
    if saved and "step" in saved_group:  # as apex has it
        return {"step": saved_group["step"], **saved}
    return migrate.restored_average(saved, saved_group)


def _holds_moments(entry: State, param: Tensor, rule: Rule) -> bool:
    """If not, it holds only low bits, or what a user has noted there, or it waits for its parameter to get a shape."""
    keys = {"step", *_OTHER_MOMENTS, *(moment.name for moment in rule.moments)}
    return not (keys.isdisjoint(entry) or is_lazy(param))


def _load_entry(store: StateStore, member: Member, entry: State, rule: Rule, arriving: set[int]) -> None:
    """A weight for which no low bits were saved keeps those that it has."""
    param = member.param
    earlier = store.states.pop(param, {})
    if low_bits.ROW_SUMS_KEY in entry:
        low_bits.restore(param, entry)
    elif _holds_moments(entry, param, rule):
        found, source = convert.recognised(entry, param, rule, member.storage)
        if low_bits.key_in(found) and not member.storage.weight.key:
            low_bits.add_to_widened(param, found)
        # The average keeps its format for now. Converting it needs the weights, which may not have been loaded yet.
        storage = replace(member.storage, average=source.average or member.storage.average)
        # As in torch, loading leaves an earlier state dict as it is. But there is no room to pin the state twice.
        reusable = {
            key: old
            for key, old in earlier.items()
            if old is found.get(key) or (member.is_offloaded and id(old) not in arriving)
        }
        layout = Layout(param, storage, member.is_offloaded)
        state = store.entry_for(member)
        state.update(convert.converted(found, source, layout, reusable))
        state.update(copy.deepcopy(convert.other_items(found, storage)))
        state.formats = storage.moments
        if storage.stochastic:
            seeds.remember(member.group, param)
        if source.weight.key:
            low_bits.note_loaded(param, state)
    elif entry:
        store.states[param] = Entry(copy.deepcopy(entry))


def _refuse_other_moments(entry: State, rule: Rule) -> None:
    """Its hyperparameters would come with it, such as AdamW's rate, which is ten times Lion's."""
    ours = {moment.name for moment in rule.moments}
    others = [key for key in sorted(_OTHER_MOMENTS - ours) if entry.get(key) is not None]
    if others and ours:  # SGD may have left a momentum behind when that was turned off
        raise StateError(f"is that of another optimizer: it has {others[0]!r}, where this one keeps {sorted(ours)}")


def _extra_entries(state: State, saved_groups: list[Group]) -> State:
    """Copies of what hooks and wrappers keep in `optimizer.state` under keys of their own."""
    listed = {key for group in saved_groups for key in group["params"]}
    extras = {key: value for key, value in state.items() if key not in listed}
    for key, value in extras.items():
        if isinstance(value, Mapping) and value and (str(key).isdigit() or "exp_avg" in value):
            raise ValueError(f"The saved state has an entry {key!r}, which none of its groups lists.")
    return copy.deepcopy(extras)


def _refuse_other_options(saved: Group, current: Group) -> None:
    theirs = _FAMILY_OPTIONS & saved.keys()
    ours = _FAMILY_OPTIONS & current.keys()
    if theirs - ours and ours - theirs:
        raise ValueError(
            f"The saved state is that of another optimizer: its groups have {min(theirs - ours)!r}, "
            f"but not {min(ours - theirs)!r}."
        )


def _report_missing(saved_group: Group, group: Group, entries: list[State], filled_in: bool) -> None:
    if group.get("ema_decay") is None and any(KEY in entry for entry in entries):
        warnings.warn("The loaded group has no ema_decay, so its saved moving average is dropped.", stacklevel=2)
    record = saved_group.get("state_formats") or []
    arrived = sum(bool(entry) and low_bits.ROW_SUMS_KEY not in entry for entry in entries)
    none_arrived = not arrived and any(param.requires_grad for param in group["params"])
    if len(record) == len(entries) or none_arrived:  # a record of another length is that of another pipeline stage
        by_loader = filled_in or (none_arrived and is_keyed_by_name(saved_group))
        remedy = "call optimizer.prepare() before asking for the state dict to fill"
        arrival.report_missing(sum(map(bool, record)) - arrived, by_loader, remedy)
