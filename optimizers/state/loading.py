"""Loads a state dict, ours or another library's, into a fused optimizer. Nothing changes unless all of it fits."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from halfstep.ops.formats.average import with_released_offset
from halfstep.ops.rule import Rule
from halfstep.optimizers.common.naming import describe_parameter
from halfstep.optimizers.common.options import Group, clip_norm_of, parse_option
from halfstep.optimizers.state import foreign, low_bits, released_codes, seeds, templates
from halfstep.optimizers.state.allocate import State, StateError
from halfstep.optimizers.state.casts import CastCheck
from halfstep.optimizers.state.convert import starts_again
from halfstep.optimizers.state.entry import Entry
from halfstep.optimizers.state.matching import aligned, is_keyed_by_name
from halfstep.optimizers.state.recipe import Recipe
from halfstep.optimizers.state.saved import (
    BOOKKEEPING,
    UNSAVED_OPTIONS,
    check_version,
    extra_entries,
    holds_whole_average,
    restored_average,
)
from halfstep.optimizers.state.store import Member, StateStore
from halfstep.torch_compat import optimizer_hooks

# What torch's optimizers call their moments.
_OTHER_MOMENTS = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "row_var", "variance"}
# Options that only one family of rules has: the Adams and Lion, SGD, Muon, RMSprop and Adafactor.
_FAMILY_OPTIONS = {"betas", "dampening", "ns_steps", "centered", "decay_rate"}


@contextmanager
def load_hooks(optimizer: Optimizer, state_dict: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the state dict as the users' pre-hooks leave it, and runs their post-hooks if it was loaded."""
    for pre_hook in optimizer_hooks(optimizer, "load_state_dict", "pre"):
        state_dict = pre_hook(optimizer, shallow := dict(state_dict)) or shallow
    yield state_dict
    for post_hook in optimizer_hooks(optimizer, "load_state_dict", "post"):
        post_hook(optimizer)


@torch.no_grad()
def load(store: StateStore, state_dict: Mapping[str, Any], filled_in: bool = False) -> None:
    filled_in = filled_in or templates.was_filled_in(store, state_dict)  # type: ignore[arg-type]
    store.refuse_while_averaged()
    state_dict, rules = aligned(state_dict, store.groups), store.rules
    check_version(state_dict)
    pairs = list(zip(state_dict["param_groups"], store.groups, strict=True))
    groups = [_merged_group(saved, current, rules.defaults, rules.built_options) for saved, current in pairs]
    clip_norm_of(groups)
    extras, states = extra_entries(state_dict), _loaded_state(store, state_dict, groups)
    for saved, current in pairs:
        _refuse_other_options(saved, current)
    _report_missing(state_dict, groups, filled_in)
    _adopt_groups(store.groups, groups)
    earlier = dict(store.states)
    store.states.clear()
    store.states.update({**extras, **states})
    saved_entries = (state_dict["state"].get(key) or {} for saved, _ in pairs for key in saved["params"])
    for member, saved_entry in zip(store.members(), saved_entries, strict=True):
        _take_up(store, member, saved_entry, earlier.get(member.param))


def adopt_unpickled(store: StateStore, bits: Mapping[int, Any], is_before_offloading: bool) -> None:
    restored = with_released_offset if is_before_offloading else dict
    store.states.update({key: Entry(restored(value)) for key, value in store.states.items() if type(value) is dict})
    store.states.default_factory = Entry  # type: ignore[attr-defined]
    store.lend_low_bits(bits)


def _take_up(store: StateStore, member: Member, saved: Mapping[str, Any], earlier: State | None) -> None:
    """Tells the weight of its loaded low bits. If none were saved, it keeps those that it has."""
    param = member.param
    if low_bits.ROW_SUMS_KEY in saved:
        low_bits.restore(param, saved)
    if not store.has_state(param):
        return
    state, storage = store.adopt(member, store.states[param]), member.recipe.storage_for(param)
    store.code_versions.note(state, storage)
    if storage.stochastic:
        seeds.remember(member.group, param)
    if not any(saved.get(key) is not None for key in low_bits.KEYS):
        store.mark_blank(state, storage)
    elif storage.weight.key in state:
        record = low_bits.record_of(param)
        if record.is_lent_to(earlier) or not record.is_lent:  # another optimizer keeps them until this one steps
            record.lend(param, storage.weight, state)


def _merged_group(saved: Group, current: Group, defaults: Mapping[str, Any], kept: Collection[str]) -> Group:
    """The saved hyperparameters win, as in torch. The options in `kept` stay as the optimizer was built."""
    ignored = {"params", "step", "master_weights_version", *BOOKKEEPING, *UNSAVED_OPTIONS, *kept}
    if "format_version" not in saved:
        ignored.add("max_grad_norm")  # other libraries clip elsewhere, or save a 0 that they never use
    group = {**current, **{key: copy.deepcopy(value) for key, value in saved.items() if key not in ignored}}
    group.update({key: parse_option(key, group[key], default) for key, default in defaults.items() if key in group})
    group["format_version"] = released_codes.version_after_loading(saved, group)
    return group


def _adopt_groups(groups: Sequence[Group], loaded: Sequence[Group]) -> None:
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


def _loaded_state(store: StateStore, state_dict: Mapping[str, Any], groups: Sequence[Group]) -> dict[Tensor, State]:
    states: dict[Tensor, State] = {}
    index, rules = 0, store.rules
    for saved_group, group in zip(state_dict["param_groups"], groups, strict=True):
        recipe, entries = rules.recipe_for(group), _entries(state_dict, saved_group)
        rule = released_codes.rule_as_stored(rules.rule(group), saved_group)
        options = {key: saved_group[key] for key in {*rules.built_options} - {*UNSAVED_OPTIONS} if key in saved_group}
        options["ema_storage"] = "fp32" if holds_whole_average(saved_group) else "offset"
        is_ours = "format_version" in saved_group
        check_cast = CastCheck(saved_group, entries, rules.recipe_for({**group, **options}) if is_ours else recipe)
        for position, (entry, param) in enumerate(zip(entries, group["params"], strict=True)):
            try:
                if is_ours and entry and not _holds_moments(entry, recipe):
                    states[param] = Entry(copy.deepcopy(dict(entry)))
                elif entry:
                    check_cast(position, entry, param)
                    states[param] = Entry(_converted(store, entry, saved_group, param, rule, recipe))
            except StateError as error:
                name = describe_parameter(groups, index + position)
                raise ValueError(f"The saved state of {name} {error}.") from None
        index += len(entries)
    return states


def _entries(state_dict: Mapping[str, Any], saved_group: Group) -> list[Mapping[str, Any]]:
    """Low bits that were saved before the first step are the weight's, and no state."""
    entries = (state_dict["state"].get(key) or {} for key in saved_group["params"])
    return [{} if low_bits.ROW_SUMS_KEY in entry else restored_average(entry, saved_group) for entry in entries]


def _holds_moments(entry: Mapping[str, Any], recipe: Recipe) -> bool:
    """If not, it holds only what a user has noted there, perhaps of a parameter that is never trained."""
    return "step" in entry or any(moment.name in entry for moment in recipe.rule.moments)


def _converted(
    store: StateStore, entry: Mapping[str, Any], saved_group: Group, param: Tensor, rule: Rule, recipe: Recipe
) -> State:
    shared_step = {"step": saved_group["step"]} if "step" in saved_group else {}  # as apex has it
    if is_lazy(param):  # the first step converts it, once there is a shape
        return copy.deepcopy({**shared_step, **entry})
    entry = foreign.decoded(entry, recipe.rule)
    _refuse_other_moments(entry, recipe.rule)
    return store.converted({**shared_step, **entry}, param, rule, recipe)


def _refuse_other_moments(entry: Mapping[str, Any], rule: Rule) -> None:
    """Its hyperparameters would come with it, such as AdamW's rate, which is ten times Lion's."""
    ours = [moment.name for moment in rule.moments]
    others = _OTHER_MOMENTS & {key for key, value in entry.items() if value is not None} - {*ours}
    # SGD may have left a momentum behind when that was turned off.
    if others and ours and (starts_again(entry, rule) or all(name in entry for name in ours)):
        contrast = f"but not {ours[0]!r}" if starts_again(entry, rule) else "which this one does not keep"
        raise StateError(f"is that of another optimizer: it has {min(others)!r}, {contrast}")


def _refuse_other_options(saved: Group, current: Group) -> None:
    theirs, ours = _FAMILY_OPTIONS & saved.keys(), _FAMILY_OPTIONS & current.keys()
    if theirs - ours and ours - theirs:
        raise ValueError(
            f"The saved state is that of another optimizer: its groups have {min(theirs - ours)!r}, "
            f"but not {min(ours - theirs)!r}."
        )


def _report_missing(state_dict: Mapping[str, Any], groups: Sequence[Group], filled_in: bool) -> None:
    missing = 0
    for saved_group, group in zip(state_dict["param_groups"], groups, strict=True):
        record, entries = saved_group.get("state_formats") or [], _entries(state_dict, saved_group)
        lost = sum(map(bool, record)) - sum(map(bool, entries))
        none_arrived = not any(entries) and any(param.requires_grad for param in group["params"])
        # A record of another length is that of another pipeline stage.
        if lost > 0 and (len(record) == len(entries) or none_arrived):
            missing += lost
            filled_in |= none_arrived and is_keyed_by_name(saved_group)
    templates.report_missing(missing, filled_in, "call optimizer.prepare() before asking for the state dict to fill")
