"""Turns the codes of an old group, which released_codes.py describes, into relative ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from halfstep.ops import backends
from halfstep.ops.formats.moments import RelativeMoment
from halfstep.optimizers.common.options import Group
from halfstep.optimizers.state.allocate import State
from halfstep.optimizers.state.convert import converted
from halfstep.optimizers.state.moment_values import read_moment, write_moment
from halfstep.optimizers.state.recipe import Recipe
from halfstep.optimizers.state.released_codes import VERSION


@torch.no_grad()
def upgrade(states: Mapping[Tensor, State], group: Group, recipe_for: Callable[[Group], Recipe]) -> None:
    """Nothing changes unless all of the group's state can be converted."""
    old, new = recipe_for(group), recipe_for({**group, "format_version": VERSION})
    names = [moment.name for moment in new.rule.moments if moment.relative_to]
    upgraded = {}
    for param in group["params"]:
        state = states.get(param, {})
        if is_lazy(param) or not any(name in state for name in names):
            continue
        backends.refuse_capture(param.device)
        before, after = old.storage_for(param), new.storage_for(param)
        settled = converted(state, param, old.rule, before, in_place=True)
        upgraded[param] = fresh = converted(settled, param, old.rule, after, in_place=True)
        for absolute, form in zip(before.moments, after.moments, strict=True):
            if isinstance(form, RelativeMoment):
                limit = read_moment(fresh, form.divisor, param).sqrt() * _largest_ratio(group, int(fresh["step"]))
                write_moment(fresh, form, read_moment(settled, absolute, param).clamp(-limit, limit), param)
    for param, fresh in upgraded.items():
        states[param].clear()
        states[param].update(fresh)
    group["format_version"] = VERSION


def _largest_ratio(group: Group, step: int) -> float:
    """The old codes of a quiet element could be far too large for its root, and each step was bounded to match."""
    if len(group.get("betas", ())) != 2 or step == 0:
        return torch.finfo(torch.float16).max
    beta1, beta2 = map(float, group["betas"])
    gain = 1 if group.get("grad_averaging", True) else 1 / (1 - beta1)
    largest_step = gain * max(4.9, 1.25 * (1 - beta1) / math.sqrt(1 - beta2))
    return largest_step * (1 - beta1**step) / math.sqrt(1 - beta2**step)
